"""Patterns that select names: globs, and prefixes that end at a dot."""

import fnmatch
import re
from collections.abc import Iterable

from deltadeck.errors import ConfigError


def check_patterns(patterns: str | Iterable[str], argument: str) -> tuple[str, ...]:
    listed = tuple(patterns) if isinstance(patterns, Iterable) else (patterns,)
    if not all(isinstance(pattern, str) and pattern for pattern in listed):
        raise ConfigError(f'{argument} is {patterns!r}; give names, as ["model.items"]')
    return (patterns,) if isinstance(patterns, str) else listed


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that are, or lie under, what the pattern names."""
    pattern = pattern.removesuffix(".")
    globs = pattern, pattern + ".*"
    glob = re.compile("|".join(map(fnmatch.translate, globs)))
    return [name for name in names if under(name, pattern) or glob.match(name)]


def under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(prefix + ".")
