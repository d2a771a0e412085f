"""The life of a Checkpointer, and what it refuses in each phase.

NEW ──restore()──> RESTORING ──> RESTORED ──step(), save()──> TRAINING <──> EVALUATING

`step()` and `save()` also lead from NEW to TRAINING, if the store is empty. `restore()` leads back
to RESTORING, and any phase may end in CLOSED. A forked child's copy is FORKED.
"""

from enum import Enum, auto

from deltadeck.errors import ConfigError, StateError


class Phase(Enum):
    NEW = auto()
    RESTORING = auto()
    """A restore has begun and has not succeeded, so the state may be partly overwritten."""
    RESTORED = auto()
    TRAINING = auto()
    """It has taken over the store."""
    EVALUATING = auto()
    CLOSED = auto()
    FORKED = auto()

    @property
    def ended(self) -> bool:
        return self in (Phase.CLOSED, Phase.FORKED)

    def require(self, call: str) -> None:
        """Raise if the method named `call` may not be called in this phase."""
        if self is Phase.CLOSED:
            raise ConfigError(f"this Checkpointer is closed, so it cannot {call}()")
        if self is Phase.FORKED:
            raise ConfigError(
                f"this Checkpointer belongs to the parent process, so it cannot {call}()"
            )
        if self is Phase.RESTORING and call != "restore":
            raise StateError(
                "the last restore() failed, and may have left the state partly overwritten; call"
                f" restore() first, and {call}() once it has succeeded"
            )
        if self is Phase.EVALUATING and call in ("step", "restore"):
            raise ConfigError(f"evaluating() is a block between steps; call {call}() outside it")
