"""Runs one job under torchrun through a seeded storm of faults, and compares its bytes with an unbroken run's.

    python scripts/chaos.py --faults 100 [--seed 0] [--small-disk DIR]

It kills launchers, ranks and workers, cuts connections, fills the disk and changes the world size. With
--small-disk, a folder on a file system of a few dozen megabytes, the disk is really filled; otherwise the
ranks' writes are made to fail by a limit on file size. Linux only.
"""

import argparse
import contextlib
import hashlib
import io
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
from PIL import Image

PATIENCE = 180  # seconds without the expected event that count as a hang
ENDINGS = ("full disk", "SIGKILL to a rank", "SIGKILL to the launcher", "SIGTERM to the launcher", "SIGTERM to a rank")


def make_tar(number: int) -> bytes:
    buffer, noise = io.BytesIO(), random.Random(number)
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for key in range(20):
            Image.frombytes("RGB", (24, 20), noise.randbytes(1440)).save(image := io.BytesIO(), "JPEG")
            members = {"jpg": image.getvalue()[: 700 if key == 7 else None], "txt": f"{number} {key}".encode()}
            for suffix, data in members.items():
                info = tarfile.TarInfo(f"{key}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    server: "Source"

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        data = self.server.tars[int(self.path[1:-4])]
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        start, stop = (int(span[1]), int(span[2] or len(data) - 1) + 1) if span else (0, len(data))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for offset in range(start, stop, 4096):
                if offset > start and self.server.cut.acquire(blocking=False):
                    return self.server.was_cut.set()
                self.wfile.write(data[offset : min(offset + 4096, stop)])
                time.sleep(self.server.pause)


class Source(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, count: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.tars, self.pause = [make_tar(number) for number in range(count)], 0.0
        self.cut, self.was_cut = threading.Semaphore(0), threading.Event()
        self.pattern = f"http://127.0.0.1:{self.server_port}/{{0..{count - 1}}}.tar"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Launch:
    """One start of the job."""

    def __init__(self, arguments: list[str], out: Path, world: int) -> None:
        self.out, self.log = out, tempfile.TemporaryFile("w+")
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
        command += [f"--nproc_per_node={world}", "-m", "wdsprep.encode", *arguments, "--out", str(out)]
        self.process = psutil.Popen(command, stdout=self.log, stderr=subprocess.STDOUT)

    def fail(self, problem: str) -> SystemExit:
        for process in self.survivors():
            process.kill()
        self.log.seek(0)
        return SystemExit(f"{self.log.read()[-4000:]}\nFAILED: {problem}")

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise self.fail(f"hung while waiting for {what}")
            time.sleep(0.02)

    def alive_until(self, condition: Callable[[], object], what: str) -> None:
        self.wait_until(lambda: condition() or self.process.poll() is not None, what)
        if self.process.poll() is not None:
            raise self.fail(f"the job ended before {what}")

    def survivors(self) -> list[psutil.Process]:
        return [p for p in psutil.process_iter(["cmdline"]) if str(self.out) in (p.info["cmdline"] or ())]

    def workers(self) -> list[psutil.Process]:
        return [worker for rank in self.process.children() for worker in rank.children()]

    def end(self) -> int:
        self.wait_until(lambda: self.process.poll() is not None, "the launcher's exit")
        self.wait_until(lambda: not self.survivors(), "the last process to go")
        return self.process.wait()


def receipts(out: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in out.glob(".wdsprep/receipts/*")}


def digests(out: Path) -> dict[str, str]:
    paths = [*out.glob("shard-*.tar"), *out.glob(".wdsprep/skipped/*"), *out.glob(".wdsprep/offsets/*")]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def fill_disk(launch: Launch, really: bool) -> None:
    if not really:
        for rank in launch.process.children():
            rank.rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
        return
    with open(launch.out.parent / "ballast", "ab", buffering=0) as ballast:
        deadline = time.monotonic() + PATIENCE
        while launch.process.poll() is None and time.monotonic() < deadline:  # the job frees room as it fails
            try:
                ballast.write(bytes(2**16))
            except OSError:
                time.sleep(0.01)


def torment(launch: Launch, source: Source, ending: str, dice: random.Random, really_fill: bool) -> list[str]:
    """Returns the faults that it dealt."""
    before = len(receipts(launch.out))
    launch.alive_until(lambda: len(receipts(launch.out)) > before, "a new receipt")
    faults = dice.sample(["cut connection"] * 3 + ["SIGKILL to a worker"] * 2, dice.randint(3, 5))
    for fault in faults:
        time.sleep(dice.random() * 0.3)
        if fault == "cut connection":
            source.was_cut.clear()
            source.cut.release()
            launch.alive_until(source.was_cut.is_set, "a connection to cut")
            continue
        while True:
            launch.alive_until(launch.workers, "a worker")
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                dice.choice(launch.workers()).kill()
                break
    time.sleep(dice.random())
    if ending == "full disk":
        fill_disk(launch, really_fill)
    else:
        victim = dice.choice(launch.process.children()) if "rank" in ending else launch.process
        victim.send_signal(signal.Signals[ending.split()[0]])
    if launch.end() == 0:
        raise launch.fail(f"status 0 after {ending}")
    (launch.out.parent / "ballast").unlink(missing_ok=True)
    return [*faults, ending]


def storm(scratch: Path, out: Path, wanted: int, seed: int, really_fill: bool) -> Counter[str]:
    import diffusers
    import torch

    import wdsprep

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, **blocks).save_pretrained(scratch / "vae")
    source, dice, faults = Source(40 + 3 * wanted), random.Random(seed), Counter[str]()
    fields = {"vae.model": scratch / "vae", "image.size": 16, "shard_bytes": 40_000}
    wdsprep.prepare(source.pattern, scratch / "calm", set=fields, device="cpu", threads=1, quiet=True)
    expected = digests(scratch / "calm")
    arguments = [
        source.pattern,
        "--device=cpu",
        "--threads=1",
        "--workers=2",
        *(f"--set={k}={v}" for k, v in fields.items()),
    ]

    world, source.pause = 1, 0.1
    for ending in itertools.cycle(ENDINGS):
        if faults.total() >= wanted:
            break
        world, finished = dice.choice([size for size in (1, 2, 3) if size != world]), receipts(out)
        launch = Launch(arguments, out, world)
        faults.update(["new world size"] * bool(faults) + torment(launch, source, ending, dice, really_fill))
        if not digests(out).items() <= expected.items():
            raise launch.fail("a file under a final name is not the unbroken run's")
        if not finished.items() <= receipts(out).items():
            raise launch.fail("a finished unit was done again")
        print(
            f"{faults.total()} faults, {len(receipts(out))}/{len(source.tars)} units, {world} ranks, then {ending}",
            flush=True,
        )

    source.pause = 0
    if (launch := Launch(arguments, out, 1)).end() != 0:
        raise launch.fail("the last run did not complete")
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in (out, scratch / "calm")]
    if digests(out) != expected or manifests[0] != manifests[1] or os.listdir(out / ".wdsprep/tmp"):
        raise launch.fail("the result is not the unbroken run's")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    if options.small_disk and psutil.disk_usage(str(options.small_disk)).total > 10**9:
        parser.error("--small-disk gets filled to the brim, so it must be a file system of under 1 GB")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=options.small_disk) as disk:
        faults = storm(Path(scratch), Path(disk, "out"), options.faults, options.seed, bool(options.small_disk))
    print(f"Identical after {faults.total()} faults: {', '.join(f'{n} {name}' for name, n in faults.most_common())}.")


if __name__ == "__main__":
    main()
