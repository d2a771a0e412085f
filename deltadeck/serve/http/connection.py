"""One client's HTTP/1.1 connection. httptools parses it, and an endpoint answers its requests.

A request that the endpoint can answer at once is answered without a task or a thread, which would
cost more than a small lookup does.
"""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, cast

import httptools
import msgspec

from deltadeck.serve.http.budget import Budget

_PIECE_BYTES = 512 << 10
"""A reply is written this much at a time, so that its progress shows."""
_HEAD_BYTES = 64 << 10
_FREE_BYTES = 64 << 10
"""A request of up to this size does not count against the budget."""
_STALL_SECONDS, _IDLE_SECONDS = 60, 3630
"""An idle connection outlasts the time-outs of load balancers, which must be first to close."""
_LINGER_SECONDS = 1.0
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
JSON = b"Content-Type: application/json\r\n"


class Response(NamedTuple):
    status: int
    headers: bytes
    """Whole lines, without Content-Length."""
    body: list[Any]
    """Bytes, or flat views of bytes."""


def json_response(value: Any, status: int = 200, headers: bytes = b"") -> Response:
    return Response(status, JSON + headers, [msgspec.json.encode(value)])


def error(status: int, message: str, headers: bytes = b"") -> Response:
    return json_response({"error": message}, status, headers)


@dataclass(slots=True)
class Request:
    method: bytes = b""
    url: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    """Their names are in lower case."""
    body: list[bytes] = field(default_factory=list)
    size: int = 0
    keep_alive: bool = False
    refusal: Response | None = None


class Endpoint(Protocol):
    budget: Budget
    connections: set["Connection"]

    def refusal(self, request: Request, size: int) -> Response | None:
        """The answer to a request whose body, of at least this size, is not to be kept."""

    def answer(
        self, request: Request, client: "Connection"
    ) -> Response | Coroutine[Any, Any, Response]: ...


