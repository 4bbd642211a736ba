"""A server that misbehaves on demand, which the real one cannot."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import safetensors.numpy

RESULT_HEADERS = {
    "Gemm-Engine": "mock",
    "Gemm-Kernel": "numpy",
    "Server-Timing": "decode;dur=0.5, queue;dur=1, compute;dur=2, estimate;dur=3",
}


def product(body, error=0):
    tensors = safetensors.numpy.load(body)
    return 200, RESULT_HEADERS, safetensors.numpy.save({"out": tensors["a"] @ tensors["b"] + error})


def problem(status, **headers):
    violations = [{"code": "mock.refusal", "field": "", "message": "[bold]not now"}]
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, headers, json.dumps({"title": "No", "violations": violations}).encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def mock(answer):
    """Yield the URL of a server that replies with `answer(body) -> status, headers, body`.

    It hangs up after a reply that brings its own Content-Length.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            warming = self.path.endswith("/benchmark")
            status, headers, body = (
                (200, {}, b'{"ops_per_second": 1}') if warming else answer(request)
            )
            self.close_connection = "Content-Length" in headers
            if "Transfer-Encoding" not in headers:
                headers = {"Content-Length": len(body), **headers}
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
