"""The arithmetic of the `fused` form: bf16, through oneDNN's packed convolutions."""

import functools
import platform

import torch

from wdsprep.encoders.vae.blueprint import Filters
from wdsprep.encoders.vae.cpu.arithmetic import Arithmetic
from wdsprep.encoders.vae.cpu.norms import TorchGroupNorm
from wdsprep.encoders.vae.cpu.onednn import Convolution, ConvolutionInTime, Direct, RowPairs

_WINOGRAD_FROM = 256  # channels; with fewer it adds error and saves no time
_QUERIES_AT_ONCE = 1024


def gains_from_winograd() -> bool:
    """With AMX, multiplications cost less than the additions that Winograd's form takes in exchange."""
    return platform.machine() == "x86_64" and not torch.cpu._is_amx_tile_supported()


def _attend_in_one_image(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    scores = functools.partial(torch.ops.mkldnn._linear_pointwise, W=keys, B=None, attr="none", scalars=[])
    parts = queries.split(_QUERIES_AT_ONCE)
    return torch.cat([scores(part, algorithm="").softmax(1).bfloat16() @ values for part in parts])


class Bf16(Arithmetic):
    dtype = torch.bfloat16

    def group_norm(self, norm: torch.nn.GroupNorm) -> TorchGroupNorm:
        return TorchGroupNorm(norm)

    def convolution(self, filters: Filters) -> Convolution:
        return Convolution(filters.weight, filters.bias, (filters.padding, filters.padding), filters.stride)

    def activated_convolution(self, filters: Filters) -> RowPairs | Direct:
        if len(filters.weight) >= _WINOGRAD_FROM and gains_from_winograd():
            return RowPairs(filters)
        return Direct(filters)

    def convolution_in_time(self, filters: Filters) -> ConvolutionInTime:
        return ConvolutionInTime(filters)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The scores are too large for bf16, and torch's own kernel takes twice as long."""
        return torch.stack(list(map(_attend_in_one_image, queries.float(), keys.float(), values)))
