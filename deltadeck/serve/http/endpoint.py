"""The paths that `deltadeck serve` answers, and who may ask for them."""

import asyncio
import hmac
import ipaddress
import re
import time
import zlib
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version as installed_version
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from deltadeck.errors import ConfigError, NoCheckpoint
from deltadeck.log import log
from deltadeck.serve.cache.tiers import Tiers, WouldWait
from deltadeck.serve.http import protocol, repeats
from deltadeck.serve.http.budget import Budget
from deltadeck.serve.http.connection import (
    JSON,
    Connection,
    Request,
    Response,
    error,
    json_response,
)
from deltadeck.serve.http.metrics import ServerCollector, Traffic
from deltadeck.serve.http.protocol import Query, Reply
from deltadeck.serve.replica import Stats

_OPEN = ("/v2/health/live", "/v2/health/ready", "/v2/health/status")
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
_INLINE_REQUEST_BYTES, _INLINE_WORK_BYTES = 256 << 10, 2 << 20
"""Up to these sizes a lookup takes less time than handing it to a thread and back."""
_THREADS = 32
"""They mostly wait for the disk or for Valkey."""
_HEADER_LENGTH = protocol.HEADER_LENGTH.lower().encode()
_BINARY = b"Content-Type: application/octet-stream\r\n%b: %%d\r\n" % protocol.HEADER_LENGTH.encode()


class Limits(NamedTuple):
    """Sizes in bytes."""

    request: int
    reply: int
    memory: int
    """For all the requests and replies of one worker."""


class _Route(NamedTuple):
    path: str
    """For a model's paths, what follows its name and version."""
    model: str | None
    steps: list[int | str]


@lru_cache(256)
def _route(url: bytes) -> _Route:
    path, _, query = url.decode("latin-1").partition("?")
    path = re.sub(r"^https?://[^/]*", "", path)
    if not (match := _MODEL.fullmatch(path)):
        return _Route(path, None, [])
    named = [
        value for key, value in parse_qsl(query) if key in ("step", "version", "model_version")
    ]
    steps = [unquote(match[2]), *named] if match[2] else named
    return _Route(match[3] or "", unquote(match[1]), [*steps])


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


@lru_cache(16)
def _names_loopback(header: bytes) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{header.decode()}").hostname)
    return False


