"""Captions to a pipeline's text conditioning. Its own code cleans, tokenises and encodes them, beside the device."""

import copy
import dataclasses
import functools
import gc
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from wdsprep.encoders import texts
from wdsprep.encoders.base import ON_HOST, Arrays, Encoder, Inputs, Rows, flips, is_out_of_memory
from wdsprep.encoders.prompt import NAME, PipelinePrompt
from wdsprep.encoders.prompt.arguments import call_settings
from wdsprep.encoders.prompt.columns import prompt_columns
from wdsprep.encoders.prompt.families import Padding
from wdsprep.encoders.prompt.feeding import Fed, common_start, is_causal, leading_padding, rows_fed_to
from wdsprep.encoders.prompt.forms import FORMS
from wdsprep.encoders.prompt.index import Index
from wdsprep.encoders.prompt.lean import LeanFailure
from wdsprep.encoders.prompt.outline import Outline
from wdsprep.encoders.prompt.parts import find_parts, pipeline_class
from wdsprep.encoders.prompt.pipeline import TextPipeline
from wdsprep.encoders.prompt.weights import least_bytes, load_encoder, read_config
from wdsprep.errors import Rejected, UsageError, describe
from wdsprep.format.columns import Column, Role, with_role
from wdsprep.format.known_faults import IMAGE_POSITIONS
from wdsprep.images.spec import View
from wdsprep.processes import is_worker_death

_NAMES, _UNCONDITIONAL, _CUTS = f"{NAME}/names{ON_HOST}", f"{NAME}/unconditional{ON_HOST}", f"{NAME}/cuts"
_UNLIKE_CAPTIONS = ["a", "1"]  # no tokenizer begins them with the same token
# Long enough to outlast any template that a pipeline drops, and marked enough to show how it cleans.
_TRIAL_CAPTION = 'A <b>Red</b> fox &amp; a sign that says "Hello",  ' + "in the snow, " * 12
_CAPTIONS_AT_A_TIME = 32
_VALUES_AT_A_TIME = 2**27  # in a batch's outputs, which wait for the writer
_MARKUP = frozenset("<&%")  # HTML, its escapes and special tokens begin with these


