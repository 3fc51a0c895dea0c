"""What the rows share: their inputs, contenders that take turns, and the table."""

import concurrent.futures
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import webdataset
from PIL import Image, ImageCms, ImageOps

from scripts.make_sample import write_sample
from scripts.stand_in import sd_architecture

VAE = "stabilityai/sd-vae-ft-mse"
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Setup:
    scratch: Path
    images: Path | None
    rounds: int
    device: str
    random_weights: bool
    against: str | None = None  # the commit that the rows `commit`, `folder` and `start` compare with
    files: int = 1_000_000  # in the row `folder`

    @functools.cached_property
    def photos(self) -> list[bytes]:
        if self.images:
            found = sorted(p for p in self.images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
            if not found:
                raise SystemExit(f"{self.images} holds no JPEG or PNG")
            return [path.read_bytes() for path in found[:1000]]
        write_sample(sample := self.scratch / "sample.tar")
        with tarfile.open(sample) as tar:
            return [tar.extractfile(m).read() for m in tar if m.name.endswith(".jpg")]  # type: ignore[union-attr]

    @functools.cached_property
    def vae(self) -> str:
        if not self.random_weights:
            return VAE
        sd_architecture().save_pretrained(self.scratch / "vae")
        return str(self.scratch / "vae")

    def tars(
        self, name: str, count: int, size: int, photos: Iterable[bytes] = (), captions: Iterable[str] = ("a photo",)
    ) -> list[str]:
        """`count` tars of `size` captioned samples, going round the photos."""
        source, texts, paths = itertools.cycle(photos or self.photos), itertools.cycle(captions), []
        for number in range(count):
            paths.append(str(self.scratch / f"{name}-{number:05d}.tar"))
            with open(paths[-1], "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
                for key in range(number * size, (number + 1) * size):
                    meta = {"url": f"https://example.com/photos/{key:09d}.jpg"}
                    writer.write({"__key__": f"{key:09d}", "jpg": next(source), "txt": next(texts), "json": meta})
        return paths


def plain_pixels(data: bytes, to_srgb: bool = False) -> Any:
    """The usual way to a [3, 256, 256] tensor in [-1, 1]."""
    import torch  # not for the rows that measure memory

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    if to_srgb and (profile := image.info.get("icc_profile")):
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB")) or image
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    image = image.crop((left, top, left + side, top + side)).resize((256, 256), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 127.5 - 1


def code_of(commit: str, scratch: Path) -> Path:
    """A folder with the project as it was at that commit."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def result_in(code: Path, row: str, call: str) -> Any:
    """Evaluates `call` with that code's own `row` and `kit`, wherever they lie in it. The result travels as JSON."""
    (file,) = [*code.glob(f"benchmarks/{row}.py"), *code.glob(f"*/bench/{row}.py")]
    package = ".".join(file.parent.relative_to(code).parts)
    program = f"import json, pathlib; from {package} import kit, {row} as row; print(json.dumps({call}))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=code, env=os.environ | {"PYTHONPATH": ""})
    return json.loads(output.splitlines()[-1])


def _own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",))


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with _own_process() as process:
        return process.submit(function, *arguments).result()


def race(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each one's median. They take turns, each in its own process, so none gains from another's settings."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_own_process()) for name in contenders}
        for _ in range(rounds):
            for name, contender in contenders.items():
                results[name].append(processes[name].submit(contender).result())
    return {name: statistics.median(values) for name, values in results.items()}


def peak_memory(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Runs it in a new process. Returns its result, and the peak anonymous MB of that process and its children."""
    with _own_process() as process:
        root, peak = psutil.Process(process.submit(os.getpid).result()), 0
        call = process.submit(function, *arguments)
        while not concurrent.futures.wait([call], 0.1).done:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                reports = [Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in (root, *root.children(True))]
                peak = max(peak, sum(map(int, re.findall(r"Pss_Anon:\s+(\d+)", "".join(reports)))))
        return call.result(), peak * 1024 / 1e6


def line(what: str, value: str, beside: str = "") -> None:
    print(f"  {what:<62}{value:>20}   {beside}".rstrip(), flush=True)


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x; target {target:g}x {'met' if ratio >= target else 'MISSED'}"


def ceiling(value: float, target: float, unit: str) -> str:
    return f"target under {target:g}{unit} {'met' if value < target else 'MISSED'}"
