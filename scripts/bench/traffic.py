"""Bytes that SD's encoder moves for one image of 256 px, in fp16 and batches of 32. Counted, not timed.

Each operator's inputs and outputs count once. What a kernel reads twice, or reads and writes, counts twice:
GroupNorm's input, the softmax's scores, and a sum that is made in place.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scripts.bench.kit import Setup, ceiling, line
from scripts.bench.launches import Launch, fake_sd_encoder, watching_launches
from scripts.stand_in import sd_architecture

IMAGES, SIDE = 32, 256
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
            self.bytes[name] += _size(arguments, [x for key, x in options.items() if key != "out"], result)
            self.bytes[name] += _size(arguments[0]) if name == "native_group_norm" else 0
        return result

    def count_launch(self, launch: Launch) -> None:
        name = launch.kernel.fn.__name__
        self.bytes[name] += _size(launch.arguments, launch.arguments.get("scores"))
        if launch.constants.get("HAS_RESIDUAL"):
            self.bytes[name] += _size(launch.arguments["x"])

    def megabytes_per_image(self) -> dict[str, float]:
        return {name: total / IMAGES / 1e6 for name, total in self.bytes.most_common()}


def library_form() -> dict[str, float]:
    with torch.device("meta"), torch.no_grad():
        vae, pixels = sd_architecture().half(), torch.empty(IMAGES, 3, SIDE, SIDE, dtype=torch.float16)
        with _Traffic() as traffic:
            vae.encode(pixels)
    return traffic.megabytes_per_image()


def triton_form() -> dict[str, float]:
    traffic = _Traffic()
    with fake_sd_encoder(torch.float16) as encode, watching_launches(traffic.count_launch), traffic:
        encode(IMAGES, SIDE, SIDE)
    return traffic.megabytes_per_image()


def run(setup: Setup) -> None:
    line("the library's form", f"{sum(library_form().values()):,.0f} MB")
    by_operator = triton_form()
    total = sum(by_operator.values())
    line("the triton form", f"{total:,.0f} MB", ceiling(total, 900, " MB"))
    for name, megabytes in by_operator.items():
        line(f"  {name}", f"{megabytes:.1f} MB")
