"""The cache of kohya-ss/sd-scripts: for each item, one npz file of latents and one of text."""

import functools
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from wdsprep.dataset.manifest import Manifest
from wdsprep.encoders.prompt import NAME as PROMPT
from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.export.feed import Export, Feed
from wdsprep.export.trainers.cache import LISTING, Subset, Table, Trainer, export_cache, sized_stem
from wdsprep.export.trainers.demands import HIDDEN, POOLED, Demands, for_family
from wdsprep.export.trainers.items import Item
from wdsprep.records import Size

Arrays = Mapping[str, Any]

_CLIP_TOKENS = 77
_CLIP_L_WIDTH, _SDXL_WIDTH = 768, 2048
_TEXT_CACHING = "--cache_text_encoder_outputs", "--cache_text_encoder_outputs_to_disk", "--network_train_unet_only"


@functools.cache
def _width_of_first_clip(model: str, both: int) -> int:
    """The published SDXL needs no look at its configs."""
    if both == _SDXL_WIDTH:
        return _CLIP_L_WIDTH
    return PipelineIndex.find(model).folder("text_encoder").json()["hidden_size"]


def _unapplied_mask(states: np.ndarray) -> np.ndarray:
    """The trainer wants one in the file, and ignores it, since the file also says that it was not applied."""
    return np.ones(len(states), np.int64)


def _sdxl_text(text: Arrays, manifest: Manifest) -> Arrays:
    first, second = np.split(text[HIDDEN], [_width_of_first_clip(manifest.recipe["model"], text[HIDDEN].shape[1])], 1)
    return {"hidden_state1": first, "hidden_state2": second, "pool2": text[POOLED]}


def _sd3_text(text: Arrays, manifest: Manifest) -> Arrays:
    """The pipeline has widened the CLIPs' states with zeros, and put them before T5's."""
    clips, t5 = text[HIDDEN][:_CLIP_TOKENS], text[HIDDEN][_CLIP_TOKENS:]
    states = {"lg_out": clips[:, : len(np.trim_zeros(clips.any(0), "b"))], "lg_pooled": text[POOLED], "t5_out": t5}
    masks = {"clip_l_attn_mask": clips, "clip_g_attn_mask": clips, "t5_attn_mask": t5}
    flags = {"apply_lg_attn_mask": False, "apply_t5_attn_mask": False}
    return states | {name: _unapplied_mask(of) for name, of in masks.items()} | flags


def _flux_text(text: Arrays, manifest: Manifest) -> Arrays:
    t5 = text[HIDDEN]
    states = {"l_pooled": text[POOLED], "t5_out": t5, "txt_ids": np.zeros((len(t5), 3), np.float32)}
    return states | {"t5_attn_mask": _unapplied_mask(t5), "apply_t5_attn_mask": False}


def _lumina_text(text: Arrays, manifest: Manifest) -> Arrays:
    """Training reads neither the tokens nor the states of the padding."""
    hidden, length = text[HIDDEN], manifest.columns[HIDDEN].settings["max_length"]
    return {
        "hidden_state": np.pad(hidden, ((0, length - len(hidden)), (0, 0))),
        "attention_mask": (np.arange(length) < len(hidden)).astype(np.int64),
        "input_ids": np.zeros(length, np.int64),
    }


@dataclass(frozen=True)
class Model:
    code: str  # in the names of the latents' files
    script: str
    network: str
    demands: Demands
    text: Callable[[Arrays, Manifest], Arrays] | None = None
    text_suffix: str = ""
    names_its_cells: bool = True  # each name in a latent's file ends with its height and width
    flags: Mapping[str, str] = field(default_factory=dict)  # by the option of `encode_prompt` that each stands for


def _demands(**own: Any) -> Demands:
    usual = {"text_columns": (HIDDEN, POOLED), "options": {"clip_skip": None}, "has_trained_tokens": True}
    fields: dict[str, Any] = usual | own
    return Demands("sample", takes_a_mask=True, flips_itself=True, encodes_text_itself=True, **fields)


