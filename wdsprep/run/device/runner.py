"""One encoder on one device: its precision, compiling, and running out of memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from wdsprep.encoders.base import Encoder
from wdsprep.errors import UsageError, describe
from wdsprep.run.device.hardware import DTYPES, Hardware

Tensors = Mapping[str, torch.Tensor]


def _is_out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


class TooLarge(UsageError):
    pass


class Runner:
    def __init__(self, encoder: Encoder, hardware: Hardware, warn: Callable[[str], None]) -> None:
        self.encoder, self.hardware, self.warn = encoder, hardware, warn
        self.ladder = [name for name in hardware.precisions if name == hardware.asked or name not in encoder.shunned]
        self.precision = self.ladder[0]
        self._nets: dict[str, Any] = {}
        self.variant = ""  # "compiled", "winograd" or "fused": a faster form of the model in this precision
        self._fast: Any = None
        self.checked = False  # whether the tuning is over
        self._padded_to = 0
        self._most: dict[str, int] = defaultdict(lambda: 2**31)  # samples per call, by precision

    @property
    def wider(self) -> list[str]:
        return self.ladder[self.ladder.index(self.precision) + 1 :]

    def _load(self, precision: str, channels_last: bool) -> Any:
        net: Any = self.encoder.load(self.hardware.device, DTYPES[precision])
        if channels_last and self.encoder.convolutional:
            net.use_channels_last()
        return net

    def net(self, precision: str) -> Any:
        if precision not in self._nets:
            # On a GPU, channels-last slows GroupNorm down unless the compiler fuses it.
            self._nets[precision] = self._load(precision, self.hardware.device.type == "cpu")
        return self._nets[precision]

    def unload(self, precision: str) -> None:
        self._nets.pop(precision, None)
        if self.hardware.device.type == "cuda":
            torch.cuda.empty_cache()

    def compile(self, batch_size: int, one_size: bool) -> None:
        """Takes effect at the next call. One size gets one static graph, buckets one dynamic graph."""
        self._padded_to = batch_size if one_size and self.hardware.device.type != "cpu" else 0
        try:
            self.variant = "compiled"
            self._fast = torch.compile(self._load(self.precision, True), dynamic=not one_size)
        except Exception as error:
            self._give_up(error)

    def use_cpu_form(self) -> None:
        net = self._load("fp32", True)
        try:
            self.variant = net.use_cpu_form(DTYPES[self.precision])
            self._fast = net if self.variant else None
        except (AttributeError, RuntimeError) as error:  # it calls operators that torch may change
            self._give_up(error)

    def run_eagerly(self) -> None:
        self.variant, self._fast = "", None

    def _give_up(self, error: Exception) -> None:
        what = "torch.compile" if self.variant == "compiled" else "its fast form"
        self.warn(f"{what} failed, so {self.encoder.name} runs eagerly in {self.precision} ({describe(error)[:200]})")
        self.run_eagerly()

    def _call(self, tensors: Tensors, count: int, precision: str) -> dict[str, torch.Tensor]:
        if self.variant and precision == self.precision:
            try:
                padded = tensors
                if count < (size := min(self._padded_to, self._most[precision])):  # a short batch would compile anew
                    rows = torch.arange(size, device=self.hardware.device) % count
                    padded = {name: tensor[rows] for name, tensor in tensors.items()}
                return {name: x[:count] for name, x in self.encoder.encode(self._fast, padded).items()}
            except Exception as error:
                if _is_out_of_memory(error):
                    raise
                if self.checked and self.variant == "fused":  # the library's form has not been held against fp32
                    self.precision = precision = "fp32"
                self._give_up(error)
        return self.encoder.encode(self.net(precision), tensors)

    @torch.inference_mode()
    def run(self, tensors: Tensors, precision: str | None = None) -> dict[str, torch.Tensor]:
        """float32 outputs, on the device."""
        total, precision = len(next(iter(tensors.values()))), precision or self.precision
        fits_cache = None
        if self.encoder.convolutional:
            fits_cache = self.hardware.images_per_call(tensors["pixels"].shape[1] * tensors["pixels"].shape[2])
        pieces: list[dict[str, torch.Tensor]] = []
        done = 0
        while done < total:
            count = min(total - done, self._most[precision], fits_cache or total)
            try:
                piece = {name: tensor[done : done + count] for name, tensor in tensors.items()}
                pieces.append(self._call(piece, count, precision))
                done += count
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                if count == 1:
                    raise TooLarge(
                        f"{self.hardware.device} runs out of memory on a single sample in {self.encoder.name}; "
                        "free the device, or choose a smaller size or model"
                    ) from None
                self._most[precision] = (count + 1) // 2
                self.warn(f"out of memory: {self.encoder.name} goes on in batches of {self._most[precision]}")
        return {name: torch.cat([piece[name] for piece in pieces]).float() for name in pieces[0]}