def _without_padding(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Each sample's real tokens come first, and the batch ends with the longest. The rest is zeros."""
    is_real = mask != 0
    longest = max(1, int(is_real.sum(1).max()))
    places = (~is_real).int().argsort(dim=1, stable=True)[:, :longest]
    rows = torch.arange(len(hidden), device=hidden.device)[:, None]
    kept = hidden[rows, places]
    kept[~is_real[rows, places]] = 0
    return kept


class PromptEncoder(Encoder):
    name = section = NAME
    forms = FORMS

    def __init__(self, spec: PipelinePrompt, pinned: str | None, view: View | None = None) -> None:
        import diffusers

        pin, *other_pins = pinned.split("+") if pinned else [None]
        self.spec, self.index = spec, Index.find(spec.model, pin)
        self.view = view
        if self.index.family.sees_picture != bool(view):
            fix = "leave prompt.view out" if view else "add one, as in --set views.control.file=source.png"
            what = "no picture" if view else "the picture that is to be edited, which is a view with a `file`"
            raise UsageError(f"the text encoder of {self.index.family.name} sees {what}; {fix}")
        self.settings = call_settings(pipeline_class(self.index), spec.options)
        self.parts, revision = find_parts(self.index, spec.parts, list(filter(None, other_pins)))
        self._configs = {part.name: read_config(part, self._depth()) for part in self.parts if part.is_encoder}
        self._columns, behaviour = self._try_out()
        self.model = self.index.root.record() | {
            "revision": f"{revision}+prompt:{behaviour}",
            "class": self.index.kind,
            "family": self.index.family.name,
            "settings": self.settings,
            "diffusers": diffusers.__version__,
        }
        if view:
            self.model |= IMAGE_POSITIONS
        sizes = {name: least_bytes(x, self._configs[name]) for name, x in self._outline[0].encoders.items()}
        self.weight_bytes = sum(sizes.values())
        if self._configs[max(sizes, key=sizes.__getitem__)].dtype == torch.bfloat16:
            self.unsafe_precisions = ("fp16",)  # a model that was trained in bf16 may have values beyond fp16's range
        self.tokens = max(column.settings.get("max_length") or 1 for column in self._columns)
        # A column of varying length is mostly short, so only the others count.
        values = sum(math.prod(side or 0 for side in column.shape) for column in self._columns)
        self.least_batch = max(4, min(_CAPTIONS_AT_A_TIME, _VALUES_AT_A_TIME // max(values, 1)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_outline"}

    def _depth(self) -> int | None:
        """FLUX.2 reads no layer past three quarters. One more must stay, since the last one's states are normalised."""
        read = self.settings.get("text_encoder_out_layers")
        if not read or not all(isinstance(layer, int) and layer >= 0 for layer in read):
            return None
        return max(read) + 1

    @functools.cached_property
    def _outline(self) -> tuple[TextPipeline, Outline]:
        outline = Outline()
        encoders = {x.name: outline.encoder(x, self._configs[x.name]) for x in self.parts if x.is_encoder}
        return TextPipeline(self.index, self.parts, encoders, self.settings, torch.device("cpu")), outline

    def _blank_pictures(self, count: int) -> np.ndarray | None:
        return np.zeros((count, 56, 56, 3), np.uint8) if self.view else None

    @torch.inference_mode()
    def _try_out(self) -> tuple[list[Column], str]:
        """The columns, and a digest that changes if another version of diffusers treats a caption differently."""
        pipeline, outline = self._outline
        try:
            longer = pipeline([_TRIAL_CAPTION * 2, _TRIAL_CAPTION], self._blank_pictures(2))
            short = pipeline([_TRIAL_CAPTION], self._blank_pictures(1))
        except Exception as error:
            advice = "check prompt.options" if self.spec.options else "check that the pipeline runs in diffusers"
            raise UsageError(f"the encode_prompt of {self.spec.model} fails ({describe(error)}); {advice}") from error
        limit = None if self.view else self.settings.get("max_sequence_length")  # the editing pipelines never cut
        columns = prompt_columns(short, longer, self.index.family, self.spec.store, limit)
        if self.view:
            hidden, mask = (dataclasses.replace(column, view=self.view.name) for column in columns)
            columns = [*self.with_mirrors([hidden]), mask]
        settings = {name: value for name, value in self.settings.items() if value is not None}
        facts = json.dumps([settings, [column.shape for column in columns], outline.tokens.hexdigest()])
        return columns, hashlib.sha256(facts.encode()).hexdigest()[:16]

    @torch.inference_mode()
    def _fed_to(self, encoder: str, captions: list[str]) -> list[Fed]:
        """What the pipeline feeds one of its text encoders. Nothing unless that is a causal language model."""
        pipeline = self._outline[0]
        if not is_causal(pipeline.encoders[encoder]):
            return []
        return rows_fed_to(pipeline.encoders[encoder], lambda: pipeline(captions, self._blank_pictures(len(captions))))

    def template_start(self, encoder: str) -> list[int]:
        """The tokens that come before every caption, and that are the same whatever follows them."""
        return common_start(self._fed_to(encoder, _UNLIKE_CAPTIONS))

    def arbitrary_tokens(self, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Padding before a caption has no token that it may attend to. Attention kernels differ in what they give."""
        if self.index.family.padding is not Padding.SEEN:
            return {}
        language_model, states = list(self._configs)[-1], with_role(self._columns, Role.HIDDEN)[-1]
        rows = self._fed_to(language_model, texts.unpack(tensors[self.captions_tensor]))
        return {states.name: leading_padding(rows)} if rows else {}

    def columns(self) -> list[Column]:
        return list(self._columns)

    def check_caption(self, caption: str) -> None:
        """The HTML parser in PixArt's cleaning, for one, raises on some markup."""
        if _MARKUP.isdisjoint(caption):
            return
        try:
            self._outline[0]([caption], self._blank_pictures(1))
        except Exception as error:
            raise Rejected("bad_caption", f"the pipeline cannot read it ({describe(error)[:200]})") from None

    def prepare(self, rows: Rows) -> Inputs:
        inputs = Inputs({self.captions_tensor: texts.pack(rows.captions), _NAMES: texts.pack(rows.names)})
        if rows.is_unconditional:
            inputs.tensors[_UNCONDITIONAL] = np.ones(len(rows.captions), bool)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        gc.collect()  # the copy that was checked last must be gone
        encoders = {}
        for part in self.parts:
            if part.is_encoder:
                encoders[part.name] = load_encoder(part, copy.deepcopy(self._configs[part.name]), device, dtype)
        return TextPipeline(self.index, self.parts, encoders, self.settings, device)

    def _call(
        self, net: Any, captions: list[str], names: list[str], pictures: np.ndarray | None
    ) -> dict[str, torch.Tensor]:
        """If the pipeline raises, the captions are tried alone, to name one."""
        try:
            return net(captions, pictures)
        except Exception as error:
            if is_out_of_memory(error) or is_worker_death(error) or isinstance(error, LeanFailure):
                raise
            if len(captions) > 1:
                for at, caption in enumerate(captions):
                    self._call(net, [caption], [names[at]], None if pictures is None else pictures[at : at + 1])
            raise UsageError(
                f"the encode_prompt of {self.spec.model} fails on {names[0]} ({describe(error)}); "
                "change that caption, or leave the sample out with a filter"
            ) from error

    def encode(self, net: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        captions, names = texts.unpack(tensors[self.captions_tensor]), texts.unpack(tensors[_NAMES])
        if self.view:
            outputs: dict[str, torch.Tensor] = {}
            for suffix, pixels in flips(self.view, tensors[self.view.tensor]):
                results = self._call(net, captions, names, pixels.cpu().numpy())
                outputs |= {name + suffix: x for name, x in results.items() if not suffix or name.endswith("_hidden")}
        elif _UNCONDITIONAL in tensors:
            outputs = net.unconditional(len(captions))
        else:
            outputs = self._call(net, captions, names, None)
        for column in self._columns:
            if mask := column.settings.get("mask"):
                outputs[column.name] = _without_padding(outputs[column.name], outputs[mask])
        for column in with_role(self._columns, Role.MASK):
            mask = outputs[column.name].to(torch.uint8)
            outputs[column.name] = torch.nn.functional.pad(
                mask, (0, (column.shape[0] or mask.shape[1]) - mask.shape[1])
            )
        for encoder, cuts in net.cuts.items():
            if len(cuts) != len(captions):
                cuts = [any(cuts) and self._is_cut(caption, encoder) for caption in captions]
            outputs[f"{_CUTS}/{encoder}"] = torch.tensor(cuts, dtype=torch.int32, device=net.device)
        return outputs

    def _is_cut(self, caption: str, encoder: str) -> bool:
        """For a tokenizer that does not see each caption once. HunyuanImage's second sees only quoted words."""
        pipeline = self._outline[0]
        pipeline([caption], self._blank_pictures(1))
        return any(pipeline.cuts[encoder])

    def count(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, int]:
        cuts = {name.rpartition("/")[2]: x for name, x in outputs.items() if name.startswith(_CUTS)}
        return {f"{encoder}_cut": int(flags.sum()) for encoder, flags in cuts.items() if flags.any()}

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        arrays: Arrays = {column.name: outputs[column.name] for column in self._columns}
        for column in self._columns:
            if None in column.shape:
                lengths = outputs[column.settings.get("mask", column.name)].sum(1)
                arrays[column.name] = [row[:length] for row, length in zip(outputs[column.name], lengths, strict=True)]
        return arrays
