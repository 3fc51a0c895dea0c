"""What is measured of every contender, in the same way."""

import contextlib
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

_WARM_UP_SHARE = 0.25
_PROFILED_BATCHES = 3


class BusyMeter:
    """Reads the driver's utilisation figure for one card, ten times a second."""

    def __init__(self, uuid: str) -> None:
        self._readings: list[tuple[float, float]] = []
        query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
        command = ["nvidia-smi", f"--id=GPU-{uuid}", *query, "--loop-ms=100"]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self) -> None:
        for line in self._process.stdout or ():
            with contextlib.suppress(ValueError):  # some cards answer [N/A]
                self._readings.append((time.perf_counter(), float(line)))

    def stop(self, start: float, end: float) -> float | None:
        """The mean percentage between two moments."""
        self._process.kill()
        self._process.wait()
        inside = [percent for moment, percent in list(self._readings) if start <= moment <= end]
        return statistics.fmean(inside) if inside else None


class RunMeter:
    """Follows a run batch by batch. The first quarter of its time is warm-up, and does not count."""

    def __init__(self, device: str, seconds: float) -> None:
        self._device, self._seconds = torch.device(device), seconds
        self._batches: list[tuple[float, int]] = []
        self._busy = None
        if self._device.type == "cuda":
            with contextlib.suppress(OSError):  # there is no nvidia-smi
                self._busy = BusyMeter(str(torch.cuda.get_device_properties(self._device).uuid))

    def count(self, images: int) -> None:
        """Called when a batch's latents have reached the host."""
        if not self._batches and self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        self._batches.append((time.perf_counter(), images))

    @property
    def has_enough(self) -> bool:
        return len(self._batches) >= 4 and self._batches[-1][0] - self._batches[0][0] >= self._seconds

    def figures(self) -> dict[str, Any]:
        first, last = self._batches[0][0], self._batches[-1][0]
        warm = first + _WARM_UP_SHARE * (last - first)
        start = max(moment for moment, _ in self._batches if moment <= warm)
        is_cuda = self._device.type == "cuda"
        return {
            "images_per_second": sum(images for moment, images in self._batches if moment > start) / (last - start),
            "busy_percent": self._busy.stop(start, last) if self._busy else None,
            "peak_megabytes": torch.cuda.max_memory_allocated(self._device) / 1e6 if is_cuda else None,
        }


def costliest_kernels(run_batch: Callable[[], torch.Tensor], device: str) -> list[dict[str, Any]]:
    """The ten with the most time in a batch. On a CPU, they are operators."""
    on_cpu = device == "cpu"
    with profile(activities=[ProfilerActivity.CPU if on_cpu else ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_BATCHES):
            run_batch().cpu()
    microseconds = {
        event.key: event.self_cpu_time_total if on_cpu else event.self_device_time_total
        for event in profiler.key_averages()
    }
    total = sum(microseconds.values()) or 1
    return [
        {"name": name, "ms_per_batch": spent / 1000 / _PROFILED_BATCHES, "share": spent / total}
        for name, spent in sorted(microseconds.items(), key=lambda item: -item[1])[:10]
    ]


@torch.inference_mode()
def error_against_fp32(vae: str, pixels: torch.Tensor, means: torch.Tensor) -> float:
    """The worst relative L2 distance to diffusers in fp32, of up to four images. `pixels` are uint8 [B, H, W, 3]."""
    from diffusers import AutoencoderKL

    torch.backends.cudnn.allow_tf32 = False
    model, errors = AutoencoderKL.from_pretrained(vae).to(pixels.device), []
    for image, ours in zip(pixels[:4], means, strict=False):
        x = image.permute(2, 0, 1)[None].float() / 127.5 - 1
        exact = model.encode(x).latent_dist.mean[0] * model.config.scaling_factor
        errors.append(float((ours - exact).norm() / exact.norm()))
    return max(errors)
