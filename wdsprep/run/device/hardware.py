"""The fast defaults for a device."""

import contextlib
import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from wdsprep.errors import UsageError
from wdsprep.processes import usable_cores
from wdsprep.run.coordination.cluster import Cluster
from wdsprep.run.options import Options

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}  # narrowest range first
BASE_AREA = 256 * 256


def cpu_has_bf16() -> bool:
    """In hardware. oneDNN also emulates it on older AVX-512 processors, slower than fp32."""
    if platform.machine() in ("aarch64", "arm64"):
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported()


def keep_large_blocks() -> None:
    """glibc gives each large temporary back to the kernel, and the next layer faults it in again."""
    trim_threshold, mmap_max = -1, -4
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _device(name: str, local_rank: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= (count := torch.cuda.device_count()):
        fix = "start at most that many processes per node" if count else "use --device cpu"
        raise UsageError(f"there is no {device}: torch sees {count} CUDA devices; {fix}")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UsageError("there is no mps device; use --device cpu")
    return device


def _precisions(device: torch.device, asked: str) -> list[str]:
    if device.type == "cpu":
        if asked == "fp16":
            raise UsageError("fp16 on a CPU is hundreds of times slower than fp32; use --precision auto")
        fast = ["bf16"] if cpu_has_bf16() else []
    else:
        native_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        fast = ["fp16", "bf16"] if native_bf16 else ["fp16"]
    ladder = [name for name in DTYPES if name in (*fast, asked, "fp32")]
    return ladder if asked == "auto" else ladder[ladder.index(asked) :]


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    precisions: list[str]  # the first choice, then those to widen to
    cores: int  # this rank's share
    threads: int
    ranks_here: int = 1
    asked: str = "auto"  # the precision

    @classmethod
    def detect(cls, options: Options, cluster: Cluster) -> "Hardware":
        device = _device(options.device, cluster.local_rank)
        cores = max(1, usable_cores() // cluster.local_world)
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        by_torchrun = chosen == "1" and cluster.local_world > 1
        threads = int(chosen) if chosen.isdigit() and int(chosen) and not by_torchrun else cores
        return cls(
            device,
            torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            _precisions(device, options.precision),
            cores,
            options.threads or (threads if device.type == "cpu" else 1),
            cluster.local_world,
            options.precision,
        )

    def activate(self) -> None:
        torch.set_num_threads(self.threads)
        keep_large_blocks()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.allow_tf32 = False  # fp32 is the reference, so it must be fp32

    def batch_size(self, area: int) -> int:
        return 8 if self.device.type == "cpu" else max(4, min(64, 32 * BASE_AREA // area))

    def workers(self, has_weights: bool) -> int:
        if self.device.type == "cpu" and has_weights:  # the model is a hundred times slower than decoding
            return max(1, self.cores // 16)
        return max(1, min(16, self.cores - (self.device.type != "cpu")))

    def images_per_call(self, area: int) -> int | None:
        """On a CPU a convolutional model runs fastest when one call's activations stay near the cache."""
        return max(1, BASE_AREA * max(1, self.threads // 8) // area) if self.device.type == "cpu" else None
