"""Makes the messages of stores and of their clients fit for a log or a status."""

import re
from collections.abc import Iterable

_LONGEST = 800


def redact(message: str, secrets: Iterable[str | None]) -> str:
    """Return the message without credentials, on one line and of a bounded length."""
    # Word by word: a secret that was pasted with a line break is quoted with that escaped.
    words = {word for secret in secrets for word in (secret or "").split() if len(word) > 2}
    for word in sorted(words, key=len, reverse=True):
        message = message.replace(word, "***")
    message = " ".join(map(_without_password, message.split()))
    message = re.sub(r"(?i)\b(sig|signature)=[^&\s]+", r"\1=***", message)
    if len(message) > _LONGEST:
        return f"{message[: _LONGEST - 100]} ... {message[-95:]}"
    return message


def _without_password(word: str) -> str:
    """Drop the `user:password` of a URL. An e-mail address, which names an account, stays."""
    user, _, host = word.rpartition("@")
    return f"***@{host}" if ":" in user else word
