"""Text models behind one face: transformers' CLIP, SigLIP, T5 and decoders, and open_clip's."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from wdsprep.encoders import layers
from wdsprep.encoders.checkpoint import INDEX, Checkpoint, loading
from wdsprep.encoders.devices import kind_of
from wdsprep.encoders.openclip import OpenClip
from wdsprep.encoders.text import TextSpec
from wdsprep.encoders.tokenizer_files import VOCABULARIES, fetch_tokenizer_files
from wdsprep.encoders.tokens import Repair, choose_repairs, without_mark
from wdsprep.encoders.tokens.repairs import repair_tokenizers
from wdsprep.errors import UsageError

_FINAL_NORMS = ("final_layer_norm", "norm", "ln_f", "final_layernorm", "norm_f")
_ENCODERS = {
    "clip": "CLIPTextModel",
    "siglip": "SiglipTextModel",
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
}


@dataclass(frozen=True, slots=True)
class Traits:
    """What a model can do, and how its own library calls it."""

    length: int
    positions: int | None = None  # the most that it can take
    causal: bool = False
    masked: bool = False
    width: int = 0
    depth: int = 0
    pooled: int = 0  # the width; 0 if it has no such output
    projection: int = 0
    projects: bool = False
    pools_last_position: bool = False  # so it must always run at full length


class Tower(ABC):
    traits: Traits
    pad_id: int
    strips_separator = False  # CLIPA's tokenizers put padding in its place
    record: dict[str, Any]

    def is_guided_by_zeros(self) -> bool:
        """Whether it is a part of a pipeline whose unconditional input is zeros, as SDXL's is."""
        return False

    @abstractmethod
    def tokenize(self, captions: list[str], length: int) -> list[list[int]]:
        """Unpadded, cut to `length`, and with the end token in place."""

    @abstractmethod
    def load(self, dtype: torch.dtype, projected: bool) -> torch.nn.Module: ...

    @abstractmethod
    def run(
        self, net: Any, ids: torch.Tensor, mask: torch.Tensor | None, layer: int, final_norm: bool, projected: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Hidden states [B, L, D] and the pooled output [B, D]."""


def _find_tokenizer(spec: TextSpec, revision: str | None) -> Checkpoint:
    """Beside the weights or, in a diffusers pipeline, in the `tokenizer_N` that goes with `text_encoder_N`."""
    model, inner = spec.model, spec.subfolder
    if (match := re.fullmatch(r"(.*/.+)/(text_encoder(?:_\d+)?)", model)) and not any(
        os.path.exists(f"{model}/{name}") for name in VOCABULARIES
    ):
        model, inner = match[1], match[2]
    if spec.tokenizer:
        numbered = "tokenizer"
        if inner and "text_encoder" in inner:
            numbered = inner.replace("text_encoder", "tokenizer")
        return Checkpoint.find(spec.tokenizer, None, revision, ("", numbered), VOCABULARIES)
    usual: tuple[str, ...] = ("", "tokenizer")
    if inner:
        usual = (inner.replace("text_encoder", "tokenizer"), inner, "")
    return Checkpoint.find(model, None, revision, usual, VOCABULARIES)


def _wanted_repairs(spec: TextSpec, vocabulary: Checkpoint) -> list[Repair]:
    """A pipeline's denoiser was trained on cleaned captions. Code that loads a CLIP by itself gets no cleaning."""
    if spec.tokenization == "library":
        return []
    folder = os.path.basename(f"{vocabulary.model}/{vocabulary.subfolder}".rstrip("/"))
    is_part_of_a_pipeline = re.fullmatch(r"tokenizer(_\d+)?", folder)
    if is_part_of_a_pipeline or spec.tokenization == "trained":
        return [Repair.UMT5_RULES, Repair.CLIP_CLEANING]
    return [Repair.UMT5_RULES]


class TransformersTower(Tower):
    def __init__(self, spec: TextSpec, pinned: str | None, weights: bool) -> None:
        import transformers

        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
        self.spec = spec
        if pinned:
            revisions: list[str | None] = [*without_mark(pinned).split("+")]
        elif spec.tokenizer:  # from another repository, where the model's revision means nothing
            revisions = [spec.revision, None]
        else:
            revisions = [spec.revision, spec.revision]
        self.checkpoint, self.family, self.config = None, "", None
        if weights:
            self.checkpoint = Checkpoint.find(spec.model, spec.subfolder, revisions[0], ("", "text_encoder"))
            self.config = layers.tower_config(
                layers.load_config(self.checkpoint, spec.trust_remote_code), "text_config"
            )
            self.family = self.config.model_type.removesuffix("_text_model")
        vocabulary = _find_tokenizer(spec, revisions[-1])
        fetch_tokenizer_files(vocabulary, spec.trust_remote_code)
        with loading(vocabulary.model):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                vocabulary.model, **vocabulary.arguments, trust_remote_code=spec.trust_remote_code
            )
        mark = repair_tokenizers([self.tokenizer], choose_repairs(_wanted_repairs(spec, vocabulary), pinned))
        self.tokenizer.truncation_side = "right"
        special = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        self.pad_id = next(token for token in special if token is not None)
        self.traits = self._traits()
        used = dict.fromkeys(x.revision for x in (self.checkpoint, vocabulary) if x)
        self.record = (self.checkpoint or vocabulary).record() | {"revision": "+".join(used) + mark}

    def is_guided_by_zeros(self) -> bool:
        found = self.checkpoint.pipeline() if self.checkpoint and self.family == "clip" else None
        if not (found and re.fullmatch(r"text_encoder(_\d+)?", found[1])):
            return False
        pipeline, _ = found
        pipeline.check_known(INDEX)
        return bool(pipeline.json(INDEX).get("force_zeros_for_empty_prompt"))

    def _traits(self) -> Traits:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as decoders
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as bidirectional

        config, length = self.config, min(self.tokenizer.model_max_length, 256)
        if config is None:
            return Traits(length, masked=True)
        size = {"width": config.hidden_size, "depth": config.num_hidden_layers}
        positions = getattr(config, "max_position_embeddings", None)
        if self.family == "clip":
            return Traits(
                positions or 77, positions, True, **size, pooled=size["width"], projection=config.projection_dim
            )
        if self.family == "siglip":
            pooled = getattr(config, "projection_size", None) or size["width"]
            return Traits(positions or 64, positions, **size, pooled=pooled, pools_last_position=True)
        if self.family in _ENCODERS:
            return Traits(length, masked=True, **size)
        is_decoder = self.family in decoders and self.family not in bidirectional and not config.is_encoder_decoder
        if is_decoder or (self.spec.trust_remote_code and getattr(config, "auto_map", None)):
            return Traits(min(length, positions or length), positions, is_decoder, True, **size)
        raise UsageError(
            f"{self.spec.model} is a {self.family} model; text encoders can be CLIP, SigLIP, T5 or a decoder-only "
            "language model. For its tokens alone, set its outputs to [tokens]"
        )

    def tokenize(self, captions: list[str], length: int) -> list[list[int]]:
        rows = self.tokenizer(captions, truncation=True, max_length=length, return_attention_mask=False)["input_ids"]
        # GPT-2 makes nothing of an empty caption, and no model can attend to nothing.
        return [row or [self.tokenizer.eos_token_id or self.pad_id] for row in rows]

    def load(self, dtype: torch.dtype, projected: bool) -> torch.nn.Module:
        assert self.checkpoint
        name, options = _ENCODERS.get(self.family, "AutoModel"), {}
        if projected:
            name = "CLIPTextModelWithProjection"
        if name == "AutoModel":
            options["trust_remote_code"] = self.spec.trust_remote_code
        return layers.load_pretrained(name, self.checkpoint, dtype, config=self.config, **options)

    def run(
        self, net: Any, ids: torch.Tensor, mask: torch.Tensor | None, layer: int, final_norm: bool, projected: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        norm, last = layers.find_module(net, _FINAL_NORMS), layer == self.traits.depth
        if norm is None and final_norm != last:
            raise UsageError(f"{self.spec.model} has no final norm that wdsprep knows; leave final_norm unset")
        options = {} if self.family in _ENCODERS else {"use_cache": False}
        if mask is None and self.family not in _ENCODERS and kind_of(ids.device).queues_work:
            mask = torch.ones_like(ids)  # given none, a decoder looks for packed sequences in its positions
        with layers.input_of(norm) as before_norm, layers.masks_without_waiting(ids.device):
            result = net(input_ids=ids, attention_mask=mask, output_hidden_states=not last, **options)
        if last and final_norm:
            hidden = result.last_hidden_state
        elif last:
            hidden = before_norm[0]
        elif norm and final_norm:
            hidden = norm(result.hidden_states[layer])
        else:
            hidden = result.hidden_states[layer]
        if projected:
            return hidden, result.text_embeds
        return hidden, getattr(result, "pooler_output", None)


class OpenClipTower(Tower):
    def __init__(self, spec: TextSpec, pinned: str | None, weights: bool) -> None:
        self.source = OpenClip.find(spec.model, pinned or spec.revision, weights)
        self.tokenizer, self.record = self.source.tokenizer(), self.source.record()
        config = self.source.config.get("text_cfg", {})
        unusual = config.get("hf_model_name") or config.get("embed_cls") or config.get("text_arch", "clip") != "clip"
        known_tokenizer = type(self.tokenizer).__name__ in ("SimpleTokenizer", "HFTokenizer")
        if (weights and unusual) or not known_tokenizer or config.get("tokenizer_mode"):
            raise UsageError(f"{spec.model} has a text tower that is not a plain CLIP or SigLIP transformer")
        inner = getattr(self.tokenizer, "tokenizer", None)
        self.pad_id = getattr(inner, "pad_token_id", None) or 0
        self.strips_separator = bool(getattr(self.tokenizer, "strip_sep_token", False))
        self.pooling, length, width = (
            config.get("pool_type", "argmax"),
            config.get("context_length", 77),
            config.get("width", 512),
        )
        self.traits = Traits(
            length=length,
            positions=length,
            causal=not config.get("no_causal_mask"),
            width=width,
            depth=config.get("layers", 12),
            pooled=width,
            projection=0 if config.get("proj_type") == "none" else self.source.config["embed_dim"],
            projects=config.get("proj_type") != "none",
            pools_last_position=self.pooling not in ("argmax", "eos"),
        )

    def tokenize(self, captions: list[str], length: int) -> list[list[int]]:
        own = self.tokenizer
        if hasattr(own, "tokenizer"):
            rows = own.tokenizer(list(map(own.clean_fn, captions)), truncation=True, max_length=length)["input_ids"]
            if self.strips_separator:
                return [[self.pad_id if x == own.tokenizer.sep_token_id else x for x in row] for row in rows]
            return rows
        return [[own.sot_token_id, *own.encode(caption)[: length - 2], own.eot_token_id] for caption in captions]

    def load(self, dtype: torch.dtype, projected: bool) -> torch.nn.Module:
        model = self.source.load()
        model.visual = None
        return getattr(model, "text", model).to(dtype)

    def run(
        self, net: Any, ids: torch.Tensor, mask: torch.Tensor | None, layer: int, final_norm: bool, projected: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """open_clip's own forward, but for any length and with every layer in reach."""
        from open_clip.transformer import text_global_pool

        length = ids.shape[1]
        hidden = x = net.token_embedding(ids) + net.positional_embedding[:length]
        causal = None if net.attn_mask is None else net.attn_mask[:length, :length]
        for number, block in enumerate(net.transformer.resblocks, 1):
            x = block(x, attn_mask=causal)
            if number == layer:
                hidden = x
        options = {}
        if self.pooling == "eos":
            options["eos_token_id"] = getattr(net, "text_eos_id", getattr(net, "eos_id", None))
        pooled = text_global_pool(net.ln_final(x), ids, self.pooling, **options)
        if projected and isinstance(net.text_projection, torch.nn.Module):
            pooled = net.text_projection(pooled)
        elif projected:
            pooled = pooled @ net.text_projection
        if final_norm:
            hidden = net.ln_final(hidden)
        return hidden, pooled
