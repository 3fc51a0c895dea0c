"""The VAE under torch.compile, with one graph for a whole job."""

from typing import Any

import torch


class CompiledNet(torch.nn.Module):
    """One image size gets a static graph, and buckets get one whose batch, height and width are free.

    The graph is built at the first call, which is the check against fp32. A later input that the graph does not
    cover runs eagerly: compiling again would stall the device for a minute, and give a graph that nobody checked.
    Only a smaller batch size, after memory ran out, gets a new graph, and the runner then checks that one.
    """

    def __init__(self, net: Any, one_size: bool) -> None:
        super().__init__()
        self.eager, self.dtype, self._one_size = net, net.dtype, one_size
        self.net: Any = torch.compile(net, dynamic=False)
        self._graphs: set[int] = set()  # by the smallest batch that each takes

    def forward(self, pixels: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        # A slice, a flipped copy and a tensor from outside inference mode would each fail the graph's guards.
        pixels = pixels.clone()
        noise = None if noise is None else noise.clone()
        graph = len(pixels)
        if not self._one_size:
            graph = min(graph, 2)  # torch treats an axis of length one as a constant
            _free_axes(pixels, (0, 1, 2))
            _free_axes(noise, (0, 2, 3))
        with torch.compiler.set_stance("eager_on_recompile" if graph in self._graphs else "default"):
            latents = self.net(pixels, noise)
        self._graphs.add(graph)
        return latents


def _free_axes(tensor: torch.Tensor | None, axes: tuple[int, ...]) -> None:
    """Marked one by one, since `dynamic=True` ties height to width when the first batch is square."""
    if tensor is not None:
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
