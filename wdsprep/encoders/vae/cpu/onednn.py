"""bf16 convolutions on a CPU, through the oneDNN operators that torch's own compiler calls.

Unlike `conv2d`, those keep their weights packed and can add their result to a tensor. Tensors are [B, H, W, C].
"""

from collections.abc import Sequence

import torch

from wdsprep.encoders.vae.blueprint import Filters
from wdsprep.encoders.vae.chunks import as_frames, as_volume
from wdsprep.encoders.vae.cpu.norms import Activation, silu

_STRIP_VALUES = 2**19  # per two threads: a strip's temporaries stay in the cache


class Convolution:
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, padding: Sequence[int], stride: int = 1
    ) -> None:
        self._geometry = list(padding), [stride, stride], [1, 1], 1
        self._bias = None if bias is None else bias.bfloat16()
        weight = weight.to(torch.bfloat16, memory_format=torch.channels_last)
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight, *self._geometry, [1, weight.shape[1], 64, 64]
        )

    def __call__(self, x: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
        """`plus` is added before the result is rounded."""
        if plus is not None and plus.shape[1:3] == (1, 1):  # older versions of torch cannot tell one pixel's layout
            return self(x) + plus
        operator, x = torch.ops.mkldnn._convolution_pointwise, x.permute(0, 3, 1, 2)
        arguments = self._weight, self._bias, *self._geometry
        if plus is None:
            return operator(x, *arguments, "none", [], "").permute(0, 2, 3, 1)
        return operator.binary(x, plus.permute(0, 3, 1, 2), *arguments, "add", 1.0, None, [], None).permute(0, 2, 3, 1)


class ConvolutionInTime:
    """Of [T, H, W, C], with no padding in time. A sum over three frames is rounded only once."""

    def __init__(self, conv: Filters, dtype: torch.dtype = torch.bfloat16) -> None:
        padding, strides = [0, conv.padding, conv.padding], [conv.time_stride, conv.stride, conv.stride]
        self._geometry, self._bias = (padding, strides, [1, 1, 1], 1), conv.bias.to(dtype)
        weight = conv.in_time().to(dtype, memory_format=torch.channels_last_3d)
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight, *self._geometry, [1, weight.shape[1], 6, 64, 64]
        )

    def __call__(self, x: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
        if plus is not None and plus.shape[1:3] == (1, 1):  # as above
            return self(x) + plus
        operator, arguments = torch.ops.mkldnn._convolution_pointwise, (self._weight, self._bias, *self._geometry)
        if plus is None:
            return as_frames(operator(as_volume(x), *arguments, "none", [], ""))
        return as_frames(operator.binary(as_volume(x), as_volume(plus), *arguments, "add", 1.0, None, [], None))


class Direct:
    """An activation, a 3x3 convolution, and the sum with a residual. A bare SiLU overwrites its input."""

    def __init__(self, conv: Filters) -> None:
        self._conv = Convolution(conv.weight, conv.bias, (1, 1))

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation = silu) -> torch.Tensor:
        activated = x if activate is silu else torch.empty_like(x)
        activate(x, activated)
        return self._conv(activated, residual)


class RowPairs:
    """The same with a third fewer multiplications: Winograd's F(2, 3) down the image.

    Two rows come from four 1x3 convolutions instead of six. Larger tiles lose too many of bf16's eight bits.
    The result is written over the residual.
    """

    def __init__(self, conv: Filters) -> None:
        above, middle, below = conv.weight.split(1, 2)
        self._filters = len(conv.weight)
        self._sum = Convolution((above + middle + below) / 2, conv.bias, (0, 1))
        self._difference = Convolution((above - middle + below) / 2, None, (0, 1))
        self._above, self._below = Convolution(above, None, (0, 1)), Convolution(below, None, (0, 1))

    def _terms(self, strip: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Of 2n + 2 rows: what each pair of results shares, what its upper row adds, and what its lower row subtracts.

        The shared term is by far the largest, so it is the one that must be rounded least often.
        """
        a, b, c, d = strip[:, :-2:2], strip[:, 1:-1:2], strip[:, 2::2], strip[:, 3::2]
        rows = strip.new_empty(a.shape)
        slope = self._difference(torch.sub(c, b, out=rows))
        upper = self._above(torch.sub(a, c, out=rows), slope)
        lower = self._below(torch.sub(b, d, out=rows), slope)
        return self._sum(torch.add(b, c, out=rows)), upper, lower

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation = silu) -> torch.Tensor:
        batch, height, width, channels = x.shape
        result = x.new_empty(batch, height, width, self._filters) if residual is None else residual
        values = _STRIP_VALUES * max(1, torch.get_num_threads() // 2)
        step = 2 * max(1, values // (batch * width * self._filters))
        for top in range(0, height, step):
            rows = min(step, height - top)
            strip = x.new_empty(batch, rows + rows % 2 + 2, width, channels)
            inside, first = x[:, max(top - 1, 0) : top + rows + 1], int(top == 0)
            last = first + inside.shape[1]
            strip[:, :first], strip[:, last:] = 0, 0
            activate(inside, strip[:, first:last])
            shared, *own = self._terms(strip)
            for parity, sign in enumerate((1, -1)):
                target = result[:, top + parity : top + rows : 2]
                terms = shared[:, : target.shape[1]], own[parity][:, : target.shape[1]]
                if residual is None:
                    torch.add(*terms, alpha=sign, out=target)
                else:
                    target += torch.add(*terms, alpha=sign, out=terms[1])
        return result
