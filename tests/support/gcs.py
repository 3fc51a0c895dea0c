"""A loopback stand-in for Google Cloud Storage's JSON API. It speaks https, since gcsfs tries no gRPC over http."""

import base64
import hashlib
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

import servers
import tls
from google.protobuf.timestamp_pb2 import Timestamp

BUCKET = "bucket"
_PAGE = 10
_generations = itertools.count(1_700_000_000_000_000)


@dataclass
class Object:
    data: bytes
    encoding: str = ""
    generation: int = field(default_factory=lambda: next(_generations))
    metageneration: int = 1

    @property
    def etag(self):
        """GCS packs the two numbers as fields 1 and 2 of a protocol buffer, just as a Timestamp does its own two."""
        packed = Timestamp(seconds=self.generation, nanos=self.metageneration).SerializeToString()
        return base64.b64encode(packed).decode()

    def resource(self, name):
        resource = {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(self.data)),
            "generation": str(self.generation),
            "metageneration": str(self.metageneration),
            "etag": self.etag,
            "md5Hash": base64.b64encode(hashlib.md5(self.data).digest()).decode(),
            "updated": f"2025-01-01T00:00:{self.metageneration:02d}.000Z",
        }
        if self.encoding:
            resource["contentEncoding"] = self.encoding
        return resource


class Handler(servers.Handler):
    disable_nagle_algorithm = True

    def send_json(self, value, status=200):
        self.reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def fail(self, status, message):
        self.send_json({"error": {"code": status, "message": message}}, status)

    def do_GET(self):
        parts = urlsplit(self.path)
        self.query = dict(parse_qsl(parts.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.refusal:
            return self.fail(self.server.refusal, "Anonymous caller does not have access")
        for pattern, action in ROUTES.items():
            if match := re.fullmatch(pattern, f"{self.command} {parts.path}"):
                return action(self, *map(unquote, match.groups()))
        self.fail(404, "Not Found")

    do_POST = do_PUT = do_DELETE = do_GET

    def find(self, name):
        """The object, or None after answering 404."""
        found = self.server.objects.get(name)
        if found and self.query.get("generation", str(found.generation)) == str(found.generation):
            return found
        return self.fail(404, "No such object")

    def describe_bucket(self):
        self.send_json({"kind": "storage#bucket", "name": BUCKET})

    def list_objects(self):
        prefix, entries = self.query.get("prefix", ""), {}
        for name, found in sorted(self.server.objects.copy().items()):
            folder, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash and self.query.get("delimiter"):
                entries[f"{prefix}{folder}/"] = None
            elif name.startswith(prefix):
                entries[name] = found
        rest = [name for name in entries if name > self.query.get("pageToken", "")]
        names = rest[: min(_PAGE, int(self.query.get("maxResults", _PAGE)))]
        page = {
            "kind": "storage#objects",
            "items": [entries[name].resource(name) for name in names if entries[name]],
            "prefixes": [name for name in names if not entries[name]],
        }
        if names != rest:
            page["nextPageToken"] = names[-1]
        self.send_json(page)

    def describe(self, name):
        if found := self.find(name):
            self.send_json(found.resource(name))

    def download(self, name):
        if not (found := self.find(name)):
            return
        if found.encoding:  # as for a client that accepts the encoding
            return self.serve(found.data, ranges=False, headers={"Content-Encoding": found.encoding})
        self.serve(found.data)

    def store(self, name, data):
        with self.server.lock:
            if self.query.get("ifGenerationMatch") == "0" and name in self.server.objects:
                return self.fail(412, "At least one of the pre-conditions you specified did not hold.")
            stored = self.server.objects[name] = Object(data)
        self.send_json(stored.resource(name))

    def upload(self):
        if self.query["uploadType"] == "multipart":
            boundary = b"--" + self.headers.get_param("boundary").encode()
            _, metadata, content, _ = self.body.split(boundary)
            name = json.loads(metadata.partition(b"\n\n")[2])["name"]
            return self.store(name, content.partition(b"\n\n")[2].removesuffix(b"\n"))
        number = str(next(_generations))
        self.server.uploads[number] = json.loads(self.body)["name"], bytearray()
        self.reply(200, headers={"Location": f"{self.server.url}/resumable/{number}"})

    def upload_chunk(self, number):
        name, data = self.server.uploads[number]
        data += self.body
        if self.headers["Content-Range"].endswith(f"/{len(data)}"):
            return self.store(name, bytes(data))
        self.reply(308, headers={"Range": f"bytes=0-{len(data) - 1}"})

    def copy(self, source, target):
        if found := self.find(source):
            stored = self.server.objects[target] = Object(found.data)
            self.send_json({"kind": "storage#rewriteResponse", "done": True, "resource": stored.resource(target)})

    def delete(self, name):
        if self.server.objects.pop(name, None):
            return self.reply(204)
        self.fail(404, "No such object")


_OBJECTS = f"/storage/v1/b/{BUCKET}/o"
ROUTES = {
    f"GET /storage/v1/b/{BUCKET}": Handler.describe_bucket,
    f"GET {_OBJECTS}/?": Handler.list_objects,
    f"GET {_OBJECTS}/([^/]+)": Handler.describe,
    f"GET /download{_OBJECTS}/([^/]+)": Handler.download,
    f"POST /upload{_OBJECTS}": Handler.upload,
    r"(?:POST|PUT) /resumable/(\d+)": Handler.upload_chunk,
    f"POST {_OBJECTS}/([^/]+)/rewriteTo/b/{BUCKET}/o/([^/]+)": Handler.copy,
    f"DELETE {_OBJECTS}/([^/]+)": Handler.delete,
}


class Store(tls.SecureSite):
    """One bucket. If `refusal` is set, every request is answered with that status."""

    def __init__(self, folder):
        super().__init__(folder)
        self.RequestHandlerClass = Handler
        self.objects, self.uploads, self.refusal, self.lock = {}, {}, None, threading.Lock()

    def client_environment(self):
        """Keeps gcsfs on loopback. Without these, it would ask Google's metadata server for a token and more."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "SSL_CERT_FILE": str(self.certificate),
            "FSSPEC_GS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
        }

    def add(self, name, data, **fields):
        self.objects[name] = Object(data.encode() if isinstance(data, str) else data, **fields)
        return f"gs://{BUCKET}/{name}"

    def change_metadata(self):
        """As a new ACL or a custom field on every object would."""
        for stored in self.objects.values():
            stored.metageneration += 1

    def files_under(self, prefix):
        return {name.removeprefix(prefix): x.data for name, x in self.objects.items() if name.startswith(prefix)}
