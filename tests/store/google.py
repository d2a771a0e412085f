"""A stand-in for Google Cloud Storage on loopback, written from the reference of its XML API.

It has one bucket, in memory, and takes the faults of `tests.faults.proxy`.
"""

import json
import re
import threading
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.faults.proxy import Exchange, Proxy
from tests.minio import BUCKET

TOKEN = "TOKEN-OF-THIS-TEST"


def _error(status, code):
    return status, [], f"<Error><Code>{code}</Code><Message>{code}.</Message></Error>".encode()


class _Exchange(Exchange):
    def forward(self):
        url, body = urlsplit(self.path), self.take_body()
        bucket, _, name = unquote(url.path[1:]).partition("/")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return _error(401, "AuthenticationRequired")
        if bucket != BUCKET:
            return _error(404, "NoSuchBucket")
        with self.server.lock:
            if not name:
                return self._list(dict(parse_qsl(url.query)))
            if self.command == "PUT":
                return self._put(name, body)
            if name not in self.server.objects:
                return _error(404, "NoSuchKey")
            if self.command == "DELETE":
                del self.server.objects[name]
                return 204, [], b""
            return self._get(self.server.objects[name])

    def _put(self, name, body):
        # On a write, Google ignores If-None-Match.
        if self.headers["x-goog-if-generation-match"] == "0" and name in self.server.objects:
            return _error(412, "PreconditionFailed")
        self.server.objects[name] = body
        return 200, [("ETag", f'"{id(body)}"')], b""

    def _get(self, data):
        headers = [("ETag", f'"{id(data)}"'), ("Last-Modified", formatdate(usegmt=True))]
        if "Range" not in self.headers:
            return 200, headers, data
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if first >= len(data):
            return _error(416, "InvalidRange")
        last = min(last, len(data) - 1)
        headers.append(("Content-Range", f"bytes {first}-{last}/{len(data)}"))
        return 206, headers, data[first : last + 1]

    def _list(self, query):
        after = bytes.fromhex(query.get("continuation-token", "")).decode()
        objects, most = self.server.objects, int(query.get("max-keys", 1000))
        names = sorted(n for n in objects if n.startswith(query["prefix"]) and n > after)
        text = f"<IsTruncated>{json.dumps(len(names) > most)}</IsTruncated>"
        if len(names) > most:
            text += (
                f"<NextContinuationToken>{names[most - 1].encode().hex()}</NextContinuationToken>"
            )
        for name in names[:most]:
            text += (
                f"<Contents><Key>{escape(name)}</Key><Size>{len(objects[name])}</Size>"
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            )
        return 200, [], f"<ListBucketResult>{text}</ListBucketResult>".encode()


class Google(Proxy):
    def __init__(self):
        self.objects, self.lock = {}, threading.Lock()
        super().__init__({}, _Exchange)
        self.environment = {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "GOOGLE_BEARER_TOKEN": TOKEN,
        }
