"""What differs between the CPU's forms. Tensors are [B, H, W, C], or a clip's [T, H, W, C]."""

import functools
from abc import ABC, abstractmethod
from typing import Protocol

import torch

from wdsprep.encoders.vae import blueprint
from wdsprep.encoders.vae.chunks import Past
from wdsprep.encoders.vae.cpu.norms import Activation, CpuRmsNorm, Norm


class Convolve(Protocol):
    def __call__(self, x: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
        """The convolution of `x`, and `plus` added to it."""


class ActivateAndConvolve(Protocol):
    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation) -> torch.Tensor:
        """The 3x3 convolution of the activated `x`, and `residual` added to it. It may overwrite `residual`."""


class ContinueClip(Protocol):
    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation, past: Past
    ) -> torch.Tensor:
        """The same with a 3x3x3 convolution, after a clip's first frame. `past` has its frames under this object."""


class _OnWindow:
    def __init__(self, convolve: Convolve, remembered: int) -> None:
        self._convolve, self._remembered = convolve, remembered

    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation, past: Past
    ) -> torch.Tensor:
        return self._convolve(past.window(self, x, self._remembered, functools.partial(activate, x)), residual)


class Arithmetic(ABC):
    """The operations of an encoder, in one precision."""

    dtype: torch.dtype

    def norm(self, norm: blueprint.Norm) -> Norm:
        if isinstance(norm, blueprint.RmsNorm):
            return CpuRmsNorm(norm)
        return self.group_norm(norm)

    @abstractmethod
    def group_norm(self, norm: torch.nn.GroupNorm) -> Norm: ...

    @abstractmethod
    def convolution(self, filters: blueprint.Filters) -> Convolve: ...

    @abstractmethod
    def activated_convolution(self, filters: blueprint.Filters) -> ActivateAndConvolve: ...

    @abstractmethod
    def convolution_in_time(self, filters: blueprint.Filters) -> Convolve:
        """Of a chunk with the frames before it."""

    def activated_convolution_in_time(self, filters: blueprint.Filters, still: ActivateAndConvolve) -> ContinueClip:
        """`still` is the `activated_convolution` of the same filters, whose weights it may share."""
        return _OnWindow(self.convolution_in_time(filters), filters.remembered)

    @abstractmethod
    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Attention with one head, on [B, N, C]. The queries are already scaled."""
