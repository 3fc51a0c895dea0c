"""Captions to a pipeline's text conditioning. Its own code cleans, tokenises and encodes them, beside the device."""

import copy
import functools
import gc
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.dataset.migrations.runs import IMAGE_POSITIONS
from wdsprep.encoders import texts
from wdsprep.encoders.base import ON_HOST, Arrays, Encoder, Inputs, Rows, TokenCount, is_out_of_memory
from wdsprep.encoders.prompt import NAME, PipelinePrompt, pictures
from wdsprep.encoders.prompt.arguments import call_settings
from wdsprep.encoders.prompt.columns import (
    IMAGE_MASK,
    for_empty_instruction,
    name_when_empty,
    prompt_columns,
    with_controls_seen,
)
from wdsprep.encoders.prompt.families import Padding
from wdsprep.encoders.prompt.feeding import common_start, leading_padding
from wdsprep.encoders.prompt.forms import FORMS
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.encoders.prompt.lean import LeanFailure
from wdsprep.encoders.prompt.parts import find_parts, pipeline_class
from wdsprep.encoders.prompt.pipeline import TextPipeline
from wdsprep.encoders.prompt.weightless import WeightlessPipeline
from wdsprep.encoders.prompt.weights import least_bytes, load_encoder, read_config
from wdsprep.encoders.tokens import choose_repairs, pipeline_repairs
from wdsprep.errors import Rejected, UsageError, describe
from wdsprep.media.images.spec import ImageSpec, View