class Endpoint:
    def __init__(self, tiers: Tiers, token: str | None, limits: Limits, traffic: Traffic) -> None:
        self._tiers, self._limits, self._traffic = tiers, limits, traffic
        self._token = None if token is None else token.encode()
        self._threads = ThreadPoolExecutor(_THREADS, "deltadeck-lookup")
        self.budget = Budget(limits.memory, traffic.count_drop)
        self.connections: set[Connection] = set()
        self.stats = Stats({})
        """The replica's own, or the last that its process sent."""

    def refusal(self, request: Request, size: int) -> Response | None:
        if size > self._limits.request:
            return self._too_large()
        if self._token is None:
            # A web page can reach loopback under a name of its own, and then read the replies.
            allowed = _names_loopback(request.headers.get(b"host", b"localhost"))
        else:
            scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
            allowed = scheme.lower() == b"bearer" and hmac.compare_digest(
                token.strip(), self._token
            )
        if allowed or (not size and _route(request.url).path in _OPEN):
            return None
        if self._token is None:
            return error(403, "with no token, only requests for localhost are answered")
        challenge = b"WWW-Authenticate: Bearer\r\n"
        return error(401, "send the server's token as Authorization: Bearer TOKEN", challenge)

    def answer(
        self, request: Request, client: Connection
    ) -> Response | Coroutine[Any, Any, Response]:
        route, started = _route(request.url), time.perf_counter()
        try:
            if route.model not in (None, protocol.MODEL):
                raise protocol.NotServed(
                    f"there is no model {route.model!r:.100}; ask {protocol.MODEL!r}, naming each"
                    " input after its table"
                )
            if route.model is None or route.path != "/infer":
                return self._describe(request, route)
            if request.method != b"POST":
                return error(405, "send a lookup with POST", b"Allow: POST\r\n")
            if request.size > _INLINE_REQUEST_BYTES or b"content-encoding" in request.headers:
                return self._infer_in_thread(request, route, None, client, started)
            tiers, body = self._tiers, b"".join(request.body)
            length = request.headers.get(_HEADER_LENGTH, b"")
            json = body[: int(length)] if length.isdigit() and len(length) < 9 else body
            if not route.steps and (reply := tiers.read(repeats.answer_again, json, body)):
                return self._respond(reply, started)
            query = self._parse(request, route)
            try:
                arguments = tiers, query, self._limits.reply, _INLINE_WORK_BYTES, json, len(body)
                return self._respond(tiers.read(repeats.answer_and_plan, *arguments), started)
            except WouldWait:
                return self._infer_in_thread(request, route, query, client, started)
        except Exception as problem:
            return _failure(problem)

    async def _infer_in_thread(
        self, request: Request, route: _Route, query: Query | None, client: Connection, at: float
    ) -> Response:
        run, tiers, limit = (
            asyncio.get_running_loop().run_in_executor,
            self._tiers,
            self._limits.reply,
        )
        try:
            query = query or await run(self._threads, self._parse, request, route)
            size, _ = protocol.measure(tiers.current(), tiers, query, limit)
            if size > _INLINE_WORK_BYTES:
                await self.budget.reserve(client, size)
            reply = await run(self._threads, tiers.read, protocol.answer, tiers, query, limit, None)
            return self._respond(reply, at)
        except Exception as problem:
            return _failure(problem)

    def _parse(self, request: Request, route: _Route) -> Query:
        body, encoding = b"".join(request.body), request.headers.get(b"content-encoding")
        if encoding and encoding.lower() != b"identity":
            try:
                stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Either gzip or deflate.
                body = stream.decompress(body, self._limits.request + 1)
            except zlib.error as problem:
                raise ConfigError(f"the request's body is not gzip or deflate: {problem}") from None
            if len(body) > self._limits.request:
                raise protocol.TooLarge(self._too_large_message())
            if not stream.eof:
                raise ConfigError("the request's compressed body is cut short")
        return protocol.parse(body, request.headers.get(_HEADER_LENGTH), route.steps)

    def _respond(self, reply: Reply, started: float) -> Response:
        self._traffic.observe(time.perf_counter() - started)
        headers = _BINARY % len(reply.header) if reply.tensors else JSON
        return Response(200, headers, [reply.header, *reply.tensors])

    def _too_large(self) -> Response:
        return error(413, self._too_large_message())

    def _too_large_message(self) -> str:
        return f"the request is over {self._limits.request:,} bytes (--max-request)"

    def _describe(self, request: Request, route: _Route) -> Response:
        """Answer any request but a lookup."""
        view = self._tiers.view
        if route.model is None and route.path not in ("/v2", "/metrics", *_OPEN):
            return error(404, f"there is no path {route.path!r:.200}")
        if request.method not in (b"GET", b"HEAD"):
            return error(405, "ask for this path with GET", b"Allow: GET, HEAD\r\n")
        if route.model:
            protocol.check_steps(view := self._tiers.current(), route.steps)
            ready = {"name": protocol.MODEL, "ready": True}
            return json_response(ready if route.path else protocol.metadata(view))
        match route.path.rpartition("/")[2]:
            case "live":
                return json_response({"live": True})
            case "ready":
                return json_response({"ready": view is not None}, 200 if view else 503)
            case "status":
                trouble = {
                    "nonFinite": self.stats.nonfinite_step,
                    "failing": bool(self.stats.error),
                }
                return json_response({"step": view.step if view else None, **trouble})
            case "metrics":
                text = generate_latest(ServerCollector(self.stats, view, self._traffic))
                return Response(
                    200, b"Content-Type: %b\r\n" % CONTENT_TYPE_PLAIN_0_0_4.encode(), [text]
                )
        about = {"name": "deltadeck", "version": installed_version("deltadeck")}
        return json_response({**about, "extensions": ["binary_tensor_data"]})


def _failure(problem: Exception) -> Response:
    for kind, status in (
        (protocol.TooLarge, 413),
        (protocol.NotServed, 404),
        (ConfigError, 400),
        (NoCheckpoint, 503),
    ):
        if isinstance(problem, kind):
            return error(status, str(problem))
    log.error("a request failed", exc_info=problem)
    return error(500, "the server failed; its log says why")
