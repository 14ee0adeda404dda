"""A loopback HTTP server that sends the responses that a test configures."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, DROP = object(), object()
"""Sentinel chunks: `HANG` blocks until the test ends, and `DROP` closes the connection."""


@dataclass
class MockResponse:
    body: bytes | list
    """A bytes body is sent with Content-Length, and a list with chunked transfer encoding."""
    content_type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)


def json_response(document, **options):
    return MockResponse(json.dumps(document).encode(), **options)


def stream_response(chunks, content_type="text/event-stream", **options):
    return MockResponse(list(chunks), content_type, **options)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _read_request_body(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        body = b""
        while chunk_size := int(self.rfile.readline(), 16):
            body += self.rfile.read(chunk_size + 2)[:-2]
        self.rfile.readline()
        return body

    def _handle_request(self):
        server, unblock_event = self.server, self.server.unblock_event
        server.requests.append((self.command, self.path, self._read_request_body()))
        response = server.responses.pop(0) if len(server.responses) > 1 else server.responses[0]
        if response is HANG:
            self.close_connection = unblock_event.wait(60)
            return
        self.send_response(response.status)
        is_chunked = isinstance(response.body, list)
        framing_headers = (
            {"transfer-encoding": "chunked"} if is_chunked else {"content-length": len(response.body)}
        )
        headers = {"content-type": response.content_type, **framing_headers, **response.headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if not is_chunked:
            self.wfile.write(response.body)
            return
        for chunk in response.body:
            if chunk is HANG or chunk is DROP:
                self.close_connection = chunk is DROP or unblock_event.wait(60)
                return
            if chunk:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = do_DELETE = _handle_request

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.unblock_event = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def set_responses(self, *responses):
        """Send `responses` in order, then repeat the last one."""
        self.responses = list(responses)

    def reset(self):
        self.unblock_event.set()
        self.unblock_event, self.requests, self.responses = threading.Event(), [], []

    def handle_error(self, *_):
        """Ignore socket errors: tests disconnect intentionally."""

    def __exit__(self, *_):
        self.reset()
        self.shutdown()
        self.server_close()


def record_get_headers(provider, monkeypatch):
    """Return a list to which the headers of each GET request to `provider` are appended."""
    recorded_headers, handle_request = [], provider.RequestHandlerClass.do_GET

    def record_and_handle_request(handler):
        recorded_headers.append(handler.headers)
        handle_request(handler)

    monkeypatch.setattr(provider.RequestHandlerClass, "do_GET", record_and_handle_request)
    return recorded_headers