_NAMES, _CUTS = f"{NAME}/names{ON_HOST}", f"{NAME}/cuts"
_WITH_EMPTY = f"{NAME}/with_empty{ON_HOST}"  # whether the empty instruction is encoded along with this caption
_PIXELS_IN_AN_IMAGE_TOKEN = 32 * 32  # of Qwen-Image 2.1, whose denoiser puts 2x2 cells of a latent in each one's place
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

    def __init__(self, name: str, spec: PipelinePrompt, view: View, pinned: str | None, *further_views: View) -> None:
        import diffusers

        pin, *other_pins = pinned.split("+") if pinned else [None]
        self.spec, self.index = spec, PipelineIndex.find(spec.model, pin)
        if spec.view and (editing := self.index.family.editing):
            self.view, self.further_views = view, further_views
            if editing.text_side:
                self.own_scale = ImageSpec.model_validate(
                    {"size": editing.text_side, "crop": editing.crop, "resample": "lanczos"}
                )
        self.settings = call_settings(pipeline_class(self.index), spec.options)
        self.parts, revision = find_parts(self.index, spec.parts, list(filter(None, other_pins)), bool(self.view))
        self._repairs = choose_repairs(pipeline_repairs(self.index.kind, spec.tokenization), pinned)
        self._configs = {part.name: read_config(part, self._depth()) for part in self.parts if part.is_encoder}
        self._columns, behaviour = self._try_out()
        if spec.empty_instruction:
            self._columns += [for_empty_instruction(column) for column in self._columns]
        self.model = self.index.root.record() | {
            "revision": f"{revision}+prompt:{behaviour}{self._weightless.token_mark}",
            "class": self.index.kind,
            "family": self.index.family.name,
            "settings": self.settings,
            "diffusers": diffusers.__version__,
            "max_tokens": {name: own[0].limit for name, own in self._weightless.last_counts.items() if own},
        }
        if self.view:
            self.model |= IMAGE_POSITIONS
        sizes = {name: least_bytes(x, self._configs[name]) for name, x in self._weightless.encoders.items()}
        self.weight_bytes = sum(sizes.values())
        if self._configs[max(sizes, key=sizes.__getitem__)].dtype == torch.bfloat16:
            self.unsafe_precisions = ("fp16",)  # a model that was trained in bf16 may have values beyond fp16's range
        self.tokens = max(column.settings.get("max_length") or 1 for column in self._columns)
        # A column of varying length is mostly short, so only the others count.
        values = sum(math.prod(side or 0 for side in column.shape) for column in self._columns)
        self.least_batch = max(4, min(_CAPTIONS_AT_A_TIME, _VALUES_AT_A_TIME // max(values, 1)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_weightless"}

    def _depth(self) -> int | None:
        """FLUX.2 reads no layer past three quarters. One more must stay, since the last one's states are normalised."""
        read = self.settings.get("text_encoder_out_layers")
        if not read or not all(isinstance(layer, int) and layer >= 0 for layer in read):
            return None
        return max(read) + 1

    def _assemble(self, encoders: Mapping[str, torch.nn.Module], device: torch.device) -> TextPipeline:
        return TextPipeline(self.index, self.parts, encoders, self.settings, device, self._repairs)

    @functools.cached_property
    def _weightless(self) -> WeightlessPipeline:
        return WeightlessPipeline(self.parts, self._configs, self._assemble)

    def _try_out(self) -> tuple[list[Column], str]:
        """The columns, and a digest that changes if another version of diffusers treats a caption differently."""
        try:
            longer = self._weightless([_TRIAL_CAPTION * 2, _TRIAL_CAPTION])
            short = self._weightless([_TRIAL_CAPTION])
        except Exception as error:
            advice = "check prompt.options" if self.spec.options else "check that the pipeline runs in diffusers"
            raise UsageError(f"the encode_prompt of {self.spec.model} fails ({describe(error)}); {advice}") from error
        limit = None if self.view else self.settings.get("max_sequence_length")  # the editing pipelines never cut
        columns = prompt_columns(short, longer, self.index.family, self.spec.store, limit)
        if self.view:
            hidden, *masks = (with_controls_seen(column, self.spec.views) for column in columns)
            columns = [*self.with_mirrors([hidden]), *masks]
        settings = {name: value for name, value in self.settings.items() if value is not None}
        facts = json.dumps([settings, [column.shape for column in columns], self._weightless.digest_of_tokens()])
        return columns, hashlib.sha256(facts.encode()).hexdigest()[:16]

    def template_start(self, encoder: str) -> list[int]:
        """The tokens that come before every caption, and that are the same whatever follows them."""
        return common_start(self._weightless.fed_to_language_model(encoder, _UNLIKE_CAPTIONS))

    def arbitrary_tokens(self, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Padding before a caption has no token that it may attend to. Attention kernels differ in what they give."""
        if self.index.family.padding is not Padding.SEEN:
            return {}
        language_model, states = list(self._configs)[-1], with_role(self._columns, Role.HIDDEN)[-1]
        rows = self._weightless.fed_to_language_model(language_model, texts.unpack(tensors[self.captions_tensor]))
        return {states.name: leading_padding(rows)} if rows else {}

    def columns(self) -> list[Column]:
        return list(self._columns)

    def check_caption(self, caption: str) -> None:
        """The HTML parser in PixArt's cleaning, for one, raises on some markup."""
        if _MARKUP.isdisjoint(caption):
            return
        try:
            self._weightless([caption])
        except Exception as error:
            raise Rejected("bad_caption", f"the pipeline cannot read it ({describe(error)[:200]})") from None

    def count_tokens(self, captions: list[str]) -> dict[str, list[TokenCount]]:
        return self._weightless.count_tokens(captions)

    def prepare(self, rows: Rows) -> Inputs:
        inputs = Inputs({self.captions_tensor: texts.pack(rows.captions), _NAMES: texts.pack(rows.names)})
        if rows.is_unconditional:
            inputs.tensors[self.unconditional_tensor] = np.ones(len(rows.captions), bool)
        if self.spec.empty_instruction:
            inputs.tensors[_WITH_EMPTY] = np.full(len(rows.captions), rows.is_first_caption)
        if rows.is_first_caption:
            inputs.tensors |= pictures.pack(rows.pictures)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        gc.collect()  # the copy that was checked last must be gone
        encoders = {}
        for part in self.parts:
            if part.is_encoder:
                encoders[part.name] = load_encoder(part, copy.deepcopy(self._configs[part.name]), device, dtype)
        return self._assemble(encoders, device)

    def _call(
        self, net: Any, captions: list[str], names: list[str], controls: Sequence[pictures.Controls] = ()
    ) -> dict[str, torch.Tensor]:
        """If the pipeline raises, the captions are tried alone, to name one."""
        try:
            return net(captions, controls)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, LeanFailure):
                raise
            if len(captions) > 1:
                for at, caption in enumerate(captions):
                    self._call(net, [caption], [names[at]], controls[at : at + 1])
            raise UsageError(
                f"the encode_prompt of {self.spec.model} fails on {names[0]} ({describe(error)}); "
                "change that caption, or leave the sample out with a filter"
            ) from error

    def _check_image_tokens(self, image_mask: torch.Tensor, controls: Sequence[pictures.Controls]) -> None:
        """The pipeline's processor scales a picture that is very small or very large, and its VAE does not."""
        for count, own in zip(image_mask.sum(1).tolist(), controls, strict=True):
            if count * _PIXELS_IN_AN_IMAGE_TOKEN != sum(math.prod(picture.size) for picture in own):
                sizes = " and ".join(f"{picture.width}x{picture.height}" for picture in own)
                raise UsageError(
                    f"the text encoder of {self.index.family.name} does not take controls of {sizes} as they are, so "
                    "its states would not fit their latents; choose a --size that is closer to the model's own"
                )

    def _with_controls(
        self, net: Any, captions: list[str], names: list[str], tensors: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        assert self.view
        controls = pictures.unpack(tensors, self.views, mirrored=False)
        outputs = self._call(net, captions, names, controls)
        if IMAGE_MASK in outputs:
            self._check_image_tokens(outputs[IMAGE_MASK], controls)
        if self.view.spec.flip:
            mirrored = self._call(net, captions, names, pictures.unpack(tensors, self.views, mirrored=True))
            outputs[f"{NAME}_hidden_flip"] = mirrored[f"{NAME}_hidden"]
        return outputs

    def encode(self, net: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        captions, names = texts.unpack(tensors[self.captions_tensor]), texts.unpack(tensors[_NAMES])
        if self.view:
            outputs = self._with_controls(net, captions, names, tensors)
            if self.spec.empty_instruction and tensors[_WITH_EMPTY].all():
                empty = self._with_controls(net, [""] * len(captions), names, tensors)
                outputs |= {name_when_empty(name): value for name, value in empty.items()}
        elif self.unconditional_tensor in tensors:
            outputs = net.unconditional(len(captions))
        else:
            outputs = self._call(net, captions, names)
        columns = [column for column in self._columns if column.name in outputs]
        for column in columns:
            if mask := column.settings.get("mask"):
                outputs[column.name] = _without_padding(outputs[column.name], outputs[mask])
        for column in with_role(columns, Role.MASK):
            mask = outputs[column.name].to(torch.uint8)
            outputs[column.name] = torch.nn.functional.pad(
                mask, (0, (column.shape[0] or mask.shape[1]) - mask.shape[1])
            )
        for encoder, counts in net.cuts.items():
            cuts = [count.is_cut for count in counts]
            if len(cuts) != len(captions):  # HunyuanImage's second tokenizer sees only the captions that quote words
                cuts = [any(cuts) and self._weightless.cuts(caption, encoder) for caption in captions]
            outputs[f"{_CUTS}/{encoder}"] = torch.tensor(cuts, dtype=torch.int32, device=net.device)
        return outputs

    def count(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, int]:
        cuts = {name.rpartition("/")[2]: x for name, x in outputs.items() if name.startswith(_CUTS)}
        return {f"{encoder}_cut": int(flags.sum()) for encoder, flags in cuts.items() if flags.any()}

    def count_unencoded(self, captions: list[str]) -> dict[str, int]:
        return {f"{encoder}_cut": count for encoder, count in self._weightless.count_cuts(captions).items() if count}

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        columns = [column for column in self._columns if column.name in outputs]
        arrays: Arrays = {column.name: outputs[column.name] for column in columns}
        for column in columns:
            if None in column.shape:
                lengths = outputs[column.settings.get("mask", column.name)].sum(1)
                arrays[column.name] = [row[:length] for row, length in zip(outputs[column.name], lengths, strict=True)]
        return arrays