_T5_LENGTH = {"max_sequence_length": "--t5xxl_max_token_length"}
_MODELS = {
    "SD 1.5": Model(
        "sd", "train_network.py", "lora", _demands(is_raw=True, multiple=8, text_columns=()), names_its_cells=False
    ),
    "SDXL": Model(
        "sdxl", "sdxl_train_network.py", "lora", _demands(is_raw=True, multiple=32), _sdxl_text, "te_outputs",
        names_its_cells=False,
    ),
    "SD3": Model(
        "sd3", "sd3_train_network.py", "lora_sd3", _demands(is_raw=True), _sd3_text, "sd3_te", flags=_T5_LENGTH
    ),
    "FLUX.1": Model("flux", "flux_train_network.py", "lora_flux", _demands(), _flux_text, "flux_te", flags=_T5_LENGTH),
    "Lumina 2": Model(
        "lumina", "lumina_train_network.py", "lora_lumina", _demands(text_columns=(HIDDEN,), has_trained_tokens=False),
        _lumina_text, "lumina_te",
        flags={"max_sequence_length": "--gemma2_max_token_length", "system_prompt": "--system_prompt"},
    ),
}  # fmt: skip


def _npz(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _crop_ltrb(size: Size, original: Size) -> np.ndarray:
    """The trainer's crop conditioning: where the whole original would lie if it were fitted inside the output."""
    aspect = original[0] / original[1]
    is_narrower = aspect < size[0] / size[1]
    fitted = np.array((size[1] * aspect, size[1]) if is_narrower else (size[0], size[0] / aspect))
    corner = (size - fitted) // 2
    return np.concatenate([corner, corner + fitted])


class SdScripts(Trainer):
    name = "sd-scripts"
    general = MappingProxyType({"enable_bucket": False})

    def __init__(self, model: Model, manifest: Manifest) -> None:
        self._model, self._manifest = model, manifest
        self.script, self.demands = model.script, model.demands

    def _latents(self, item: Item) -> Arrays:
        arrays = {"latents": item.latent, "original_size": np.array(item.original_size)}
        arrays["crop_ltrb"] = _crop_ltrb(item.size, item.original_size)
        if item.mirrored is not None:
            arrays["latents_flipped"] = item.mirrored
        if item.weights is not None:  # the trainer takes the mean of each cell again
            stride = self.demands.stride
            arrays["alpha_mask"] = item.weights[0].astype(np.float32).repeat(stride, 0).repeat(stride, 1)
        cells = "_{}x{}".format(*item.latent.shape[1:]) if self._model.names_its_cells else ""
        return {name + cells: array for name, array in arrays.items()}

    def files(self, item: Item) -> Iterator[tuple[str, bytes]]:
        model = self._model
        yield f"{sized_stem(item)}_{model.code}.npz", _npz(self._latents(item))
        if model.text and item.text:
            yield f"{item.stem}_{model.text_suffix}.npz", _npz(model.text(item.text, self._manifest))

    def tables(self, subset: Subset, folder: Path) -> list[Table]:
        places = {"image_dir": str(folder), "metadata_file": str(folder / LISTING)}
        uses = {"num_repeats": subset.repeats, "flip_aug": subset.has_mirrored, "alpha_mask": subset.has_weights}
        return [("[[datasets]]", {"resolution": subset.size}), ("[[datasets.subsets]]", places | uses)]

    def arguments(self, has_text: bool) -> list[str]:
        arguments = [
            "--network_module",
            f"networks.{self._model.network}",
            "--cache_latents",
            "--cache_latents_to_disk",
        ]
        if not has_text:
            return arguments
        settings = self._manifest.models[PROMPT]["settings"]
        options = [f"{flag}={settings[name]}" for name, flag in self._model.flags.items() if settings.get(name)]
        return [*arguments, *_TEXT_CACHING, *options]


def sd_scripts(feed: Feed) -> Export:
    return export_cache(feed, SdScripts(for_family(feed, _MODELS), feed.manifest))
