"""A server on loopback that speaks OpenAI's chat protocol with no model, for the benchmarks and the tests."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Reply = tuple[int, Any] | None  # a status and a body, or None to cut the connection
Respond = Callable[[dict[str, Any], Mapping[str, str]], Reply]  # takes a request's body and its headers


def completion(text: str | None, finish_reason: str = "stop") -> Reply:
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "ChatServer"

    def log_message(self, *_: Any) -> None:
        pass

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with contextlib.suppress(OSError, ValueError):
            super().handle()

    def _reply(self, reply: Reply) -> None:
        if reply is None:
            self.close_connection = True
            return
        body = json.dumps(reply[1]).encode()
        self.send_response(reply[0])
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self._reply((200, {"data": [{"id": self.server.model}]}) if self.path == "/v1/models" else (404, {}))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_known = self.path == "/v1/chat/completions" and body["model"] == self.server.model
        self._reply(self.server.respond(body, dict(self.headers)) if is_known else (404, {"error": "no such model"}))


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, respond: Respond, model: str = "a-model") -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.model, self.connections = respond, model, set[socket.socket]()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        """As a kill would: the requests under way get no answer."""
        self.shutdown()
        for connection in [self.socket, *self.connections]:  # a forked process may hold them too
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.socket.close()
