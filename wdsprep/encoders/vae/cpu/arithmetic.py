"""What differs between the CPU's forms. Tensors are [B, H, W, C]."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch

from wdsprep.encoders.vae import blueprint
from wdsprep.encoders.vae.cpu.norms import Activation, CpuRmsNorm, Norm


class Convolve(Protocol):
    def __call__(self, x: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
        """The convolution of `x`, and `plus` added to it."""


class ActivateAndConvolve(Protocol):
    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation) -> torch.Tensor:
        """The 3x3 convolution of the activated `x`, and `residual` added to it. It may overwrite `residual`."""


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
    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Attention with one head, on [B, N, C]. The queries are already scaled."""
