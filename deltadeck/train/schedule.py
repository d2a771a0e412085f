"""When the next checkpoint is due, and what checkpoints have cost so far."""

import time
from dataclasses import dataclass

from deltadeck.errors import ConfigError
from deltadeck.log import log
from deltadeck.reports import Directives
from deltadeck.staging.arena import Word
from deltadeck.staging.lane import Lane
from deltadeck.train.capture.writer import Written
from deltadeck.train.large_tables import LargeTables
from deltadeck.units import Interval, parse_interval

DEFAULT_SECONDS = 30.0
MAX_COST = 0.03


@dataclass
class Stats:
    """What this rank's checkpoints have cost since the Checkpointer was made."""

    checkpoints: int = 0
    stall_seconds: float = 0.0
    last_stall_seconds: float = 0.0
    written_bytes: int = 0
    last_written_bytes: int = 0
    state_bytes: int = 0


class Schedule:
    def __init__(self, asked: Interval | None, directives: Directives, stats: Stats) -> None:
        self._asked, self.stats = asked, stats
        self._directives = Directives(save_request=directives.save_request)
        self._interval = asked
        self._default = DEFAULT_SECONDS
        self._since, self._stall = time.monotonic(), 0.0
        self._large = LargeTables()
        self._data_bytes = self._last_data_bytes = 0
        self.expected_seconds = self._seconds()
        self.requests = 0
        """How many checkpoints the resource has asked for since we started."""
        self.follow(directives)

    @property
    def every_steps(self) -> int:
        return (self._interval and self._interval.steps) or 0

    @property
    def suspended(self) -> bool:
        return self._directives.suspend

    def follow(self, directives: Directives) -> bool:
        """The resource's `every` wins over the program's. True if the directives are new."""
        if directives is self._directives or directives == self._directives:
            return False
        self.requests += directives.save_request not in ("", self._directives.save_request)
        self._directives = directives
        try:
            self._interval = parse_interval(directives.every) if directives.every else self._asked
        except ConfigError as error:
            log.warning("ignoring the resource's interval: %s", error)
        self.expected_seconds = self._seconds() or self.expected_seconds
        return True

    def due(self) -> bool:
        seconds = self._seconds()
        return seconds is not None and time.monotonic() - self._since >= seconds

    def restart(self) -> None:
        self._since, self._stall = time.monotonic(), 0.0

    def charge(self, seconds: float) -> None:
        self._stall += seconds
        self.stats.stall_seconds += seconds

    def record(self, written: Written, periodic: bool) -> None:
        """Count a checkpoint, and stretch the default interval if it cost too much."""
        stats = self.stats
        # The first writes everything, and says nothing of the ones to come.
        if self._interval is None and periodic and stats.checkpoints:
            wanted = max(DEFAULT_SECONDS, self._stall / MAX_COST)
            if wanted > 1.25 * self._default or self._default == DEFAULT_SECONDS < wanted:
                _warn_of_stretch(wanted, self._stall, *written.largest)
            self._default = wanted
        self._large.observe(written)
        stats.checkpoints += 1
        stats.last_stall_seconds, stats.state_bytes = self._stall, written.state_size
        stats.last_written_bytes = written.size
        stats.written_bytes += written.size
        self._last_data_bytes = written.size - written.record_size
        self._data_bytes += self._last_data_bytes
        if periodic or self._seconds():
            self.expected_seconds = self._seconds() or time.monotonic() - self._since
        self.restart()

    def count_metadata(self, lane: Lane) -> None:
        """Once all is durable, count the commits at their stored size, not as drafted."""
        stats, words = self.stats, lane.ring.words
        if stats.checkpoints and not lane.used:
            stats.written_bytes = self._data_bytes + words[Word.METADATA_BYTES]
            stats.last_written_bytes = self._last_data_bytes + words[Word.LAST_METADATA_BYTES]

    def _seconds(self) -> float | None:
        return self._interval.seconds if self._interval else self._default


def _warn_of_stretch(seconds: float, stall: float, table: str, share: float) -> None:
    cause = (
        f"{share:.0%} of {table} changed"
        if share > 0.5
        else 'finding the changed rows takes that long; more threads or track="lookups" help'
    )
    log.warning(
        "checkpointing every %.0f s, since one stalls training for %.1f s: %s. Set `every` to"
        " choose for yourself.",
        *(seconds, stall, cause),
    )
