"""The norms on a CPU. Tensors are [B, H, W, C].

A norm and its SiLU take several passes over their tensor. So they work on a strip of rows that stays in the cache,
and write it where the convolution that follows wants it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from wdsprep.encoders.vae import blueprint

# Takes some rows of an image, and writes what a convolution is to see of them into its second argument.
Activation = Callable[[torch.Tensor, torch.Tensor], None]
_STRIP_VALUES = 2**17  # for each thread


def silu(rows: torch.Tensor, out: torch.Tensor) -> None:
    torch.ops.aten.silu.out(rows, out=out)


def unchanged(rows: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(rows)


def strip_height(x: torch.Tensor) -> int:
    return max(1, _STRIP_VALUES * torch.get_num_threads() // x[:, 0].numel())


def _strips(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.split(strip_height(x), 1)


class Norm(ABC):
    @abstractmethod
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """The normalised tensor."""

    @abstractmethod
    def with_silu(self, x: torch.Tensor) -> tuple[torch.Tensor, Activation]:
        """A tensor, and the function that turns any rows of it into the SiLU of the normalised `x`."""


class CpuRmsNorm(Norm):
    """Computes in fp32 whatever it is given, so a result in bf16 is rounded only once."""

    def __init__(self, norm: blueprint.RmsNorm) -> None:
        self._gain = norm.gain

    def _in_fp32(self, x: torch.Tensor) -> torch.Tensor:
        x = x.float()
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(blueprint.SHORTEST_LENGTH)
        return (x * lengths.reciprocal_()).mul_(self._gain)

    def _activate(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        for strip, target in zip(_strips(rows), _strips(out), strict=True):
            normal = self._in_fp32(strip)
            if target.dtype == torch.float32:
                silu(normal, target)
            else:
                target.copy_(torch.nn.functional.silu(normal, inplace=True))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._in_fp32(x).to(x.dtype)

    def with_silu(self, x: torch.Tensor) -> tuple[torch.Tensor, Activation]:
        return x, self._activate


class ExactGroupNorm(Norm):
    """For fp32. In this layout torch's own kernel loses digits when a group's mean is far above its deviation."""

    def __init__(self, norm: torch.nn.GroupNorm) -> None:
        self._groups, self._epsilon = norm.num_groups, norm.eps
        self._gamma, self._beta = (x.detach().double().view(self._groups, -1) for x in (norm.weight, norm.bias))

    def _statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each group's mean and variance, as float64 [B, groups, 1].

        Each strip's values are squared as distances from their own channel's mean, so nothing large cancels.
        """
        strips = [strip.flatten(1, 2) for strip in _strips(x)]
        means = []
        squares = []
        for strip in strips:
            means.append(strip.mean(1, keepdim=True))
            squares.append((strip - means[-1]).square_().sum(1, keepdim=True))
        by_group = len(x), len(strips), self._groups, -1
        strip_means, strip_squares = (torch.cat(parts, 1).double().view(by_group) for parts in (means, squares))
        counts = strip_means.new_tensor([strip.shape[1] for strip in strips]).view(-1, 1, 1)
        total = x[0].numel() // self._groups
        mean = (counts * strip_means).sum((1, 3), keepdim=True) / total
        variance = (strip_squares + counts * (strip_means - mean).square()).sum((1, 3), keepdim=True) / total
        return mean[:, 0], variance[:, 0]

    def _scale_and_shift(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, variance = self._statistics(x)
        scale = self._gamma * (variance + self._epsilon).rsqrt()
        shift = self._beta - mean * scale
        return scale.float().view(len(x), 1, 1, -1), shift.float().view(len(x), 1, 1, -1)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        scale, shift = self._scale_and_shift(x)
        return torch.addcmul(shift, x, scale)

    def with_silu(self, x: torch.Tensor) -> tuple[torch.Tensor, Activation]:
        scale, shift = self._scale_and_shift(x)

        def activate(rows: torch.Tensor, out: torch.Tensor) -> None:
            for strip, target in zip(_strips(rows), _strips(out), strict=True):
                silu(torch.addcmul(shift, strip, scale), target)

        return x, activate


class TorchGroupNorm(Norm):
    """For bf16. torch's kernel sums in fp32, so the digits that it loses are ones that bf16 never had."""

    def __init__(self, norm: torch.nn.GroupNorm) -> None:
        self._norm = norm

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._norm(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def with_silu(self, x: torch.Tensor) -> tuple[torch.Tensor, Activation]:
        return self(x), silu
