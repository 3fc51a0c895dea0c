"""The cache of kohya-ss/musubi-tuner: for each item, one safetensors file of latents and one of text."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import numpy as np
from safetensors.numpy import save

from wdsprep.dataset.columns import FIRST_HIDDEN
from wdsprep.dataset.keys import base_name
from wdsprep.errors import UsageError
from wdsprep.export.feed import Export, Feed
from wdsprep.export.trainers.cache import LISTING, Subset, Table, Trainer, export_cache, sized_stem
from wdsprep.export.trainers.demands import HIDDEN, POOLED, Demands, for_family
from wdsprep.export.trainers.items import Item

_FORMAT_VERSION = "1.0.1"
_ANY, _ONE, _SOME = range(100), range(1, 2), range(1, 100)  # controls
_WIDTH_OF_KLEIN_9B = 12288
_FRAMES_IN_A_CELL = 4  # of Wan's latents


@dataclass(frozen=True)
class Architecture:
    code: str  # in the files' names
    name: str  # in their metadata
    script: str
    network: str
    demands: Demands
    text: Mapping[str, str]  # by column, its tensor. One that begins with varlen_ has no padding
    cells: str = "{0}x{1}x{2}"  # how a latent's name gives its frames, height and width
    has_time_axis: bool = False
    control: str = "latents_control_{}"
    # The values of the flag that names the model's version, each with what the model's name then has in it.
    versions: Mapping[str, str] = field(default_factory=dict)
    version_flag: str = "--model_version"


def _qwen(code: str, name: str, demands: Demands, versions: Mapping[str, str]) -> Architecture:
    text = {HIDDEN: "varlen_vl_embed"}
    return Architecture(
        code, name, "qwen_image", "lora_qwen_image", demands, text, has_time_axis=True, versions=versions
    )


def _flux2(code: str, name: str, layers: list[int], versions: Mapping[str, str]) -> Architecture:
    options = {"max_sequence_length": 512, "text_encoder_out_layers": layers}
    demands = Demands("mean", stride=16, controls=_ANY, options=options, has_trained_tokens=code == "f2d")
    return Architecture(code, name, "flux_2", "lora_flux_2", demands, {HIDDEN: "ctx_vec"}, "{1}x{2}", versions=versions)


def _klein(size: str) -> Architecture:
    versions = {f"klein-base-{size}": "klein-base", f"klein-{size}": r"klein-\d"}
    return _flux2(f"f2k{size}", f"flux_2_klein_{size}", [9, 18, 27], versions)


def _wan(versions: Mapping[str, str], needs_first_frame: bool = False) -> Architecture:
    demands = Demands("mean", most_tokens=512, has_trained_tokens=True, fps=16, needs_first_frame=needs_first_frame)
    own = Architecture("wan", "wan", "wan", "lora_wan", demands, {HIDDEN: "varlen_t5"}, has_time_axis=True)
    return dataclasses.replace(own, versions=versions, version_flag="--task")


_WAN_21_I2V, _WAN_22_I2V = _wan({"i2v-14B": ""}, True), _wan({"i2v-A14B": ""}, True)
_KONTEXT = Demands(
    "sample",
    controls=_ONE,
    text_columns=(HIDDEN, POOLED),
    options={"max_sequence_length": 512},
    has_trained_tokens=True,
)
_ARCHITECTURES = {
    "Qwen-Image": _qwen("qi", "qwen_image", Demands("mean", most_tokens=1024), {"original": ""}),
    "Qwen-Image-Edit": _qwen("qie", "qwen_image", Demands("mean", controls=_ONE), {"edit": ""}),
    "Qwen-Image-Edit Plus": _qwen(
        "qie", "qwen_image", Demands("mean", controls=_SOME), {"edit-2509": "-2509", "edit-2511": "-2511"}
    ),
    "Z-Image": Architecture(
        "zi", "z_image", "zimage", "lora_zimage", Demands("mean", is_raw=True, most_tokens=512),
        {HIDDEN: "varlen_llm_embed"},
    ),
    "FLUX.2": _flux2("f2d", "flux_2_dev", [10, 20, 30], {"dev": ""}),
    "FLUX.2 Klein": _klein("4b"),
    "FLUX.1 Kontext": Architecture(
        "fk", "flux_kontext", "flux_kontext", "lora_flux", _KONTEXT, {HIDDEN: "t5_vec", POOLED: "clip_l_pooler"},
        control="latents_control",
    ),
    "Krea 2": Architecture(
        "kr2", "krea2", "krea2", "lora_krea2", Demands("mean", most_tokens=512), {HIDDEN: "varlen_krea2_vl_embed"},
        has_time_axis=True,
    ),
    "Wan": _wan({"t2v-1.3B": r"1\.3b", "t2v-14B": "-14b", "t2v-A14B": "-a14b"}),
    "Wan I2V": _WAN_22_I2V,
}  # fmt: skip


def _with_mask(first_latent: np.ndarray) -> np.ndarray:
    """Wan's denoiser takes a channel for each frame of a cell before it, with ones in the cell that is given."""
    mask = np.zeros((_FRAMES_IN_A_CELL, *first_latent.shape[1:]), first_latent.dtype)
    mask[:, 0] = 1
    return np.concatenate([mask, first_latent])


