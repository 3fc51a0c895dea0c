"""What a pipeline's model_index.json and its configs say. Nothing here imports a model library."""

import dataclasses
import importlib
import math
import os
from dataclasses import dataclass
from typing import Any

from wdsprep.encoders import weights_file
from wdsprep.encoders.checkpoint import INDEX, Checkpoint, loading
from wdsprep.encoders.model_names import split_file, split_revision
from wdsprep.encoders.prompt.clips import Clips, of_cogvideox, of_wan
from wdsprep.encoders.prompt.families import FAMILIES, Family
from wdsprep.errors import UsageError
from wdsprep.records import Size

_DENOISERS = ("transformer", "unet", "transformer_2")
# By class and VAE stride, the models that were not trained at their family's size. This one is Wan 2.2 TI2V-5B.
_OTHER_SIZES = {("WanPipeline", 16): (1280, 704), ("WanImageToVideoPipeline", 16): (1280, 704)}
_BY_TARGET_SIZE = {640: (848, 480), 960: (1280, 720)}  # HunyuanVideo 1.5 states the side of a square of that area
_COGVIDEOX_15 = 1360, 768


def _refusal(model: str, kind: Any) -> UsageError:
    known = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
    return UsageError(
        f"{model} is a {kind or 'pipeline of no stated class'}, and wdsprep does not know what that trains on. "
        f"--model takes the pipelines of {known}. For another, name its VAE with --vae, and call its "
        "encode_prompt in a plug-in: --set custom.NAME.use=FILE.py:FUNCTION --set custom.NAME.input=text"
    )