class Connection(asyncio.Protocol):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._budget = endpoint, endpoint.budget
        self._parser = httptools.HttpRequestParser(self)
        self._incoming: Request | None = None
        self._bytes_outside_body = 0
        self._waiting: deque[Request] = deque()
        self._task: asyncio.Task[Response] | None = None
        self._unsent: deque[memoryview] = deque()
        self._reply_bytes = 0
        self._blocked = self._deaf = False
        """Whether writing is paused, and whether reading is."""
        self._closing = self._last = self._said_close = False
        """Whether to close after the next reply or once idle, and whether a reply has said so."""
        self._moved_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(1, 0)  # Tell us of any bytes that are left over.
        self._endpoint.connections.add(self)

    def connection_lost(self, _: Exception | None) -> None:
        self._endpoint.connections.discard(self)
        self._forget()

    def drop(self) -> None:
        self._transport.abort()
        self._forget()

    def close_soon(self) -> None:
        """Close after the next reply, which says so, or if the client stays idle for a moment.

        Closing at once would fail a request that is already on its way.
        """
        self._closing = True
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._close_when_idle)

    def check_progress(self, now: float) -> None:
        limit = _STALL_SECONDS if self._incoming or self._blocked else _IDLE_SECONDS
        if now - self._moved_at > limit and not self._task:
            self.drop()

    def data_received(self, data: bytes) -> None:
        self._moved_at = time.monotonic()
        self._bytes_outside_body += len(data)
        try:
            rest = data
            while rest:
                try:
                    self._parser.feed_data(rest)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    rest = self._decline_upgrade() + rest[upgrade.args[0] :]
        except httptools.HttpParserError as problem:
            self._fail(error(400, f"the request is not valid HTTP/1.1: {problem}"))
        if self._incoming and self._bytes_outside_body > _HEAD_BYTES:
            self._fail(error(431, f"the request's headers are over {_HEAD_BYTES:,} bytes"))
        self._go_on()

    def eof_received(self) -> bool:
        """A client that has stopped sending may still want its replies."""
        self._incoming = None
        self._close_when_idle()
        return self._transport.get_extra_info("sslcontext") is None

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked, self._moved_at = False, time.monotonic()
        self._budget.hold(self, self._reply_bytes)
        asyncio.get_running_loop().call_soon(self._go_on)

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._incoming = self._request = Request()
        self._bytes_outside_body = 0

    def on_url(self, url: bytes) -> None:
        self._request.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._request.method:  # Otherwise it is a trailer.
            self._request.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        request, parser = self._request, self._parser
        request.method = parser.get_method()
        if parser.should_upgrade():
            return
        request.keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self._check(int(request.headers.get(b"content-length", 0)))
        if b"expect" in request.headers:
            if request.refusal:  # The body will not come.
                request.keep_alive, self._incoming = False, None
            elif self._is_idle():
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        request, self._bytes_outside_body = self._request, 0
        request.size += len(data)
        if not request.refusal and b"content-length" not in request.headers:
            self._check(request.size)
        if not request.refusal:
            request.body.append(data)
            if request.size > _FREE_BYTES and self._is_idle():
                self._budget.hold(self, request.size)

    def on_message_complete(self) -> None:
        request, self._incoming = self._incoming, None
        if request and not (request.refusal or self._parser.should_upgrade()):
            self._waiting.append(request)

    def _check(self, size: int) -> None:
        """A request that is refused is answered at once, and the rest of its body is skipped."""
        self._request.refusal = self._endpoint.refusal(self._request, size)
        if self._request.refusal:
            self._waiting.append(self._request)

    def _decline_upgrade(self) -> bytes:
        """The request's head without its offer of another protocol, to be parsed again.

        Java's client offers HTTP/2 unasked, and the parser stops before such a request's body.
        """
        request, self._parser = self._request, httptools.HttpRequestParser(self)
        if request.method == b"CONNECT":
            raise httptools.HttpParserError("this is no proxy")
        lines = (b"%b: %b\r\n" % item for item in request.headers.items() if item[0] != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.url, b"".join(lines))

    def _fail(self, response: Response) -> None:
        """Answer after the requests that came before, read no more, and close."""
        self._incoming = None
        self._waiting.append(Request(refusal=response))

    def _close_when_idle(self) -> None:
        self._closing = self._last = True
        self._go_on()

    def _is_idle(self) -> bool:
        return not (self._waiting or self._task or self._blocked or self._unsent)

    def _go_on(self) -> None:
        """Send what can be sent, and answer the waiting requests in order."""
        transport = self._transport
        while not (self._blocked or self._task or transport.is_closing()):
            if self._unsent:
                transport.write(self._unsent.popleft())
            elif self._waiting and not self._said_close:
                self._budget.release(self)
                request = self._answering = self._waiting.popleft()
                answer = request.refusal or self._endpoint.answer(request, self)
                if isinstance(answer, Response):
                    self._send(answer)
                else:
                    self._task = asyncio.create_task(answer)
                    self._task.add_done_callback(self._answered)
            else:
                if not (self._incoming and self._incoming.size > _FREE_BYTES):
                    self._budget.release(self)
                if self._last and not self._incoming:
                    transport.close()
                break
        # Nothing more is read from a client that sends before its last reply has gone.
        deaf = bool(self._waiting or self._incoming) and not self._is_idle()
        if deaf != self._deaf and not transport.is_closing():
            self._deaf = deaf
            (transport.pause_reading if deaf else transport.resume_reading)()

    def _answered(self, task: asyncio.Task[Response]) -> None:
        self._task, self._moved_at = None, time.monotonic()
        self._budget.release(self)
        if not self._transport.is_closing():
            self._send(task.result())
            self._go_on()

    def _send(self, response: Response) -> None:
        request, (status, headers, body) = self._answering, response
        request.body, size = [], sum(map(len, body))
        if not request.keep_alive or (self._closing and not (self._waiting or self._incoming)):
            headers += b"Connection: close\r\n"
            self._last = self._said_close = True
            # Closing before a refused body has arrived would reset the connection, reply and all.
            self._incoming = request if self._incoming is request else None
        head = b"%b%bContent-Length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, size)
        self._reply_bytes = size + len(head)
        if request.method == b"HEAD":
            self._transport.write(head)
        elif size <= _PIECE_BYTES:
            self._transport.writelines((head, *body))
        else:
            for part in (memoryview(each) for each in (head, *body)):
                starts = range(0, len(part), _PIECE_BYTES)
                self._unsent.extend(part[start : start + _PIECE_BYTES] for start in starts)
        if self._blocked or self._unsent:
            self._budget.hold(self, self._reply_bytes)

    def _forget(self) -> None:
        """A reply that is being built keeps its share of the budget until it is done."""
        self._incoming, self._request = None, Request()
        self._waiting.clear()
        self._unsent.clear()
        if not self._task:
            self._budget.release(self)