class Musubi(Trainer):
    name = "musubi-tuner"
    general = MappingProxyType({"batch_size": 1, "enable_bucket": False})

    def __init__(self, architecture: Architecture, model: str) -> None:
        self._architecture, self.demands = architecture, architecture.demands
        self.script = f"src/musubi_tuner/{architecture.script}_train_network.py"
        name = base_name(model).lower()
        named = [version for version, sign in architecture.versions.items() if re.search(sign, name)]
        self._version = named[0] if len(named) == 1 else None

    def _file(self, tensors: Mapping[str, np.ndarray], **metadata: str) -> bytes:
        named = {f"{name}_{array.dtype}": np.ascontiguousarray(array) for name, array in tensors.items()}
        return save(named, {"architecture": self._architecture.name, "format_version": _FORMAT_VERSION, **metadata})

    def _latents(self, item: Item) -> Iterator[tuple[str, np.ndarray]]:
        own = self._architecture
        latents = {"latents": item.latent} | {own.control.format(n): x for n, x in enumerate(item.controls)}
        if item.first_latent is not None:
            latents["latents_image"] = _with_mask(item.first_latent)
        for name, latent in latents.items():
            with_time = latent.reshape(len(latent), -1, *latent.shape[-2:])
            yield f"{name}_{own.cells.format(*with_time.shape[1:])}", with_time if own.has_time_axis else latent

    def files(self, item: Item) -> Iterator[tuple[str, bytes]]:
        own, tensors = self._architecture, dict(self._latents(item))
        if item.first_hidden is not None:
            tensors["clip"] = item.first_hidden
        facts = dict(zip(("width", "height"), map(str, item.original_size), strict=True))
        if item.frames > 1:
            facts["frame_count"] = str(item.frames)
        yield f"{sized_stem(item)}_{own.code}.safetensors", self._file(tensors, **facts)
        text = {tensor: item.text[column] for column, tensor in own.text.items()}
        yield f"{item.stem}_{own.code}_te.safetensors", self._file(text, caption1=item.caption)

    def tables(self, subset: Subset, folder: Path) -> list[Table]:
        media: dict[str, object] = {"image_jsonl_file": str(folder / LISTING)}
        if subset.frames > 1:
            media = {"video_jsonl_file": str(folder / LISTING), "target_frames": [subset.frames]}
        uses = {"cache_directory": str(folder), "resolution": subset.size, "num_repeats": subset.repeats}
        return [("[[datasets]]", media | uses)]

    def arguments(self, has_text: bool) -> list[str]:
        version = [self._architecture.version_flag, self._version] if self._version else []
        return ["--network_module", f"networks.{self._architecture.network}", *version]

    def also_needed(self) -> str:
        own = self._architecture
        if self._version or not own.versions:
            return super().also_needed()
        return f"{own.version_flag} with {' or '.join(own.versions)}, {super().also_needed()}"


def musubi(feed: Feed) -> Export:
    if re.search(r"[*?\[]", str(feed.out)):
        raise UsageError(f"musubi-tuner would take {feed.out} for a pattern; choose an --out with no *, ? or [")
    architecture, hidden = for_family(feed, _ARCHITECTURES), feed.manifest.columns.get(HIDDEN)
    if architecture == _klein("4b") and hidden and hidden.shape[-1] == _WIDTH_OF_KLEIN_9B:
        architecture = _klein("9b")
    if architecture == _WAN_22_I2V and FIRST_HIDDEN in feed.manifest.columns:
        architecture = _WAN_21_I2V
    return export_cache(feed, Musubi(architecture, feed.manifest.recipe["model"]))
