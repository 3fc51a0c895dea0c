"""An S3 store that can be made to misbehave: moto, behind a proxy. The tests use the proxy too."""

import contextlib
import http.client
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LOSE_THE_ANSWER = 0
# Takes a request's method and path. It may block. It gives a status to refuse with, LOSE_THE_ANSWER, or None.
Rule = Callable[[str, str], int | None]

_REFUSAL = b"<Error><Code>InternalError</Code><Message>the proxy refuses</Message></Error>"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def client_environment(endpoint: str) -> dict[str, str]:
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}
    settings |= {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
    return {f"AWS_{name}": value for name, value in settings.items()}


@contextlib.contextmanager
def moto_server() -> Iterator[str]:
    """Gives its URL."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "StoreProxy"

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _ask_the_store(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        # One at a time: moto checks a request's condition and then writes, where S3 does both in one step.
        with self.server.turn, contextlib.closing(http.client.HTTPConnection(self.server.store)) as store:
            store.request(self.command, self.path, body, headers)
            answer = store.getresponse()
            return answer.status, dict(answer.headers), answer.read()

    def _relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # its sender has died
            self.close_connection = True
            return
        verdict = self.server.rule(self.command, unquote(self.path))
        status, headers, data = (verdict, dict[str, str](), _REFUSAL) if verdict else self._ask_the_store(body)
        if verdict == LOSE_THE_ANSWER:
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(data))} | headers).items():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


def no_fault(method: str, path: str) -> None:
    return None


class StoreProxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, store: str, host: str = "127.0.0.1") -> None:
        super().__init__((host, 0), _Handler)
        self.store, self.turn = urlsplit(store).netloc, threading.Lock()
        self.rule: Rule = no_fault
        self.url = f"http://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
