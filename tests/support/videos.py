"""Small videos, made with PyAV."""

import io
import shutil
import struct
import subprocess
import tempfile
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

_CODECS = {"mp4": "libx264", "mov": "libx264", "matroska": "libx264", "webm": "libvpx-vp9", "avi": "mpeg4"}
_QUICK = {
    "libx264": {"preset": "veryfast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "0"},
    "mpeg4": {"qmin": "2", "qmax": "2"},
}
_TICKS = 60_000  # in a second, for frames with times of their own
_BITS = 12


def scene(seed, frames=40, size=(64, 48), speed=1.0):
    """uint8 [T, H, W, 3]: waves of colour that drift smoothly. Two seeds give scenes with a cut between them."""
    rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    y, x = np.mgrid[0 : 1 : size[1] * 1j, 0 : 1 : size[0] * 1j][..., None]
    phase = rng.uniform(-9, 9, 3) * x + rng.uniform(-9, 9, 3) * y + rng.uniform(0, 7, 3)
    middle, drift = rng.uniform(90, 165, 3), speed * rng.uniform(0.05, 0.1, 3)
    return np.stack([np.rint(middle + 80 * np.sin(phase + drift * at)).astype(np.uint8) for at in range(frames)])


def numbered(frames, size=(96, 32)):
    """Frames that carry their own number, as stripes. `number_of` reads it, also after a resize."""
    bits = np.arange(frames)[:, None] >> np.arange(_BITS) & 1
    stripes = (32 + 192 * bits[:, np.arange(size[0]) * _BITS // size[0]]).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(stripes[:, None, :, None], (frames, size[1], size[0], 3)))


def number_of(pixels):
    columns = ((np.arange(_BITS) + 0.5) * pixels.shape[1] / _BITS).astype(int)
    return int((pixels[:, columns].mean((0, 2)) > 128) @ (1 << np.arange(_BITS)))


def encoded(arrays, fps=16, format="mp4", codec=None, times=None, pix_fmt="yuv420p", options=None, muxing=None):
    """A file's bytes. `times` gives each frame its own, in seconds. `options` go to the encoder."""
    codec, rate = codec or _CODECS[format], Fraction(fps).limit_denominator(1001)
    tick = 1 / rate if times is None else Fraction(1, _TICKS)
    file = io.BytesIO()
    with av.open(file, "w", format=format, options={"fflags": "bitexact", **(muxing or {})}) as container:
        stream = container.add_stream(codec, rate, options=_QUICK.get(codec, {}) | (options or {}))
        stream.pix_fmt, stream.thread_count, stream.codec_context.time_base = pix_fmt, 1, tick
        for at, pixels in enumerate(arrays):
            if at == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = at if times is None else round(times[at] * _TICKS), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def mp4(seed, frames=40, size=(64, 48), fps=16):
    """Smooth motion with no cut."""
    return encoded(scene(seed, frames, size), fps)


def animation(arrays, milliseconds=50, format="GIF", **options):
    """A GIF or a WEBP. `milliseconds` is one delay, or one for each frame."""
    first, *others = (Image.fromarray(pixels) for pixels in arrays)
    file = io.BytesIO()
    first.save(file, format, save_all=True, append_images=others, duration=milliseconds, lossless=True, **options)
    return file.getvalue()


def turned(data, a, b, c, d):
    """An mp4 with a display matrix that takes (x, y) to (ax + cy, bx + dy)."""
    place = data.index(b"tkhd") + 44
    return data[:place] + struct.pack(">5i", *(2**16 * one for one in (a, b, 0, c, d))) + data[place + 20 :]


def frames_of(data):
    """uint8 [T, H, W, 3], by plain PyAV."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def ffmpeg(data, *arguments, before=(), format="mp4"):
    """What the program makes of a file. `before` are its arguments for the input."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in"), Path(folder, "out")
        source.write_bytes(data)
        command = ["ffmpeg", "-v", "error", "-nostdin", *before, "-i", source, "-threads", "1", *arguments]
        subprocess.run([*command, "-f", format, target], check=True)
        return target.read_bytes()
