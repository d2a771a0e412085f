"""What a trainer and its sidecar tell each other: notes on slots, and messages on the socket.

The socket only grants lanes and wakes the other side. Nothing is lost if a message is.
"""

import os
import select
import socket
import struct
from typing import Annotated, Literal

import msgspec
import xxhash

from deltadeck.errors import StagingError
from deltadeck.reports import Directives
from deltadeck.store.format.keys import Point

VERSION = 2
ARENA_FILE, SOCKET_FILE = "arena", "socket"
STOPPING_FILE = "stopping"
"""Made in the staging folder, by a hook of the pod, when the pod begins to terminate."""
MAX_MESSAGE_BYTES = 1 << 16
_PEER = struct.Struct("iII")

Small = Annotated[int, msgspec.Meta(ge=0, lt=1_000_000)]


class ChunkNote(msgspec.Struct, frozen=True, array_like=True, gc=False):
    table: str
    dtype: str
    offset: int
    count: int
    width: int
    sparse: bool


class PartNote(msgspec.Struct, frozen=True, tag=True):
    """The slot is a data object, but for its checksums."""

    key: str
    chunks: list[ChunkNote]


class CommitNote(msgspec.Struct, frozen=True, tag=True):
    """The slot is a commit, to be written once all before it are durable."""

    point: Point
    rank: int
    step: int
    stamp: bytes
    """Of the timeline, as it was claimed."""
    spilled: list[str] = []
    """Objects that hold the start of a record too large for one slot. The slot holds the rest."""


class Attach(msgspec.Struct, frozen=True, tag=True):
    version: int
    uri: str = ""
    lane: Small = 0
    lanes: Small = 1
    rank: Small = 0
    device: str = "cpu"
    generation: int | None = None
    """Set by a trainer that comes back after its sidecar restarted."""
    ranks: Small = 1


class Drain(msgspec.Struct, frozen=True, tag=True):
    """Asks for reports until all that departed trainers left is durable, then a hang-up."""

    environment: dict[str, str] | None = None
    """The asker's store settings, for a sidecar whose own have stopped working."""


class Progress(msgspec.Struct, frozen=True, tag=True):
    """Wakes the sidecar, and carries the trainer's figures for the status."""

    restored_step: int | None = None
    interval_seconds: float | None = None
    stall_seconds: float = 0.0
    dirty_ratio: float = 0.0
    error: str | None = None
    wanted_arena_bytes: int = 0
    restored_bytes: dict[Literal["cache", "store"], int] = {}


class Grant(msgspec.Struct, frozen=True, tag=True):
    """Gives a trainer its lane. It comes with the arena's file descriptor."""

    offset: int
    size: int
    allocated: int
    """How much of the lane has memory behind it. The trainer may allocate the rest."""
    generation: int
    directives: Directives


class Refusal(msgspec.Struct, frozen=True, tag=True):
    reason: str
    cause: Literal["staging", "store", "config"] = "staging"


class Report(msgspec.Struct, frozen=True, tag=True):
    pending: int
    directives: Directives
    error: str | None = None


Note = PartNote | CommitNote
Request = Attach | Drain | Progress
Reply = Grant | Refusal | Report

encode = msgspec.msgpack.encode
decode_note = msgspec.msgpack.Decoder(Note).decode
_requests, _replies = msgspec.msgpack.Decoder(Request), msgspec.msgpack.Decoder(Reply)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_request(data: bytes) -> Request:
    try:
        request: Request = _requests.decode(data)
    except _MALFORMED as error:
        raise misunderstood("trainer", error) from error
    return request


def decode_reply(data: bytes) -> Reply:
    try:
        reply: Reply = _replies.decode(data)
    except _MALFORMED as error:
        raise misunderstood("sidecar", error) from error
    return reply


def misunderstood(sender: str, cause: object) -> StagingError:
    return StagingError(
        f"a message from the {sender} makes no sense ({cause!s:.200}); install the same deltadeck"
        " release in trainer and sidecar"
    )


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def local_prefix(uri: str) -> str:
    """Starts the abstract socket names of this user's own sidecars for a store."""
    return f"deltadeck-{os.getuid()}-{xxhash.xxh3_64_hexdigest(os.fsencode(uri))}-"


def is_our_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions: anybody may connect to one, or take its name."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
    return bool(_PEER.unpack(peer)[1] == os.geteuid())


def hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    try:
        poller.register(connection, select.POLLRDHUP)
    except ValueError:  # It is closed already.
        return True
    return bool(poller.poll(0))
