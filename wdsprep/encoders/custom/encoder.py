"""Pixels or captions through the user's own module, into a column for each tensor that it returns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wdsprep.dataset.columns import Column, Role
from wdsprep.encoders import texts
from wdsprep.encoders.base import Encoder, Inputs, Rows, flips
from wdsprep.encoders.custom import CustomSpec
from wdsprep.encoders.custom import module as user
from wdsprep.encoders.distance import distances
from wdsprep.media.images.spec import View

_WHOLE_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TRIAL_CAPTIONS = (["A cat.", "A dog."], ["", "Two brown dogs run along a beach at dusk, and a child follows them."])


class CustomEncoder(Encoder):
    tokens = 256

    def __init__(self, name: str, spec: CustomSpec, view: View, pinned: str | None) -> None:
        self.name, self.section, self.spec = name, f"custom.{name}", spec
        if spec.reads_pixels:
            self.view, self.convolutional = view, True
        self._user = user.UserModule(spec.use, spec.options)
        self._columns: dict[str, Column] = {}  # by name, less the mirror images

    def examine(self, device: torch.device) -> None:
        net = self._user.make(device, torch.float32)
        self.model = self._user.record
        batches: Sequence[Any] = _TRIAL_CAPTIONS
        if self.view:
            batches = [_as_unit_range(user.made_up_pixels(x, device)) for x in user.telling_sizes(self.view)]
        with torch.inference_mode():
            trials = [self._outputs(net, batch, ["two made-up samples"]) for batch in batches]
            self._check_independence(net, batches[0], trials[0])
        for name, tensor in trials[0].items():
            dtype = self._stored_dtype(tensor)
            shape = self._shape(net, name, [trial.get(name) for trial in trials])
            self._columns[name] = self.column(name, Role.OUTPUT, dtype, shape)
        if not all(tensor.is_floating_point() for tensor in trials[0].values()):
            self.unsafe_precisions = ("fp16", "bf16")  # a rounding flips a code, and an overflow in one never shows

    def _stored_dtype(self, tensor: torch.Tensor) -> str:
        if tensor.is_floating_point():
            return self.spec.store
        return str(tensor.dtype).removeprefix("torch.")

    def _check_independence(self, net: Any, batch: Any, outputs: Mapping[str, torch.Tensor]) -> None:
        """The two samples must give the same when they change places."""
        reversed_batch = batch.flip(0) if self.view else batch[::-1]
        swapped = self._outputs(net, reversed_batch, ["two made-up samples"])
        for name, tensor in outputs.items():
            again = swapped[name].flip(0)
            if tensor.isfinite().all() and distances(again, tensor).max() > self.tolerance:
                raise self._user.plugin.breach(
                    net.module.forward,
                    f"gives another {name} for the same sample at another place in the batch; "
                    "the batch axis must come first, and nothing may be drawn at random",
                )

    def _shape(self, net: Any, name: str, tensors: Sequence[Any]) -> tuple[int | None, ...]:
        """Of one sample, with None for an axis that follows the image's size."""
        shapes = {tuple(tensor.shape[1:]) for tensor in tensors if tensor is not None}
        has_same_axes = all(tensor is not None for tensor in tensors) and len(set(map(len, shapes))) == 1
        if not has_same_axes or (len(shapes) > 1 and not self.view):
            found = " and then ".join(map(user.describe_value, tensors))
            fix = "it must always have the same axes" if self.view else "pad every caption to one length"
            raise self._user.plugin.breach(net.module.forward, f"gives {name} as {found}; {fix}")
        sides = zip(*(tensor.shape[1:] for tensor in tensors), strict=True)
        return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in sides)

    def columns(self) -> list[Column]:
        return self.with_mirrors(list(self._columns.values()))

    def prepare(self, rows: Rows) -> Inputs:
        tensors = {user.names_tensor(self.name): texts.pack(rows.names)}
        if not self.view:
            tensors[self.captions_tensor] = texts.pack(rows.captions)
        return Inputs(tensors)

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return self._user.make(device, dtype)

    def _outputs(self, net: Any, batch: Any, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """What the module returns, by the name of its column."""
        result = self._user.call(net, net.module, batch, names)
        if not (isinstance(result, Mapping) and result):
            outputs = {self.name: result}
        elif all(isinstance(key, str) and re.fullmatch(r"[a-z0-9_]{1,32}", key) for key in result):
            outputs = {f"{self.name}_{key}": value for key, value in result.items()}
        else:
            problem = f"returns the keys {list(result)}; each must be up to 32 lower-case letters, digits and _"
            raise self._user.breach(net.module.forward, problem, names)
        for name, value in outputs.items():
            is_tensor = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.dtype in _WHOLE_DTYPES)
            if not (is_tensor and value.ndim and len(value) == len(batch) and value.numel()):
                problem = (
                    f"returns {user.describe_value(value)} as {name}; it must be a tensor of floats or integers, "
                    f"whose first axis is the batch of {len(batch)}"
                )
                raise self._user.breach(net.module.forward, problem, names)
        return {name: tensor.to(net.device) for name, tensor in outputs.items()}

    def _as_planned(self, net: Any, batch: Any, names: Sequence[str]) -> dict[str, torch.Tensor]:
        outputs = self._outputs(net, batch, names)
        if outputs.keys() != self._columns.keys():
            problem = f"returns {', '.join(outputs)}, and at first it returned {', '.join(self._columns)}"
            raise self._user.breach(net.module.forward, problem, names)
        for name, tensor in outputs.items():
            column, sides = self._columns[name], tensor.shape[1:]
            has_shape = len(sides) == len(column.shape) and all(
                planned in (None, side) for planned, side in zip(column.shape, sides, strict=True)
            )
            dtype = self._stored_dtype(tensor)
            if not has_shape or dtype != column.dtype:
                problem = (
                    f"returns {user.describe_value(tensor)} as {name}, "
                    f"and at first each sample's was {column.dtype} {list(column.shape)}"
                )
                raise self._user.breach(net.module.forward, problem, names)
        return outputs

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        names = texts.unpack(tensors[user.names_tensor(self.name)])
        if not self.view:
            outputs = self._as_planned(net, texts.unpack(tensors[self.captions_tensor]), names)
            return {name: tensor.clone() for name, tensor in outputs.items()}  # the next call may use the same buffer
        return {
            name + suffix: tensor.clone()  # a module may hand back the same buffer for the mirror image
            for suffix, pixels in flips(self.view, tensors[self.view.tensor])
            for name, tensor in self._as_planned(net, _as_unit_range(pixels), names).items()
        }


def _as_unit_range(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 [B, H, W, 3] as float [B, 3, H, W] in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous().float() / 255
