"""Bytes that a VAE's encoder moves on a GPU for one image or clip, in fp16. Counted, not timed.

Each operator's inputs and outputs count once. What a kernel reads twice, or reads and writes, counts twice:
GroupNorm's input, the softmax's scores, and a sum that is made in place. diffusers' attention counts as one
fused kernel, which reads its three inputs once and never stores a score.
"""

from collections import Counter
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.kit import Setup, ceiling, line
from benchmarks.launches import ARCHITECTURES, CLIP_ARCHITECTURES, Launch, fake_encoder, watching_launches
from wdsprep.encoders.vae.still import use_2d_convolutions

_IMAGES = {256: 32, 1024: 4}  # a batch, by the side of its images
_MOVE_NOTHING = ("empty", "empty_like", "new_empty", "_unsafe_view", "device")


def _size(*values: Any) -> int:
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, torch.Tensor))


class _Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result, name = operator(*arguments, **options), operator.overloadpacket.__name__
        if not operator.is_view and name not in _MOVE_NOTHING:
            read = arguments[1:] if name == "copy_" else arguments  # its target is only written
            self.bytes[name] += _size(read, [x for key, x in options.items() if key != "out"], result)
            self.bytes[name] += _size(arguments[0]) if name == "native_group_norm" else 0
        return result

    def count_launch(self, launch: Launch) -> None:
        name = launch.kernel.fn.__name__
        self.bytes[name] += _size(launch.arguments, launch.arguments.get("scores"))
        if launch.constants.get("HAS_RESIDUAL"):
            self.bytes[name] += _size(launch.arguments["x"])

    def count_attention(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        result = torch.empty_like(queries)
        self.bytes["attention"] += _size(queries, keys, values, result)
        return result

    def megabytes_per_image(self, images: int) -> dict[str, float]:
        return {name: total / images / 1e6 for name, total in self.bytes.most_common()}


def diffusers_form(model: str, side: int) -> dict[str, float]:
    """The `library` form of SD's VAE, and the `2d` form of the others."""
    with torch.device("meta"), torch.no_grad():
        vae, pixels = ARCHITECTURES[model]().half(), torch.empty(_IMAGES[side], 3, side, side, dtype=torch.float16)
        if model != "SD":
            use_2d_convolutions(vae)
            pixels = pixels[:, :, None]
        traffic = _Traffic()
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", traffic.count_attention), traffic:
            vae.encode(pixels)
    return traffic.megabytes_per_image(_IMAGES[side])


def triton_form(model: str, side: int) -> dict[str, float]:
    traffic = _Traffic()
    with fake_encoder(model, torch.float16) as encode, watching_launches(traffic.count_launch), traffic:
        encode(_IMAGES[side], side, side)
    return traffic.megabytes_per_image(_IMAGES[side])


def diffusers_form_of_a_clip(model: str, width: int, height: int, frames: int) -> dict[str, float]:
    """The passes that cuDNN makes to change the layout around each convolution are not counted."""
    with torch.device("meta"), torch.no_grad():
        vae, traffic = CLIP_ARCHITECTURES[model]().half(), _Traffic()
        pixels = torch.empty(1, 3, frames, height, width, dtype=torch.float16)
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", traffic.count_attention), traffic:
            vae.encode(pixels)
    return traffic.megabytes_per_image(1)


def triton_form_of_a_clip(model: str, width: int, height: int, frames: int) -> dict[str, float]:
    traffic = _Traffic()
    with fake_encoder(model, torch.float16, frames) as encode, watching_launches(traffic.count_launch), traffic:
        encode(1, width, height)
    return traffic.megabytes_per_image(1)


def _report(what: str, theirs: float, by_operator: dict[str, float], target: str = "") -> None:
    ours = sum(by_operator.values())
    line(what, f"{theirs:,.0f} MB")
    line("the triton form", f"{ours:,.0f} MB", f"{ours / theirs:.0%}{target and '; '}{target}")
    for name, megabytes in by_operator.items():
        if megabytes > ours / 100:
            line(f"  {name}", f"{megabytes:,.1f} MB")


def run(setup: Setup) -> None:
    for model, side in (("SD", 256), ("Qwen-Image", 256), ("Qwen-Image", 1024), ("Wan 2.2", 1024)):
        theirs, by_operator = sum(diffusers_form(model, side).values()), triton_form(model, side)
        ours = sum(by_operator.values())
        if model == "SD":
            baseline, target = "library", ceiling(ours, 900, " MB")
        else:
            baseline, target = "2d", ceiling(100 * ours / theirs, 60, "%")
        _report(f"{model} at {side} px, the {baseline} form", theirs, by_operator, target)
    for clip in (("Wan 2.1", 832, 480, 81), ("Wan 2.2", 1280, 704, 121)):
        theirs = sum(diffusers_form_of_a_clip(*clip).values())
        _report("{} at {}x{}x{}, diffusers".format(*clip), theirs, triton_form_of_a_clip(*clip))
