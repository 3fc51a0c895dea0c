"""A diffusers pipeline with nothing but its text encoders and tokenizers."""

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from wdsprep.encoders.checkpoint import loading
from wdsprep.encoders.prompt import NAME
from wdsprep.encoders.prompt.arguments import call_arguments
from wdsprep.encoders.prompt.columns import IMAGE_MASK
from wdsprep.encoders.prompt.cuts import watch_for_cuts
from wdsprep.encoders.prompt.families import Family, Padding
from wdsprep.encoders.prompt.feeding import give_image_tokens_their_places
from wdsprep.encoders.prompt.index import Part, PipelineIndex
from wdsprep.encoders.prompt.parts import load_tokenizer, pipeline_class
from wdsprep.encoders.prompt.pictures import Controls
from wdsprep.encoders.tokens import Repair
from wdsprep.encoders.tokens.repairs import repair_tokenizers
from wdsprep.errors import UsageError


class _NoVae:
    """HunyuanVideo 1.5's constructor reads this entry even if the pipeline has no VAE."""

    config = SimpleNamespace(latent_channels=None)

    def __bool__(self) -> bool:
        return False


def _assemble(index: PipelineIndex, components: Mapping[str, Any]) -> Any:
    kind, arguments = pipeline_class(index), dict(components)
    if index.kind.startswith("HunyuanVideo15"):
        arguments["vae"] = _NoVae()
    for name, parameter in inspect.signature(kind).parameters.items():
        is_a_setting = name in index.entries and not index.class_of(name) and index.entries[name] != [None, None]
        if is_a_setting:
            arguments[name] = index.entries[name]
        elif parameter.default is parameter.empty:
            arguments.setdefault(name, None)
    with loading(index.root.model):
        pipeline = kind(**arguments)
    lacks_its_t5 = hasattr(pipeline, "text_encoder_3") and not pipeline.text_encoder_3
    if lacks_its_t5:  # SD3 then makes zeros as wide as T5's states
        width = index.denoiser_config().get("joint_attention_dim", 4096)
        vars(pipeline)["transformer"] = SimpleNamespace(config=SimpleNamespace(joint_attention_dim=width))
    if index.kind == "StableDiffusionPipeline" and not hasattr(pipeline.text_encoder, "text_model"):
        vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder  # `clip_skip` expects an older transformers
    return pipeline


def _named(family: Family, result: Any, negative: bool) -> dict[str, Any]:
    """By column: the results for the prompt, or else those for the negative prompt."""
    if not isinstance(result, tuple):
        result = (result,)
    named = {}
    for word, value in zip(family.returns.split(), result, strict=False):
        if word == "_" or word.startswith("-") != negative:
            continue
        stream = "2" if word.endswith("2") else ""
        named[f"{NAME}{stream}_{word.strip('-2')}"] = value
    return named


def _with_mask(hidden: Any, mask: torch.Tensor | None, padding: Padding) -> tuple[torch.Tensor, torch.Tensor]:
    """Padded states, and which of their places matter."""
    if isinstance(hidden, list):
        ones = [row.new_ones(len(row), dtype=torch.bool) for row in hidden]
        pad = torch.nn.utils.rnn.pad_sequence
        return pad(hidden, batch_first=True), pad(ones, batch_first=True)
    if padding is Padding.ZEROS:
        return hidden, (hidden != 0).any(2)
    if mask is None:  # Qwen-Image's way to say that nothing is padded
        return hidden, hidden.new_ones(hidden.shape[:2], dtype=torch.int64)
    return hidden, mask


class TextPipeline(torch.nn.Module):
    """Gives what `encode_prompt` returns, by column and with the batch axis first."""

    def __init__(
        self,
        index: PipelineIndex,
        parts: Sequence[Part],
        encoders: Mapping[str, torch.nn.Module],
        settings: Mapping[str, Any],
        device: torch.device,
        repairs: Collection[Repair],
    ) -> None:
        super().__init__()
        self.family, self.settings, self.device = index.family, settings, device
        self.encoders = torch.nn.ModuleDict(encoders)
        self.sees_pictures = any(part.sees_picture for part in parts)
        if self.sees_pictures:
            give_image_tokens_their_places(encoders["text_encoder"])
        tokenizers = {part.name: load_tokenizer(part) for part in parts if not part.is_encoder}
        self.token_mark = repair_tokenizers(tokenizers.values(), repairs)
        self.pipeline = _assemble(index, {**tokenizers, **encoders})
        # By the text encoder that each one feeds.
        self.tokenizers = {f"text_encoder{''.join(name.partition('_')[1:])}": x for name, x in tokenizers.items()}
        self.cuts = {encoder: watch_for_cuts(x) for encoder, x in self.tokenizers.items()}  # in the last call
        if index.kind == "QwenImagePipeline":
            # It encodes 1,024 tokens and then drops the end. No token sees a later one, so an early cut gives the same.
            most = self.pipeline.tokenizer_max_length
            if settings["max_sequence_length"] > most:
                raise UsageError(f"Qwen-Image takes at most {most} tokens; lower prompt.options.max_sequence_length")
            self.pipeline.tokenizer_max_length = settings["max_sequence_length"]

    def forward(self, captions: list[str], pictures: Sequence[Controls] = ()) -> dict[str, torch.Tensor]:
        """A pipeline takes several pictures for those of one prompt, so a sample that has any goes alone."""
        for cuts in self.cuts.values():
            cuts.clear()
        if not pictures:
            return self._encode(captions)
        rows = [self._encode([caption], False, image=own) for caption, own in zip(captions, pictures, strict=True)]
        pad = torch.nn.utils.rnn.pad_sequence
        return {name: pad([row[name][0] for row in rows], batch_first=True) for name in rows[0]}

    def unconditional(self, count: int) -> dict[str, torch.Tensor]:
        """What the pipeline's guidance steers away from. For SDXL that is zeros, and Sana leaves out its template."""
        return self._encode([""] * count, guided="-" in self.family.returns)

    def _encode(self, captions: list[str], guided: bool = False, **pictures: Controls) -> dict[str, torch.Tensor]:
        arguments = call_arguments(self.pipeline, captions, self.device, guided) | pictures
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Beautiful Soup's, about every caption that looks like a URL
            named = _named(self.family, self.pipeline.encode_prompt(**arguments, **self.settings), guided)
        if not pictures:
            named.pop(IMAGE_MASK, None)
        for name in [name for name in named if name.endswith("_hidden")]:
            mask = name.replace("_hidden", "_mask")
            if self.family.padding is not Padding.SEEN:
                named[name], named[mask] = _with_mask(named[name], named.get(mask), self.family.padding)
            elif self.family.layers == "before the batch" and named[name].ndim == 4:
                named[name] = named[name].transpose(0, 1)
        return named
