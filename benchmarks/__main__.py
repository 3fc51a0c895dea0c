import argparse
import importlib
import platform
import re
import tempfile
from pathlib import Path

import torch

from benchmarks.kit import Setup
from wdsprep.processes import usable_cores
from wdsprep.run.device.hardware import cpu_has_bf16

ROWS = ("job", "vae", "workers", "overhead", "text", "prompt", "loader")
SLOW_ROWS = (
    *("traffic", "kernels", "pacing", "writer", "still", "clips"),
    *("sizes", "recipes", "reuse", "commit", "start"),
    *("error", "join", "folder", "plan", "cluster", "growth", "reading", "export"),
    *("measure", "remix", "near", "where", "video_worker"),
    *("caption_server", "caption_local", "caption_natural"),
)


def _hardware(device: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{found[1] if found else platform.machine()}, {usable_cores()} cores"
    cpu += f", {torch.backends.cpu.get_cpu_capability()}, {'with' if cpu_has_bf16() else 'no'} bf16"
    return f"{cpu}; {torch.cuda.get_device_name() if device == 'cuda' else 'no GPU'}; torch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}; on request: {' '.join(SLOW_ROWS)}")
    parser.add_argument("--images", type=Path, help="a folder of photos; default: the built-in sample")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--random-weights", action="store_true", help="the real architectures, with no download")
    parser.add_argument("--against", metavar="COMMIT", help="what `commit`, `folder` and `start` compare with")
    parser.add_argument("--files", type=int, default=Setup.files, help="how many the rows `folder` and `where` take")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - {*ROWS, *SLOW_ROWS}:
        parser.error(f"no row named {unknown.pop()}")
    print(f"{_hardware(arguments.device)}. Medians of {arguments.rounds} rounds.")
    with tempfile.TemporaryDirectory(prefix="wdsprep-bench-") as scratch:
        setup = Setup(
            Path(scratch),
            arguments.images,
            arguments.rounds,
            arguments.device,
            arguments.random_weights,
            arguments.against,
            arguments.files,
        )
        for name in arguments.rows or ROWS:
            row = importlib.import_module(f"benchmarks.{name}")
            print(f"\n{name}: {(row.__doc__ or '').splitlines()[0]}", flush=True)
            row.run(setup)


if __name__ == "__main__":
    main()
