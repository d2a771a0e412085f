"""The names of stored objects. What matches none of these is not ours, and is never touched."""

import re
import secrets
from typing import NamedTuple

import xxhash

from deltadeck.store.backends.interface import FOLDERS

CATALOG, OBJECTS, MERGES = FOLDERS
PROBE = "catalog/probe"
SEEN = ".seen"
"""Ends the name of a record's witness: an empty object by which a lost record is noticed."""

_POINT = r"(?P<timeline>[0-9]{8})-(?P<seq>[0-9]{12})"
_VERSION = r"(?P<version>[0-9]{12})"
TIMELINE = re.compile(r"catalog/timeline-(?P<timeline>[0-9]{8})")
COMMIT = re.compile(rf"catalog/commit-{_POINT}-(?P<rank>[0-9]{{6}})")
NAN = re.compile(rf"catalog/nan-{_POINT}-(?P<table>[0-9a-f]{{16}})")
LEDGER = re.compile(rf"catalog/ledger-{_VERSION}")
OBJECT = re.compile(rf"objects/{_POINT}-(?:r[0-9]{{6}}-[0-9]{{10}}|v{_VERSION}-[0-9a-f]{{16}})")
MERGE = re.compile(rf"merges/{_VERSION}-(?:plan|done-[0-9]{{8}})")
_SUFFIXES = re.compile(r"(\.seen)?(\.draft-[0-9a-f]{16})?$")


class Point(NamedTuple):
    """A checkpoint's place in the store. `seq` counts on from the checkpoint that was forked."""

    timeline: int
    seq: int

    def __str__(self) -> str:
        return f"{self.timeline:08d}-{self.seq:012d}"


def timeline(number: int) -> str:
    return f"catalog/timeline-{number:08d}"


def commit(point: Point, rank: int) -> str:
    return f"catalog/commit-{point}-{rank:06d}"


def nan(point: Point, table: str) -> str:
    return f"catalog/nan-{point}-{xxhash.xxh3_64_hexdigest(table.encode())}"


def ledger(version: int) -> str:
    return f"catalog/ledger-{version:012d}"


def part(point: Point, rank: int, number: int) -> str:
    return f"objects/{point}-r{rank:06d}-{number:010d}"


def merged(point: Point, version: int) -> str:
    """A new name for a merge's output. It sorts after all that the merge read."""
    return f"objects/{point}-v{version:012d}-{secrets.token_hex(8)}"


def reader(point: Point, version: int, expiry: int) -> str:
    return f"catalog/reader-{point}-{version:012d}-{expiry:012d}-{secrets.token_hex(8)}"


def plan(version: int) -> str:
    return f"merges/{version:012d}-plan"


def receipt(version: int, task: int) -> str:
    return f"merges/{version:012d}-done-{task:08d}"


def point_in(match: re.Match[str]) -> Point:
    return Point(int(match["timeline"]), int(match["seq"]))


def point_of(object_key: str) -> Point:
    """The checkpoint that a data object was written for."""
    return Point(int(object_key[8:16]), int(object_key[17:29]))


def is_merged(object_key: str) -> bool:
    return object_key[30] == "v"


def stem(key: str) -> str:
    """The key that a witness or an unfinished write belongs to."""
    return _SUFFIXES.sub("", key, count=1)
