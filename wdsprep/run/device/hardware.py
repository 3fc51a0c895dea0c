"""One rank's device and cores, and the fast defaults for them."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from wdsprep.encoders.base import Encoder
from wdsprep.encoders.devices import DeviceKind, kind_of
from wdsprep.errors import UsageError
from wdsprep.run.coordination.messages import Placement
from wdsprep.run.device.placement import place_ranks, take_inventory
from wdsprep.run.options import Options

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}  # narrowest range first
BASE_AREA = 256 * 256
_LARGE_CARD_BYTES = 32 * 10**9
_MOST_BYTES_PER_BATCH = 32 * 2**20  # every worker holds a few batches
_MOST_BYTES_FOR_THE_SAKE_OF_TEXT = 96 * 2**20
_MOST_BYTES_OF_CLIPS = 96 * 2**20  # in a batch, unless a single clip is larger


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


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return cpu_has_bf16()


def _precisions(device: torch.device, asked: str) -> list[str]:
    halves = kind_of(device).half_precisions
    if asked == "fp16" and asked not in halves:
        raise UsageError("fp16 on a CPU is hundreds of times slower than fp32; use --precision auto")
    fast = [name for name in halves if name != "bf16" or _has_bf16(device)]
    ladder = [name for name in DTYPES if name in (*fast, asked, "fp32")]
    if asked == "auto":
        return ladder
    return ladder[ladder.index(asked) :]


def _threads(device: torch.device, placement: Placement) -> int:
    if device.type != "cpu":
        return 1
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = chosen == "1" and placement.ranks_on_host > 1
    if chosen.isdigit() and int(chosen) and not set_by_torchrun:
        return int(chosen)
    return placement.cores


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    precisions: list[str]  # the first choice, then those to widen to
    threads: int
    placement: Placement
    asked: str = "auto"  # the precision
    memory: int = 0  # of a CUDA device, in bytes

    @classmethod
    def detect(cls, options: Options, placement: Placement | None = None) -> "Hardware":
        """Without a placement, the process is taken to be alone."""
        placement = placement or place_ranks([take_inventory(options.device)], options.device, print)[0]
        device = torch.device(placement.device)
        name, memory = kind_of(device).name, 0
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            name, memory = card.name, card.total_memory
        threads = options.threads or _threads(device, placement)
        return cls(device, name, _precisions(device, options.precision), threads, placement, options.precision, memory)

    @property
    def kind(self) -> DeviceKind:
        return kind_of(self.device)

    def activate(self) -> None:
        torch.set_num_threads(self.threads)
        keep_large_blocks()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.allow_tf32 = False  # fp32 is the reference, so it must be fp32
            # cuDNN's attention makes a plan for each new length of caption, which takes longer than a batch.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def free_cached_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def batch_size(self, encoders: Sequence[Encoder], area: int, sample_bytes: int) -> int:
        """As many samples as keep the costliest model busy. `sample_bytes` is what a worker holds for each."""
        if not self.kind.needs_large_batches:
            return 8
        by_area = min(64, 32 * BASE_AREA // area)
        tokens_per_batch = 2**15 if self.memory >= _LARGE_CARD_BYTES else 2**14
        sizes = [by_area if e.convolutional else tokens_per_batch // e.tokens for e in encoders if e.has_weights]
        return max(4, min(256, _MOST_BYTES_PER_BATCH // max(sample_bytes, 1), *(sizes or [by_area])))

    def clips_in_a_batch(self, encoders: Sequence[Encoder], area: int, clip_bytes: int) -> int:
        """Of the longest length. A model works on only a chunk of each at a time."""
        chunk_frames = max((encoder.chunk_frames for encoder in encoders), default=1)
        keep_it_busy = min(64, 32 * BASE_AREA // (area * chunk_frames)) if self.kind.needs_large_batches else 8
        return max(1, min(keep_it_busy, _MOST_BYTES_OF_CLIPS // max(clip_bytes, 1)))

    def widened_batch_size(self, encoders: Sequence[Encoder], usual: int, sample_bytes: int) -> int:
        """A large text encoder needs more captions at a time than a VAE takes large images."""
        wanted = max((encoder.least_batch for encoder in encoders), default=0)
        return max(usual, min(wanted, _MOST_BYTES_FOR_THE_SAKE_OF_TEXT // max(sample_bytes, 1)))

    def workers(self, has_weights: bool) -> int:
        cores = self.placement.cores
        if self.kind.is_slow and has_weights:  # the model is a hundred times slower than decoding
            return max(1, cores // 16)
        cores_for_launching = 1 if self.kind.queues_work else 0
        return max(1, min(16, cores - cores_for_launching))

    def images_per_call(self, area: int) -> int:
        """On a CPU a convolutional model runs fastest when one call's activations stay near the cache."""
        return max(1, BASE_AREA * max(1, self.threads // 8) // area)
