"""The names of stored objects. What matches none of these is not ours, and is never touched."""

import re
import secrets
from functools import lru_cache
from typing import NamedTuple

import xxhash

from deltadeck.store.backends.interface import FOLDERS

CATALOG, OBJECTS, MERGES = FOLDERS
LATEST = "catalog/latest"
"""Names a recent ledger, for a reader whose listing lags."""
SEEN = ".seen"
"""Ends the name of a ledger's witness: an empty object by which a lost ledger is noticed."""

_POINT = r"(?P<timeline>[0-9]{8})-(?P<seq>[0-9]{12})"
_VERSION = r"(?P<version>[0-9]{12})"
_RANK = r"(?P<rank>[0-9]{6})"
_TOKEN = r"[0-9a-f]{16}"
_TABLE = rf"(?P<table>{_TOKEN})"

LEDGER = re.compile(r"catalog/ledger-(?P<number>[0-9]{12})")
TIMELINE = re.compile(r"catalog/timeline-(?P<timeline>[0-9]{8})")
ROOT = re.compile(rf"catalog/root-{_POINT}")
VALUES = re.compile(rf"catalog/(?P<kind>nan|inf|finite)-{_POINT}-{_TABLE}(?:-{_RANK})?")
READER = re.compile(rf"catalog/reader-{_POINT}-{_VERSION}-(?P<expiry>[0-9]{{12}})-{_TOKEN}")
GARBAGE = re.compile(rf"catalog/garbage-{_VERSION}-{_TOKEN}")
OBJECT = re.compile(rf"objects/{_POINT}-(?:r[0-9]{{6}}-[0-9]{{10}}|v{_VERSION}-{_TOKEN})")
COMMIT = re.compile(rf"(?:objects|catalog)/commit-{_POINT}-{_RANK}")
"""Format 1 kept its commits in the catalog."""
SCHEMA = re.compile(rf"objects/schema-{_POINT}-[0-9a-f]{{32}}")
INDEX = re.compile(rf"objects/index-{_POINT}-v{_VERSION}-{_TOKEN}-{_RANK}")
SUMMARY = re.compile(rf"objects/(?:history|usage)-{_VERSION}-{_TOKEN}")
MERGE = re.compile(rf"merges/{_VERSION}-(?:plan|done-[0-9]{{8}})")
_SUFFIXES = re.compile(r"(\.seen)?(\.draft-[0-9a-f]{16})?$")


class Point(NamedTuple):
    """A checkpoint's place in the store. `seq` counts on from the checkpoint that was forked."""

    timeline: int
    seq: int

    def __str__(self) -> str:
        return f"{self.timeline:08d}-{self.seq:012d}"


def ledger(number: int) -> str:
    return f"catalog/ledger-{number:012d}"


def timeline(number: int) -> str:
    return f"catalog/timeline-{number:08d}"


def root(point: Point) -> str:
    return f"catalog/root-{point}"


def table_hash(table: str) -> str:
    """A table's name as it stands in keys, where the name itself may not fit."""
    return xxhash.xxh3_64_hexdigest(table.encode())


def values(kind: str, point: Point, table: str, rank: int) -> str:
    """The marker that a rank's rows of a table hold a "nan" or an "inf", or are "finite" again."""
    return finding(kind, point, table_hash(table), rank)


def finding(kind: str, point: Point, hashed_table: str, rank: int) -> str:
    return f"catalog/{kind}-{point}-{hashed_table}-{rank:06d}"


def reader(point: Point, version: int, expiry: int) -> str:
    return f"catalog/reader-{point}-{version:012d}-{expiry:012d}-{_token()}"


def garbage(version: int) -> str:
    return f"catalog/garbage-{version:012d}-{_token()}"


def commit(point: Point, rank: int) -> str:
    return f"objects/commit-{point}-{rank:06d}"


def schema(point: Point, content: bytes) -> str:
    """Ranks that describe the same thing at the same checkpoint arrive at the same name."""
    return f"objects/schema-{point}-{xxhash.xxh3_128_hexdigest(content)}"


def part(point: Point, rank: int, number: int) -> str:
    return f"objects/{point}-r{rank:06d}-{number:010d}"


def merged(point: Point, version: int) -> str:
    """A new name for a merge's output. It sorts after all that the merge read."""
    return f"objects/{point}-v{version:012d}-{_token()}"


def base(point: Point, version: int) -> str:
    """A new prefix for the indexes that a merge writes of one checkpoint."""
    return f"objects/index-{point}-v{version:012d}-{_token()}"


def index(prefix: str, rank: int) -> str:
    return f"{prefix}-{rank:06d}"


def history(version: int) -> str:
    return f"objects/history-{version:012d}-{_token()}"


def usage(version: int) -> str:
    return f"objects/usage-{version:012d}-{_token()}"


def plan(version: int) -> str:
    return f"merges/{version:012d}-plan"


def receipt(version: int, task: int) -> str:
    return f"merges/{version:012d}-done-{task:08d}"


def point_in(match: re.Match[str]) -> Point:
    return Point(int(match["timeline"]), int(match["seq"]))


@lru_cache(maxsize=4096)
def point_of(object_key: str) -> Point:
    """The checkpoint that a data object was written for."""
    return Point(int(object_key[8:16]), int(object_key[17:29]))


def rank_of(part_key: str) -> int:
    """The rank that wrote a data object which is no merge's."""
    return int(part_key[31:37])


def is_merged(object_key: str) -> bool:
    return object_key[30] == "v"


def stem(key: str) -> str:
    """The key that a witness or an unfinished write belongs to."""
    return _SUFFIXES.sub("", key, count=1) if "." in key else key


def _token() -> str:
    return secrets.token_hex(8)
