"""An S3 endpoint on loopback that passes requests to a real server, and fails them on demand.

A fault is a function that deals with one `Exchange`. Requests are signed again on their way, so a
fault may change them.
"""

import http.client
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

_PASSED_ON = (
    "Range",
    "If-None-Match",
    "Content-MD5",
    "x-amz-checksum-crc32",
    "x-amz-checksum-sha256",
)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._unread = int(self.headers.get("Content-Length", 0))
        self.server.fault(self)

    do_HEAD = do_PUT = do_DELETE = do_GET

    @property
    def is_listing(self):
        return "list-type=2" in self.path

    @property
    def size(self):
        return int(self.headers.get("Content-Length", 0))

    def take_body(self, share=1.0):
        wanted = int(self._unread * share)
        self._unread -= wanted
        body = self.rfile.read(wanted)
        if len(body) < wanted:
            raise ConnectionResetError("the client has gone")
        return body

    def forward(self):
        """The real server's status, headers and body."""
        settings, body = self.server.settings, self.take_body()
        endpoint = settings["AWS_ENDPOINT_URL"]
        headers = {name: self.headers[name] for name in _PASSED_ON if name in self.headers}
        request = AWSRequest(self.command, endpoint + self.path, headers, body)
        keys = Credentials(settings["AWS_ACCESS_KEY_ID"], settings["AWS_SECRET_ACCESS_KEY"])
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(request)
        with closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as server:
            server.request(self.command, self.path, body, dict(request.headers))
            reply = server.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def answer(self, status, headers, body, share=1.0):
        self.take_body()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: int(len(body) * share)])

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *_):
        pass


def healthy(exchange):
    exchange.answer(*exchange.forward())


def down(exchange):
    exchange.reset()


def silent(exchange):
    """Takes the request, and says nothing until the client gives up."""
    exchange.take_body()
    exchange.rfile.read()
    exchange.reset()


def refusing(status, code, message="refused"):
    def refuse(exchange):
        text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        exchange.answer(status, [], text.encode())

    return refuse


def slow(exchange):
    time.sleep(0.3)
    healthy(exchange)


def reset_in_mid_body(exchange):
    if exchange.size:
        exchange.take_body(share=0.5)
    elif exchange.command != "HEAD":
        exchange.answer(*exchange.forward(), share=0.5)
    exchange.reset()


def reply_lost(exchange):
    exchange.forward()
    exchange.reset()


def paged(exchange):
    if exchange.is_listing:
        exchange.path += "&max-keys=3"
    healthy(exchange)


PASSING = {
    "503": refusing(503, "SlowDown"),
    "slow reply": slow,
    "reset in mid-body": reset_in_mid_body,
    "reply lost": reply_lost,
}
"""Faults that strike one request."""


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, settings, exchange=Exchange):
        super().__init__(("127.0.0.1", 0), exchange)
        self.settings, self.fault = settings, healthy
        self.environment = {**settings, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def process_request_thread(self, request, address):
        # Closed with no shutdown first, which would turn a reset into an orderly end.
        with request, suppress(OSError):
            self.finish_request(request, address)

    def close(self):
        self.fault = down
        self.shutdown()
        self.server_close()
