"""A loopback web server with scripted faults, which also speaks the Hub's protocol for datasets and models."""

import hashlib
import json
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])
        self.close_connection |= sent is not None

    def serve(self, data, ranges=True, sent=None, headers=None):
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} | (headers or {})
        if ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self.reply(206, data[start:stop], headers, sent)
        if ranges and data and (end := re.fullmatch(r"bytes=(-\d+)", self.headers.get("Range", ""))):
            headers["Content-Range"] = f"bytes {max(0, len(data) + int(end[1]))}-{len(data) - 1}/{len(data)}"
            return self.reply(206, data[int(end[1]) :], headers, sent)
        self.reply(200, data, headers, sent)

    def do_GET(self):
        site, parts = self.server, urlsplit(self.path)
        path, span = unquote(parts.path).lstrip("/"), self.headers.get("Range")
        site.log.append(SimpleNamespace(path=path, range=span, token=self.headers.get("Authorization"), at=time.time()))
        if span != "bytes=0-0" and (fault := site.faults[path].pop(0) if site.faults[path] else site.every):
            return fault(self, site.files.get(path))
        site.answer(self, path, parse_qs(parts.query))

    do_HEAD = do_GET


class Site(ThreadingHTTPServer):
    """`files` maps paths to bytes. `faults[path]` lists what happens to its next requests, size probes aside."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.faults, self.log, self.every = {}, defaultdict(list), [], None
        self.url, self.closing = f"http://127.0.0.1:{self.server_port}", threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request, path, query):
        request.serve(self.files[path]) if path in self.files else request.reply(404)

    def add(self, path, data):
        self.files[path] = data.encode() if isinstance(data, str) else data
        return f"{self.url}/{quote(path)}"

    def hits(self, part):
        return [entry for entry in self.log if part in entry.path and entry.range != "bytes=0-0"]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


def status(code, **headers):
    return lambda request, _: request.reply(code, b"", {k.replace("_", "-"): v for k, v in headers.items()})


def cut(after, ranges=True):
    return lambda request, data: request.serve(data, ranges, after)


def stall(request, data):
    request.serve(data, sent=3000)
    request.server.closing.wait(30)


def trickle(start):
    def fault(request, _):
        request.wfile.write(start)
        for _ in range(600):
            request.wfile.write(b"x")
            if request.server.closing.wait(0.05):
                break
        request.close_connection = True

    return fault


class Hub(Site):
    """One repository, `own/name`. Its files are behind redirects to another host, each of which works once."""

    def __init__(self):
        super().__init__()
        self.cdn, self.commits, self.gated = Site(), {}, False
        self.cdn.answer = lambda request, path, _: (
            request.serve(self.cdn.files.pop(path)) if path in self.cdn.files else request.reply(403)
        )

    def client_settings(self, scratch):
        """For `huggingface_hub.constants`."""
        return {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": f"{scratch}/hub-cache",
            "HF_TOKEN_PATH": f"{scratch}/token",
        }

    def commit(self, files):
        self.head = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def answer(self, request, path, query):
        if path == "api/models/own/name":
            path += "/revision/main"
        match = re.fullmatch(r"(?:api/)?(?:datasets/|models/)?own/name/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not match:
            return request.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = self.head if revision == "main" else revision
        if (files := self.commits.get(commit)) is None:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            return request.reply(200, json.dumps({"id": "own/name", "sha": commit, "siblings": siblings}).encode())
        if action == "tree":
            if name:
                files = {path: data for path, data in files.items() if path.startswith(f"{name.rstrip('/')}/")}
                if not files:
                    return request.reply(404, headers={"X-Error-Code": "EntryNotFound"})
            start = int(query.get("cursor", [0])[0])
            page = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in sorted(files.items())[start : start + 20]
            ]
            more = {"Link": f'<{self.url}/{path}?cursor={start + 20}>; rel="next"'} if start + 20 < len(files) else {}
            return request.reply(200, json.dumps(page).encode(), more)
        token = request.headers.get("Authorization")
        if self.gated and token != "Bearer hf_allowed":
            return request.reply(403 if token else 401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if not path.startswith("datasets/"):
            return request.serve(files[name], headers={"X-Repo-Commit": commit})
        ticket = f"{time.time_ns()}/{name}"
        if self.faults[name] and request.headers.get("Range") != "bytes=0-0":
            self.cdn.faults[ticket] = [self.faults[name].pop(0)]
        request.reply(302, headers={"Location": self.cdn.add(ticket, files[name])})

    def api_calls(self):
        return [entry.path for entry in self.log if entry.path.startswith("api/")]

    def close(self):
        self.cdn.close()
        super().close()
