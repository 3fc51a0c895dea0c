"""What a pipeline's code cannot be asked: what its results are, and what its denoiser makes of padding.

Templates, layers, lengths and cleaning are not listed here. They stay in the pipeline's own `encode_prompt`.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from wdsprep.encoders.prompt import clips
from wdsprep.encoders.prompt.clips import Clips


class Padding(enum.Enum):
    """What the denoiser makes of the places past a caption's end."""

    SEEN = enum.auto()  # it reads the encoder's states there too, so they are computed and stored
    MASKED = enum.auto()  # it is told to ignore them
    ZEROS = enum.auto()  # it reads zeros there, and takes no mask
    NONE = enum.auto()  # it takes a list of tensors, each as long as its caption


# The entries of a VAE's config that a pipeline does not apply, or replaces.
_SCALE_ONLY = {"shift_factor": None, "latents_mean": None, "latents_std": None}
_SHIFT_AND_SCALE = {"latents_mean": None, "latents_std": None}
_LLAMA = "meta-llama/Meta-Llama-3.1-8B-Instruct"


@dataclass(frozen=True)
class Editing:
    """How a pipeline takes controls: the pictures that it is given, to edit them or to refer to them."""

    crop: str  # its rule for a control's size, from media/images/references.py
    needs_one: bool = False
    text_sees_them: bool = False  # its text encoder is fed them too
    text_takes_several: bool = True
    text_side: int | None = None  # and for that, each is scaled to the area of a square with this side


@dataclass(frozen=True)
class Family:
    name: str
    # The results of `encode_prompt`, in order. A 2 marks the second stream, and _ a result that is not stored.
    # A - marks those for the negative prompt. A family with none calls `encode_prompt` again for that.
    returns: str
    padding: Padding
    size: tuple[int, int] = (1024, 1024)  # the native size
    sized_by_denoiser: bool = False  # its `sample_size` gives the native size, if its config is there
    patch: int = 2  # latent cells along a side of the denoiser's patch, unless its config has a `patch_size`
    packing: int = 1  # the same for the patches that the pipeline makes before it calls the denoiser
    latent: str = "sample"  # what the pipeline takes from the VAE's posterior
    vae_config: Mapping[str, Any] = field(default_factory=dict)
    layers: str = ""  # where `encode_prompt` puts an axis of layers: "before the batch" or "after the tokens"
    parts: Mapping[str, str] = field(default_factory=dict)  # those that the published pipelines leave out
    recipe: str = ""  # the built-in recipe that gives the same through `text`
    editing: Editing | None = None  # None if it takes no picture
    clips: Clips | None = None  # None if it makes pictures. `PipelineIndex.clips` knows the checkpoints that differ.


SEEN, MASKED, ZEROS, NONE = Padding
_PLAIN, _POOLED, _WITH_MASK = "hidden -hidden", "hidden -hidden pooled -pooled", "hidden mask -hidden -mask"
_TWO_STREAMS = "hidden mask hidden2 mask2"

