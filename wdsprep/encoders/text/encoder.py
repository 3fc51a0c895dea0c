"""Captions to tokens in the workers, and tokens to hidden states on the device."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from wdsprep.dataset.columns import Column, Role
from wdsprep.encoders import openclip, texts
from wdsprep.encoders.base import ON_HOST, Arrays, Encoder, Inputs, Rows, TokenCount
from wdsprep.encoders.devices import kind_of
from wdsprep.encoders.length_groups import LengthGroup, length_groups
from wdsprep.encoders.text import TextSpec
from wdsprep.encoders.text.towers import OpenClipTower, Tower, TransformersTower
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View

T = TypeVar("T")

_NO_LIMIT = 2**30


def _or(chosen: T | None, default: T) -> T:
    return default if chosen is None else chosen


class TextEncoder(Encoder):
    def __init__(self, name: str, spec: TextSpec, view: View, pinned: str | None) -> None:
        self.name, self.section, self.spec = name, f"text.{name}", spec
        self.has_weights = spec.outputs is None or bool({"hidden", "pooled"} & set(spec.outputs))
        kind = OpenClipTower if spec.model.startswith(openclip.PREFIX) else TransformersTower
        self.tower: Tower = kind(spec, pinned, self.has_weights)
        self.model, traits = self.tower.record, self.tower.traits
        available: tuple[str, ...] = ("tokens", "mask", "hidden")
        if traits.pooled:
            available += ("pooled",)
        self.outputs: tuple[str, ...] = spec.outputs or available
        self.length = _or(spec.max_length, traits.length)
        self.tokens, self.finish_needs = self.length, (f"{name}/mask",)
        self._lengths_tensor = f"{name}/lengths{ON_HOST}"
        self.pad_id = _or(spec.pad_id, self.tower.pad_id)
        self.masked = _or(spec.attention_mask, traits.masked)
        self.layer = spec.layer % (traits.depth + 1)  # 0 is the embeddings
        self.final_norm = _or(spec.final_norm, self.layer == traits.depth)
        self.projected = _or(spec.projected, traits.projects) and "pooled" in self.outputs
        ignores_padding = self.masked or traits.causal
        usual_padding = "computed"
        if traits.masked and self.masked:  # tokens alone take little room, and are handier at one length
            usual_padding = "trim" if "hidden" in self.outputs else "zeros"
        self.padding = _or(spec.padding, usual_padding)
        # Real tokens never see the padding, so unless it is stored it need not be computed.
        self.shortcut = (
            ignores_padding
            and not traits.pools_last_position
            and (self.padding != "computed" or "hidden" not in self.outputs)
        )
        self._check(ignores_padding, kind is OpenClipTower)

    def _check(self, ignores_padding: bool, is_open_clip: bool) -> None:
        traits, problem = self.tower.traits, None
        if traits.positions and self.length > traits.positions:
            problem = "max_length", f"takes at most {traits.positions} tokens"
        elif self.has_weights and not -traits.depth - 1 <= self.spec.layer <= traits.depth:
            problem = "layer", f"has {traits.depth} layers"
        elif "pooled" in self.outputs and not traits.pooled:
            problem = "outputs", "has no pooled output"
        elif self.projected and not traits.projection:
            problem = "projected", "has no projection"
        elif self.masked and is_open_clip:
            problem = "attention_mask", "takes no mask"
        elif self.spec.tokenizer and is_open_clip:
            problem = "tokenizer", "has a tokenizer of its own"
        elif self.padding != "computed" and not ignores_padding:
            problem = "padding", "runs with no attention mask, so its padding is part of the encoding"
        if problem:
            raise UsageError(f"{self.spec.model} {problem[1]}; change {self.section}.{problem[0]}")

    def columns(self) -> list[Column]:
        traits = self.tower.traits
        length = None if self.padding == "trim" else self.length
        info: dict[str, Any] = {
            "text": self.name,
            "max_length": self.length,
            "pad_id": self.pad_id,
            "padding": self.padding,
        }
        if self.tower.strips_separator:
            info["strip_sep_token"] = True
        called = info | {"attention_mask": self.masked}
        hidden = called | {"layer": self.spec.layer, "final_norm": self.final_norm}
        pooled = traits.projection if self.projected else traits.pooled
        kinds: dict[str, tuple[str, tuple[int | None, ...], dict[str, Any]]] = {
            "tokens": ("int32", (length,), info),
            "mask": ("uint8", (length,), info),
            "hidden": (self.spec.store, (length, traits.width), hidden),
            "pooled": (self.spec.store, (pooled,), called | {"projected": self.projected}),
        }
        columns = []
        for output in self.outputs:
            dtype, shape, settings = kinds[output]
            columns.append(self.column(f"{self.name}_{output}", Role(output), dtype, shape, settings=settings))
        return columns

    def _stored(self, padded: np.ndarray, lengths: Any) -> list[np.ndarray] | np.ndarray:
        if self.padding == "trim":
            return [row[:length] for row, length in zip(padded, lengths, strict=True)]
        return padded

    def count_tokens(self, captions: list[str]) -> dict[str, list[TokenCount]]:
        return {self.name: [TokenCount(len(row), self.length) for row in self.tower.tokenize(captions, _NO_LIMIT)]}

    def prepare(self, rows: Rows) -> Inputs:
        tokens = self.tower.tokenize(rows.captions, self.length)
        lengths = np.array([len(row) for row in tokens])
        # From the lengths, never from the ids: CLIP's id 0 is both "!" and open_clip's padding.
        mask = (np.arange(self.length) < lengths[:, None]).astype(np.uint8)
        ids = np.full(mask.shape, self.pad_id, np.int32)
        ids[mask == 1] = np.concatenate(tokens)
        full = [caption for caption, length in zip(rows.captions, lengths, strict=True) if length == self.length]
        cut = 0
        if full:
            cut = sum(len(row) > self.length for row in self.tower.tokenize(full, self.length + 1))
        prepared = Inputs(notes={f"{self.name}_cut": cut})
        if self.has_weights:
            prepared.tensors = {self.captions_tensor: texts.pack(rows.captions), self._lengths_tensor: lengths}
            if rows.is_unconditional and self.tower.is_guided_by_zeros():
                prepared.tensors[self.unconditional_tensor] = np.ones(len(lengths), bool)
        for output, values in (("tokens", ids), ("mask", mask)):
            if output in self.outputs:
                prepared.arrays[f"{self.name}_{output}"] = self._stored(values, lengths)
            if self.has_weights:
                if self.shortcut:
                    values = values[:, : lengths.max()]
                prepared.tensors[f"{self.name}/{output}"] = values.copy()
        return prepared

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return self.tower.load(dtype, self.projected).to(device)

    def _states(self, net: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        attention_mask = mask if self.masked else None
        hidden, pooled = self.tower.run(net, ids, attention_mask, self.layer, self.final_norm, self.projected)
        if self.padding != "computed":
            hidden = hidden.masked_fill(mask[..., None] == 0, 0)
        results = {"hidden": hidden, "pooled": pooled}
        return {f"{self.name}_{name}": x for name, x in results.items() if name in self.outputs and x is not None}

    def _groups(self, lengths: torch.Tensor, device: torch.device) -> list[LengthGroup]:
        """`lengths` are on the host, so nothing waits for the device."""
        return length_groups(lengths.tolist(), kind_of(device).call_tokens)

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        ids, mask = tensors[f"{self.name}/tokens"].long(), tensors[f"{self.name}/mask"].long()
        if self.unconditional_tensor in tensors:
            return {name: torch.zeros_like(x) for name, x in self._states(net, ids, mask).items()}
        if not self.shortcut:
            return self._states(net, ids, mask)
        short_first, outputs = mask.sum(1).argsort(stable=True), dict[str, torch.Tensor]()
        for captions, length in self._groups(tensors[self._lengths_tensor], ids.device):
            rows = short_first[captions]
            states = self._states(net, ids.index_select(0, rows)[:, :length], mask.index_select(0, rows)[:, :length])
            for name, values in states.items():
                if name.endswith("_hidden"):
                    values = torch.nn.functional.pad(values, (0, 0, 0, ids.shape[1] - length))
                if name not in outputs:
                    outputs[name] = values.new_empty(len(ids), *values.shape[1:])
                outputs[name].index_copy_(0, rows, values)
        return outputs

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        arrays: Arrays = dict(outputs)
        if (hidden := outputs.get(name := f"{self.name}_hidden")) is not None:
            if self.padding == "zeros":
                hidden = np.pad(hidden, ((0, 0), (0, self.length - hidden.shape[1]), (0, 0)))
            arrays[name] = self._stored(hidden, np.asarray(tensors[f"{self.name}/mask"]).sum(1))
        return arrays