@dataclass(frozen=True)
class PipelineIndex:
    root: Checkpoint
    entries: dict[str, Any]

    @classmethod
    def find(cls, model: str, pinned: str | None = None) -> "PipelineIndex":
        """Refuses a pipeline of an unknown class."""
        path, base = split_file(model)
        if path:
            return cls._of_file(path, base, pinned)
        name, revision = split_revision(model)
        if os.path.exists(name) and not os.path.isfile(f"{name}/{INDEX}"):
            raise UsageError(
                f"{name} has no {INDEX}; --model takes a diffusers pipeline's folder, as `save_pretrained` writes it, "
                "or a checkpoint's file. A single model goes to --vae, --text or --vision"
            )
        root = Checkpoint.find(name, None, pinned or revision, markers=[INDEX], suffixes=[INDEX])
        index = cls(root, root.json(INDEX))
        if not index.is_known:
            raise _refusal(name, index.kind)
        if index.kind == "WanImageToVideoPipeline" and index.denoiser_config().get("pos_embed_seq_len"):
            raise _refusal(name, "Wan first-last-frame pipeline")
        return index

    @classmethod
    def _of_file(cls, path: str, base: str | None, pinned: str | None) -> "PipelineIndex":
        """The index of a single file's base."""
        kind = weights_file.kind_of(path)
        base = base or (kind.base if kind else None)
        if not base:
            raise UsageError(
                f"{path} is no checkpoint of SD, SDXL, SD3 or FLUX.1 that wdsprep can recognise. Name the pipeline "
                f"that it is for after an @, as in --model {path}@PIPELINE. A VAE's file goes to --vae"
            )
        root = Checkpoint.find_base(path, base, None, pinned, [""], INDEX)
        index = cls(root, root.json(INDEX))
        if not index.is_known:
            raise _refusal(base, index.kind)
        if kind and index.kind not in kind.pipelines:
            raise UsageError(
                f"{path} is a checkpoint of a {kind.pipelines[0]}, and {base} is a {index.kind}; name a base of the "
                f"same kind, such as {path}@{kind.base}"
            )
        return index

    @property
    def kind(self) -> str:
        """The pipeline's class."""
        return str(self.entries.get("_class_name", ""))

    @property
    def is_known(self) -> bool:
        return self.kind in FAMILIES

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    def class_of(self, part: str) -> tuple[str, str] | None:
        """A part's library and class. None if the pipeline was saved without it."""
        entry = self.entries.get(part)
        if isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry):
            return entry[0], entry[1]
        return None

    def folder(self, part: str) -> Checkpoint:
        return dataclasses.replace(self.root, subfolder=f"{self.root.subfolder}/{part}".lstrip("/"))

    def denoiser_config(self) -> dict[str, Any]:
        """Empty if the pipeline has no denoiser. Its weights are never asked for."""
        for part in filter(self.class_of, _DENOISERS):
            self.folder(part).check_known("config.json")
            if config := self.folder(part).json():
                return config
        return {}

    def native_size(self, stride: int) -> Size:
        """`stride` is the VAE's."""
        if side := self.entries.get("default_sample_size"):  # PRX states it in pixels
            return side, side
        config = self.denoiser_config()
        if side := config.get("target_size"):
            return _BY_TARGET_SIZE.get(side, (side, side))
        if "sample_width" in config and self.kind.startswith("CogVideoX"):
            width, height = config["sample_width"] * stride, config["sample_height"] * stride
            if config.get("patch_size_t"):  # then these are only the most that it has positions for
                return min(width, _COGVIDEOX_15[0]), min(height, _COGVIDEOX_15[1])
            return width, height
        cells = config.get("sample_size")
        if not (self.family.sized_by_denoiser and cells):
            return _OTHER_SIZES.get((self.kind, stride), self.family.size)
        if isinstance(cells, list):
            return cells[1] * stride, cells[0] * stride
        if config.get("_diffusers_version", "").startswith(tuple(f"0.{minor}." for minor in range(9))):
            cells = max(cells, 64)  # the first UNets were saved with 32, which the pipeline corrects
        return cells * stride, cells * stride

    def clips(self) -> Clips:
        """For a video pipeline."""
        assert self.family.clips
        if self.kind.startswith("Wan"):
            return of_wan(self.family.clips, self.entries, self.denoiser_config(), self.folder("vae").json())
        if self.kind.startswith("CogVideoX"):
            return of_cogvideox(self.family.clips, self._cogvideox_config())
        return self.family.clips

    def _cogvideox_config(self) -> dict[str, Any]:
        if config := self.denoiser_config():
            return config
        raise UsageError(
            f"{self.root.model} lacks transformer/config.json, which alone tells CogVideoX's models and their rates "
            "apart; name a whole pipeline"
        )

    @property
    def has_buckets(self) -> bool:
        """By default. CogVideoX was trained at one size, but for 1.5's I2V model, whose positions form a square."""
        if not self.kind.startswith("CogVideoX"):
            return True
        config = self._cogvideox_config()
        is_for_any_shape = self.clips().needs_first_frame and bool(config.get("patch_size_t"))
        return is_for_any_shape and config["sample_width"] == config["sample_height"]

    def only_size(self, stride: int) -> Size | None:
        """If the denoiser takes no other."""
        return self.native_size(stride) if self.denoiser_config().get("use_learned_positional_embeddings") else None

    def patch(self) -> int:
        """Both sides of a latent must divide by it."""
        patch = self.denoiser_config().get("patch_size") or self.family.patch
        if isinstance(patch, list):
            patch = max(patch[-2:])
        return patch * self.family.packing

    def most_patches(self) -> Size | None:
        """Along the width and the height, if the denoiser has a table of positions."""
        config = self.denoiser_config()
        if self.kind.startswith("CogVideoX") and config.get("patch_size_t"):
            return config["sample_width"] // self.patch(), config["sample_height"] // self.patch()
        side = config.get("pos_embed_max_size")
        if self.kind == "AuraFlowPipeline":  # it states the whole table's size; this is the latest model's
            side = math.isqrt(side or 9216)
        return (side, side) if side else None


@dataclass(frozen=True)
class Part:
    """One of the text encoders and tokenizers that an index lists."""

    name: str  # such as text_encoder_2
    library: str
    class_name: str
    checkpoint: Checkpoint
    sees_picture: bool = False
    prefix: str = ""  # what the names of its tensors begin with, if they lie in a whole checkpoint's file

    @property
    def is_encoder(self) -> bool:
        return self.name.startswith("text_encoder")

    def find_class(self) -> Any:
        from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

        pipelines = importlib.import_module("diffusers.pipelines")
        is_installed_code = self.library.partition(".")[0] == "transformers" or hasattr(pipelines, self.library)
        if not is_installed_code:
            raise UsageError(
                f"the pipeline's {self.name} needs code from {self.library}, and --model runs only that of diffusers "
                "and transformers; load it in a plug-in"
            )
        with loading(self.checkpoint.model):
            return simple_get_class_obj(self.library, self.class_name)
