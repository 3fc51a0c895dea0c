"""The storm's sources, which it keeps changing, and what a dataset of them must hold.

An item is a tar or one photo of a folder. Each sample's caption names its item and that item's version, and its
pixels follow from its caption. With video, every other sample is a lossless video that gives two clips.
"""

import contextlib
import io
import itertools
import json
import random
import re
import tarfile
import threading
import time
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image

SIZES = (8, 8), (16, 8)  # with two buckets, a shard's bytes depend on the batch size
SAMPLES_PER_TAR = 10
UNREADABLE = 7  # the sample of each tar that is no image
POISON = "remote1 3"  # the sample on which the recipe's filter crashes its process
CLIP_FRAMES, CLIPS_PER_VIDEO, FPS = 5, 2, 10
VIDEO = json.dumps({"frames": [CLIP_FRAMES], "fps": FPS, "clips": "chunk", "cuts": "ignore"})  # the recipe's section
_VIDEO_BYTES = 8192
_LOCAL_TARS, _PHOTOS, _CHUNKS = 6, 12, 8

FILTER = f"""import os, signal

def keep(sample):
    if sample.caption.startswith("{POISON} "):
        os.kill(os.getpid(), signal.SIGSEGV)
    return True
"""


SEEN = """import torch

class Seen(torch.nn.Module):
    def forward(self, images):
        return images.flatten(1)[:, :64]
"""


def is_a_video(number: int) -> bool:
    return number % 2 == 0


def caption_of(item: str, number: int, version: int) -> str:
    return f"{item} {number} v{version:04d}"


def picture_of(caption: str, frame: int = 0) -> Image.Image:
    size = SIZES[int(caption.split()[1]) % 3 % 2]
    return Image.frombytes("RGB", size, random.Random(f"{caption} {frame}").randbytes(3 * size[0] * size[1]))


def lossless_video(frames: Sequence[Image.Image]) -> bytes:
    """All have the same number of bytes."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mov", options={"fflags": "bitexact"}) as container:
        stream = container.add_stream("png", FPS)
        stream.pix_fmt, (stream.width, stream.height) = "rgb24", frames[0].size
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    room = _VIDEO_BYTES - file.tell()
    return file.getvalue() + (room.to_bytes(4) + b"free").ljust(room, b"\0")


def _files(item: str, number: int, version: int, with_video: bool) -> dict[str, bytes]:
    """Of the same sizes in every version, so that nothing but its version gives a rewritten tar away."""
    caption, image = caption_of(item, number, version), io.BytesIO()
    if with_video and is_a_video(number):
        frames = [picture_of(caption, frame) for frame in range(CLIP_FRAMES * CLIPS_PER_VIDEO)]
        return {"mov": lossless_video(frames), "txt": caption.encode()}
    picture_of(caption).save(image, "BMP")
    return {"bmp": b"no image" if number == UNREADABLE else image.getvalue(), "txt": caption.encode()}


def _tar(item: str, version: int, with_video: bool) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for number in range(SAMPLES_PER_TAR):
            for suffix, data in _files(item, number, version, with_video).items():
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


class _Handler(BaseHTTPRequestHandler):
    server: "Server"

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        name, server = self.path[1:], self.server
        if name not in server.files:
            return self.send_error(404)
        size, span = len(server.files[name]), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(size, int(span[2] or size) + 1)) if span else (0, size)
        self.send_response(206 if span else 200)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{hash(server.files[name])}"')
        self.end_headers()
        step = size // _CHUNKS + 1
        with contextlib.suppress(ConnectionError):
            for offset in range(start, stop, step):
                if offset > start and name.startswith("remote"):
                    server.last_served = name
                    time.sleep(server.seconds_per_tar / _CHUNKS)
                    if server.cuts.acquire(blocking=False):
                        return server.was_cut.set()
                # Like a real server's, a file that is rewritten in mid-answer goes on with its new bytes.
                self.wfile.write(server.files[name][offset : min(offset + step, stop)])


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host: str) -> None:
        super().__init__((host, 0), _Handler)
        self.url, self.files = f"http://{host}:{self.server_port}", dict[str, bytes]()
        self.seconds_per_tar, self.last_served = 0.0, ""
        self.cuts, self.was_cut = threading.Semaphore(0), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Sources:
    def __init__(self, server: Server, folder: Path, remote_tars: int, with_video: bool = False) -> None:
        self._with_video = with_video
        self._server, self._tars, self._photos = server, folder / "tars", folder / "photos"
        self._tars.mkdir(parents=True)
        self._photos.mkdir()
        self.remote = f"{server.url}/remote{{0..{remote_tars - 1}}}.tar"
        self.names = [self.remote, str(self._tars), str(self._photos)]
        self.versions: dict[str, int] = {}  # by item
        self.changes = 0
        self._paths = {f"local{number}": self._tars / f"{number}.tar" for number in range(_LOCAL_TARS)}
        self._new_names = itertools.count()
        for item in (*(f"remote{n}" for n in range(remote_tars)), *self._paths, *(f"photo{n}" for n in range(_PHOTOS))):
            self.rewrite(item)

    def items(self, kind: str) -> list[str]:
        return [item for item in self.versions if item.startswith(kind)]

    def rewrite(self, item: str) -> None:
        """In place. An item that is not there yet is added."""
        version = self.versions.get(item, -1) + 1
        self.changes += 1
        if item.startswith("remote"):
            self._server.files[f"{item}.tar"] = _tar(item, version, self._with_video)
        elif item.startswith("local"):
            _overwrite(self._paths[item], _tar(item, version, self._with_video))
        elif version:  # a photo's caption is fixed, and its pixels stay
            _overwrite(self._photos / f"{item}.txt", caption_of(item, 0, version).encode())
        else:
            for suffix, data in reversed(_files(item, 0, version, self._with_video).items()):
                (hidden := self._photos / ".new").write_bytes(data)
                hidden.rename(self._photos / f"{item}.{suffix}")
        self.versions[item] = version

    def rename(self, item: str) -> None:
        self.changes += 1
        self._paths[item] = self._paths[item].rename(self._tars / f"renamed-{next(self._new_names)}.tar")


def _overwrite(path: Path, data: bytes) -> None:
    path.touch()
    with open(path, "r+b", buffering=0) as file:
        file.write(data)