# By the class that model_index.json names.
FAMILIES = {
    "StableDiffusionPipeline": Family(
        "SD 1.5", _PLAIN, SEEN, (512, 512), sized_by_denoiser=True, patch=1, vae_config=_SCALE_ONLY, recipe="sd15"
    ),
    "StableDiffusionXLPipeline": Family(
        "SDXL", _POOLED, SEEN, sized_by_denoiser=True, patch=1, vae_config={"shift_factor": None}, recipe="sdxl"
    ),
    "StableDiffusion3Pipeline": Family(
        "SD3", _POOLED, SEEN, sized_by_denoiser=True, vae_config=_SHIFT_AND_SCALE, recipe="sd3"
    ),
    "FluxPipeline": Family(
        "FLUX.1", "hidden pooled", SEEN, patch=1, packing=2, vae_config=_SHIFT_AND_SCALE, recipe="flux"
    ),
    "FluxKontextPipeline": Family(
        "FLUX.1 Kontext", "hidden pooled", SEEN, patch=1, packing=2, latent="mean", vae_config=_SHIFT_AND_SCALE,
        editing=Editing("kontext", needs_one=True),
    ),
    "Flux2Pipeline": Family("FLUX.2", "hidden", SEEN, patch=1, latent="mean", editing=Editing("flux2")),
    "Flux2KleinPipeline": Family("FLUX.2 Klein", "hidden", SEEN, patch=1, latent="mean", editing=Editing("flux2")),
    "QwenImagePipeline": Family("Qwen-Image", "hidden mask", MASKED),
    "QwenImageEditPipeline": Family(
        "Qwen-Image-Edit", "hidden mask", MASKED, latent="mean",
        editing=Editing("qwen", needs_one=True, text_sees_them=True, text_takes_several=False),
    ),
    "QwenImageEditPlusPipeline": Family(
        "Qwen-Image-Edit Plus", "hidden mask", MASKED, latent="mean",
        editing=Editing("qwen", needs_one=True, text_sees_them=True, text_side=384),
    ),
    "QwenImage21Pipeline": Family(
        "Qwen-Image 2.1", "hidden mask image_mask", MASKED, patch=1, packing=2, latent="mean",
        editing=Editing("qwen", text_sees_them=True),
    ),
    "ZImagePipeline": Family("Z-Image", _PLAIN, NONE, vae_config=_SHIFT_AND_SCALE),
    "SanaPipeline": Family("Sana", _WITH_MASK, MASKED, sized_by_denoiser=True, patch=1, vae_config=_SCALE_ONLY),
    "PixArtAlphaPipeline": Family("PixArt-Alpha", _WITH_MASK, MASKED, sized_by_denoiser=True, vae_config=_SCALE_ONLY),
    "PixArtSigmaPipeline": Family("PixArt-Sigma", _WITH_MASK, MASKED, sized_by_denoiser=True, vae_config=_SCALE_ONLY),
    "Lumina2Pipeline": Family("Lumina 2", _WITH_MASK, MASKED, sized_by_denoiser=True, vae_config=_SHIFT_AND_SCALE),
    "HiDreamImagePipeline": Family(
        "HiDream", "hidden -hidden hidden2 -hidden2 pooled -pooled", SEEN, layers="before the batch",
        vae_config=_SHIFT_AND_SCALE, parts={"text_encoder_4": _LLAMA, "tokenizer_4": _LLAMA},
    ),
    # Its mask is a float tensor, which attention adds to the scores. That lowers the padding's weight, but not to zero.
    "ChromaPipeline": Family(
        "Chroma", "hidden _ mask -hidden _ -mask", SEEN, patch=1, packing=2, vae_config=_SHIFT_AND_SCALE
    ),
    "AuraFlowPipeline": Family("AuraFlow", "hidden _ -hidden", ZEROS, vae_config=_SCALE_ONLY),
    "HunyuanImagePipeline": Family("HunyuanImage", _TWO_STREAMS, MASKED, (2048, 2048), patch=1),
    "WanPipeline": Family("Wan", _PLAIN, ZEROS, (832, 480), clips=clips.WAN),
    "Krea2Pipeline": Family("Krea 2", "hidden mask", MASKED, layers="after the tokens"),
    "ErnieImagePipeline": Family("ERNIE-Image", "hidden", MASKED, patch=1, vae_config={"batch_norm_eps": 1e-5}),
    "PRXPipeline": Family("PRX", _WITH_MASK, MASKED, (512, 512), vae_config=_SHIFT_AND_SCALE),
    "WanImageToVideoPipeline": Family("Wan I2V", _PLAIN, ZEROS, (832, 480), clips=clips.WAN_I2V),
    "HunyuanVideo15Pipeline": Family(
        "HunyuanVideo 1.5", _TWO_STREAMS, MASKED, (848, 480), patch=1, clips=clips.HUNYUAN
    ),
    "HunyuanVideo15ImageToVideoPipeline": Family(
        "HunyuanVideo 1.5 I2V", _TWO_STREAMS, MASKED, (848, 480), patch=1, clips=clips.HUNYUAN_I2V
    ),
    "LTXPipeline": Family("LTX", _WITH_MASK, MASKED, (704, 512), patch=1, clips=clips.LTX),
    # Unlike LTXPipeline, it gives T5 the mask, and twice the tokens.
    "LTXConditionPipeline": Family("LTX Condition", _WITH_MASK, MASKED, (704, 512), patch=1, clips=clips.LTX),
    "CogVideoXPipeline": Family(
        "CogVideoX", _PLAIN, SEEN, (720, 480), vae_config=_SCALE_ONLY, clips=clips.COGVIDEOX
    ),
    "CogVideoXImageToVideoPipeline": Family(
        "CogVideoX I2V", _PLAIN, SEEN, (720, 480), vae_config=_SCALE_ONLY, clips=clips.COGVIDEOX_I2V
    ),
}  # fmt: skip
FAMILIES["LTXImageToVideoPipeline"] = FAMILIES["LTXPipeline"]  # the same weights serve both tasks
FAMILIES["Lumina2Text2ImgPipeline"] = FAMILIES["Lumina2Pipeline"]  # its name when the model was published
