"""The HTTP server behind `deltadeck serve`."""

import asyncio
import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version as installed_version

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.aiohttp import make_aiohttp_handler

from deltadeck.errors import ConfigError, NoCheckpoint
from deltadeck.log import log
from deltadeck.mirror.version import Version
from deltadeck.serve.http import protocol
from deltadeck.serve.http.metrics import PREFIX, ReplicaCollector
from deltadeck.serve.replica import Replica

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_OPEN = ("/v2/health/live", "/v2/health/ready")
_IN_FLIGHT = 4
"""How many replies are built and sent at once, which bounds their memory."""
_SEND_SECONDS = 60.0
_PIECE = 1 << 20
_BUCKETS = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 2.5, 5)]


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)


class Endpoint:
    def __init__(self, replica: Replica, token: str | None, max_request: int, max_reply: int):
        self._tiers, self._token = replica.tiers, token
        self._max_request, self._max_reply = max_request, max_reply
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        registry = CollectorRegistry()
        registry.register(ReplicaCollector(replica))
        self._seconds = Histogram(
            PREFIX + "request_seconds", "Time to answer.", registry=registry, buckets=_BUCKETS
        )
        self.app = web.Application(middlewares=[self._guard], client_max_size=max_request)
        routes = [
            web.get("/v2", self._server),
            web.get(_OPEN[0], self._live),
            web.get(_OPEN[1], self._ready),
            web.get("/metrics", make_aiohttp_handler(registry)),
        ]
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{step}"):
            routes += [
                web.get(model, self._metadata),
                web.get(f"{model}/ready", self._model_ready),
                web.post(f"{model}/infer", self._infer),
            ]
        self.app.add_routes(routes)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _OPEN and (refusal := self._refusal(request)) is not None:
            return refusal
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"the request is over {self._max_request:,} bytes (--max-request)")
        except web.HTTPClientError as error:
            return _error(error.status, error.text or error.reason)
        except web.RequestPayloadError as error:
            return _error(400, f"the request's body cannot be read: {error}")
        except protocol.TooLarge as error:
            return _error(413, str(error))
        except ConfigError as error:
            return _error(400, str(error))
        except NoCheckpoint as error:
            return _error(503, str(error))

    def _refusal(self, request: web.Request) -> web.Response | None:
        if self._token is None:
            # A web page can reach loopback under a name of its own, and then read the replies.
            with suppress(ValueError):
                if is_loopback(request.url.host):
                    return None
            return _error(403, "with no token, only requests for localhost are answered")
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="replace")
        if scheme.lower() == "bearer" and hmac.compare_digest(given, self._token.encode()):
            return None
        challenge = {"WWW-Authenticate": "Bearer"}
        return _error(401, "send the server's token as Authorization: Bearer TOKEN", challenge)

    async def _server(self, _: web.Request) -> web.Response:
        about = {"name": "deltadeck", "version": installed_version("deltadeck")}
        return web.json_response({**about, "extensions": ["binary_tensor_data"]})

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, _: web.Request) -> web.Response:
        ready = self._tiers.version is not None
        return web.json_response({"ready": ready}, status=200 if ready else 503)

    async def _model_ready(self, request: web.Request) -> web.Response:
        self._version(request)
        return web.json_response({"name": protocol.MODEL, "ready": True})

    async def _metadata(self, request: web.Request) -> web.Response:
        return web.json_response(protocol.metadata(self._version(request)))

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        self._version(request)
        if (request.content_length or 0) > self._max_request:
            raise web.HTTPRequestEntityTooLarge(self._max_request, request.content_length or 0)
        body, length = await request.read(), request.headers.get(protocol.HEADER_LENGTH)
        with self._seconds.time():
            async with self._slots:
                arguments = self._tiers, body, length, self._max_reply
                step, reply = await asyncio.to_thread(protocol.infer, *arguments)
                _check_step(request, step)
                return await _send(request, reply)

    def _version(self, request: web.Request) -> Version:
        if (model := request.match_info["model"]) != protocol.MODEL:
            raise web.HTTPNotFound(
                text=f"there is no model {model!r}; ask {protocol.MODEL!r}, naming each input"
                " after its table"
            )
        version = self._tiers.current()
        _check_step(request, version.checkpoint.step)
        return version


def _check_step(request: web.Request, step: int) -> None:
    if (asked := request.match_info.get("step", str(step))) != str(step):
        raise web.HTTPNotFound(text=f"step {step} is being served, not {asked}")


async def _send(request: web.Request, reply: protocol.Reply) -> web.StreamResponse:
    response, size = web.StreamResponse(), len(reply.header) + sum(map(len, reply.tensors))
    response.content_length = size
    response.content_type = "application/octet-stream" if reply.tensors else "application/json"
    if reply.tensors:
        response.headers[protocol.HEADER_LENGTH] = str(len(reply.header))
    parts = [memoryview(reply.header), *reply.tensors]
    try:
        async with asyncio.timeout(_SEND_SECONDS):
            await response.prepare(request)
            for part in parts if size > _PIECE else [memoryview(b"".join(parts))]:
                for start in range(0, len(part), _PIECE):
                    await response.write(part[start : start + _PIECE])
    except (TimeoutError, ConnectionError):  # A client that does not read must not hold its slot.
        if request.transport:
            request.transport.abort()
    return response


def run(endpoint: Endpoint, host: str, port: int) -> None:
    """Until SIGTERM or SIGINT."""
    try:
        web.run_app(
            endpoint.app,
            host=host,
            port=port,
            access_log=None,
            shutdown_timeout=10,
            print=lambda _: log.info("listening on %s port %d", host, port),
        )
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from error
