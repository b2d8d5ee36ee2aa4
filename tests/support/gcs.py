"""A Cloud Storage stand-in on loopback: gcp-storage-emulator behind a proxy that adds what it lacks.

with emulated_gcs(fault_rate=0.1, seed=3) as gcs:
    subprocess.run([..., f"{gcs.url}/run"], env=os.environ | gcs.environment)
    assert gcs.faults > 0
"""

import collections
import contextlib
import http.client
import json
import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from gcp_storage_emulator.server import create_server

LOOPBACK = "127.0.0.1"
BUCKET = "bucket"
# A status to answer with, or a connection cut before the request acts or after it has.
Fault = int | str
FAULTS = (429, 503, "cut_request", "cut_reply")


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    def __post_init__(self):
        parts = urlsplit(self.target)
        self.path, self.query = parts.path, dict(parse_qsl(parts.query))

    @property
    def name(self) -> str:
        """The object that the request is about, or "" for a listing."""
        if self.query.get("uploadType") == "multipart":
            return json.loads(self.body.split(b"\r\n")[3])["name"]
        if "upload_id" in self.query:
            return self.query["upload_id"].split(":")[1]
        if self.query.get("uploadType") == "resumable":
            return json.loads(self.body)["name"]
        return unquote(self.path.partition("/o/")[2])


@dataclass
class Reply:
    status: int
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})


def _error(status: int) -> Reply:
    content = {"error": {"code": status, "message": http.client.responses[status]}}
    return Reply(status, json.dumps(content).encode())


class EmulatedGcs:
    """Every attribute may be changed while requests are being served."""

    def __init__(self, emulator_port: int, fault_rate: float, seed: int):
        self.url = f"gs://{BUCKET}"
        self.environment: dict[str, str] = {}
        self.fault_rate = fault_rate
        self.page_size = 5
        # Chooses a request's fault before chance does. It may also return "garble", which flips a bit,
        # or for a chunk "store_part" or "store_nothing".
        self.inject: Callable[[Request], Fault | None] = lambda request: None
        self.fault_counts: collections.Counter[Fault] = collections.Counter()
        # (method, object name, time) of each upload and deletion that took effect.
        self.changes: list[tuple[str, str, float]] = []
        self.downloads: list[str] = []
        self._port = emulator_port
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._chunk_replies: dict[tuple[str, str], Reply] = {}

    @property
    def faults(self) -> int:
        return self.fault_counts.total()

    def choose_fault(self, request: Request) -> Fault | None:
        fault = self.inject(request)
        with self._lock:
            if fault is None and self._random.random() < self.fault_rate:
                fault = self._random.choice(FAULTS)
            if fault is not None:
                self.fault_counts[fault] += 1
        return fault

    def answer(self, request: Request) -> Reply:
        with self._lock:  # A precondition and its write are one step.
            wanted = request.query.get("ifGenerationMatch")
            if wanted is not None and "upload_id" not in request.query:
                generation = self._generation(request)
                if generation != wanted and (generation != "0" or request.method == "POST"):
                    return _error(412)
            # GCS accepts a chunk again whose reply was lost. The emulator does not.
            chunk = (request.query.get("upload_id", ""), request.headers.get("content-range", ""))
            if chunk in self._chunk_replies:
                return self._chunk_replies[chunk]
            reply = self._forward(request)
            if chunk[0] and reply.status in (200, 308):
                self._chunk_replies[chunk] = reply
            if reply.status >= 300:
                return reply
            if request.method == "GET" and request.path.endswith(f"/b/{BUCKET}/o"):
                return self._page(request, reply)
            if request.query.get("alt") == "media":
                self.downloads.append(request.name)
            elif request.method != "GET" and "location" not in reply.headers:
                method = "DELETE" if request.method == "DELETE" else "UPLOAD"
                self.changes.append((method, request.name, time.monotonic()))
            return reply

    def _forward(self, request: Request) -> Reply:
        # The client's Host header goes along, so the links in replies lead back to the proxy.
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self._port, timeout=60)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            headers = {key.lower(): value for key, value in response.getheaders()}
            return Reply(response.status, response.read(), headers)

    def _generation(self, request: Request) -> str:
        target = f"/storage/v1/b/{BUCKET}/o/{quote(request.name, safe='')}"
        reply = self._forward(Request("GET", target, {}, b""))
        return json.loads(reply.body)["generation"] if reply.status == 200 else "0"

    def _page(self, request: Request, reply: Reply) -> Reply:
        listing = json.loads(reply.body)
        items = {item["name"]: item for item in listing["items"]}
        after = request.query.get("pageToken", "")
        names = sorted(name for name in [*items, *listing["prefixes"]] if name > after)
        size = min(self.page_size, int(request.query.get("maxResults", self.page_size)))
        page = {
            "items": [items[name] for name in names[:size] if name in items],
            "prefixes": [name for name in names[:size] if name not in items],
        }
        more = {"nextPageToken": names[size - 1]} if len(names) > size else {}
        return Reply(200, json.dumps(page | more).encode())


def _garbled(data: bytes) -> bytes:
    changed = bytearray(data)
    changed[len(data) // 2] ^= 1
    return bytes(changed)


def _short_of(chunk: Request, kept: int) -> Reply:
    """The answer to a chunk of which only the first bytes were stored."""
    start = int(chunk.headers["content-range"].split()[1].partition("-")[0])
    stored = start + kept
    return Reply(308, b"", {"range": f"bytes=0-{stored - 1}"} if stored else {})


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        gcs = self.server.gcs
        length = int(self.headers.get("content-length", 0))
        headers = {key.lower(): value for key, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        if len(request.body) < length:  # The client was killed.
            return
        fault = gcs.choose_fault(request)
        if fault == "cut_request":
            return
        if fault == "garble" and request.body:
            request.body, fault = _garbled(request.body), None
        if fault in ("store_part", "store_nothing"):
            reply = _short_of(request, 256 << 10 if fault == "store_part" else 0)
        else:
            reply = _error(fault) if isinstance(fault, int) else gcs.answer(request)
        body = _garbled(reply.body) if fault == "garble" else reply.body
        if fault == "cut_reply" and not body:
            return
        self.send_response_only(reply.status)
        for key, value in (reply.headers | {"content-length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut_reply" else body)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = _serve

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


class _Proxy(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN
    gcs: EmulatedGcs


@contextlib.contextmanager
def emulated_gcs(fault_rate: float = 0.0, seed: int = 0, lease_seconds: float = 3) -> Iterator[EmulatedGcs]:
    """An empty bucket, which this process and its children use for the length of the block."""
    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # It logs every 404 as an error.
    with (
        create_server(LOOPBACK, 0, in_memory=True, default_bucket=BUCKET) as emulator,
        _Proxy((LOOPBACK, 0), _Handler) as proxy,
    ):
        gcs = proxy.gcs = EmulatedGcs(emulator._api._httpd.server_port, fault_rate, seed)
        # By default the emulator keeps every deleted object in memory.
        emulator._storage.buckets[BUCKET]["softDeletePolicy"] = {"retentionDurationSeconds": "0"}
        address = f"{LOOPBACK}:{proxy.server_port}"
        gcs.environment = {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_IP": address,
            "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "true",
            "no_proxy": ",".join(filter(None, [LOOPBACK, os.environ.get("no_proxy")])),
            "TRAINER_LEASE_SECONDS": str(lease_seconds),
        }
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        before = {name: os.environ.get(name) for name in gcs.environment}
        os.environ.update(gcs.environment)
        try:
            yield gcs
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                if value is not None:
                    os.environ[name] = value
            proxy.shutdown()
