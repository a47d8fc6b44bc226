"""An HTTP proxy in front of one loopback server. It records requests, delays them and injects faults.

    with Proxy(server_url, latency=0.05) as proxy:
        proxy.rules.append(first(3, THROTTLED, lambda request: request.method == "GET"))

`python -m tests.stores.proxy SERVER_URL --latency 0.05` prints its own URL. For each line of its input it then prints,
as one line of JSON, the requests since the last, and it stops when its input ends.
"""

import argparse
import http.client
import io
import itertools
import json
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    range: str | None
    uploaded: int
    """Bytes of the request's body."""
    downloaded: int = 0
    """Bytes of the answer's body that were passed on."""
    status: int | None = None
    headers: Message = field(default=None, repr=False)
    body: bytes = field(default=b"", repr=False)
    """Kept only while the rules run."""


@dataclass(frozen=True)
class Answer:
    """Answers in place of the server. With `is_passed_on`, the server acts on the request all the same."""

    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    is_passed_on: bool = False


@dataclass(frozen=True)
class Cut:
    """Hangs up after this fraction of the answer's body, and `stall` seconds of silence. None sends no headers."""

    fraction: float | None = 0.5
    stall: float = 0


@dataclass(frozen=True)
class Stall:
    """Holds the request for so long before passing it on. It is dropped if the proxy closes first."""

    seconds: float = 3600


Rule = Callable[[Request], Answer | Cut | Stall | None]
"""Runs before a request is passed on, in the request's thread. The first rule to return something decides."""


def error(status, code, more=""):
    """Return an error in the form that S3, GCS and Azure share."""
    return Answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message>{more}</Error>".encode())


THROTTLED = error(503, "SlowDown")
EXPIRED = error(400, "ExpiredToken")
DENIED = error(403, "AccessDenied")
WRONG_REGION = error(301, "PermanentRedirect")


def first(count, action, matches=lambda request: True) -> Rule:
    """Return a rule that takes the action on the first so many requests that match."""
    seen = itertools.count()
    return lambda request: action if matches(request) and next(seen) < count else None


class Proxy(ThreadingHTTPServer):
    """Passes the Host header on as it came, so that signatures hold."""

    request_queue_size = 512

    def __init__(self, upstream: str, latency: float = 0.0, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.upstream = urlsplit(upstream).netloc
        self.latency = latency
        self.rules: list[Rule] = []
        self.requests: list[Request] = []
        self.closing = threading.Event()
        self.connections: set[socket.socket] = set()
        self._failures: list[BaseException] = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()
        if self._failures:
            raise self._failures[0]

    def handle_error(self, request, client_address):
        """A client may hang up. A rule that fails must fail its test."""
        if not isinstance(sys.exc_info()[1], OSError):
            self._failures.append(sys.exc_info()[1])

    @property
    def downloaded(self) -> int:
        return sum(request.downloaded for request in self.requests)

    @property
    def uploaded(self) -> int:
        return sum(request.uploaded for request in self.requests)

    def answer_headers(self, request: Request, headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return the server's headers as the client is to get them."""
        return headers


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)
            self.upstream.close()

    def relay(self):
        assert "Transfer-Encoding" not in self.headers, "chunked requests are not relayed"
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionResetError
        target = urlsplit(self.path)
        query = dict(parse_qsl(target.query, keep_blank_values=True))
        wanted = self.headers.get("Range") or self.headers.get("x-ms-range")
        request = Request(self.command, unquote(target.path), query, wanted, size, headers=self.headers, body=body)
        self.server.requests.append(request)
        action = next(filter(None, (rule(request) for rule in list(self.server.rules))), None)
        request.body = b""
        if self.server.closing.wait(self.server.latency + (action.seconds if isinstance(action, Stall) else 0)):
            raise ConnectionAbortedError
        if not isinstance(action, Answer):
            self.pass_back(request, self.ask_server(body), action if isinstance(action, Cut) else None)
            return
        if action.is_passed_on:
            self.ask_server(body).read()
        self.send_head(request, action.status, [*action.headers.items(), ("Content-Length", len(action.body))])
        if self.command != "HEAD":
            self.send_body(request, action.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_server(self, body):
        for is_last_try in (False, True):
            try:
                self.upstream.request(self.command, self.path, body or None, dict(self.headers))
                return self.upstream.getresponse()
            except ConnectionError:  # The server closes idle connections.
                self.upstream.close()
                if is_last_try:
                    raise
        raise AssertionError

    def pass_back(self, request, answer, cut):
        headers = [pair for pair in answer.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")]
        read, size = answer.read, answer.length
        if size is None:
            whole = io.BytesIO(answer.read())
            read, size = whole.read, len(whole.getvalue())
            headers.append(("Content-Length", size))
        if cut is None or cut.fraction is not None:
            self.send_head(request, answer.status, self.server.answer_headers(request, headers))
            left = int(size * cut.fraction) if cut else size
            while left and (block := read(min(left, 1 << 20))):
                self.send_body(request, block)
                left -= len(block)
        if cut or left:
            self.server.closing.wait(cut.stall if cut else 0)
            self.close_connection = True
        answer.close()

    def send_head(self, request, status, headers):
        request.status = status
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def send_body(self, request, block):
        request.downloaded += len(block)
        self.wfile.write(block)

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream")
    parser.add_argument("--latency", type=float, default=0, help="seconds added to each request")
    with Proxy(**vars(parser.parse_args())) as proxy:
        print(proxy.url, flush=True)
        for _ in sys.stdin:
            requests, proxy.requests = proxy.requests, []
            records = [{k: v for k, v in vars(request).items() if k not in ("headers", "body")} for request in requests]
            print(json.dumps(records), flush=True)


if __name__ == "__main__":
    main()
