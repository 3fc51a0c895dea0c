"""What a video pipeline trains on, beside its text: the rate, the lengths, and what it makes of a first frame."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsprep.encoders.first_frame import FirstLatentKind

USUAL_LENGTHS = 17, 33, 49, 65, 81
_LENGTHS_AT_24_FPS = 25, 49, 73, 97, 121


@dataclass(frozen=True)
class ImageStates:
    """What the denoiser gets from the pipeline's `image_encoder`."""

    processor: str  # the part that prepares the picture
    layer: int
    processor_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Clips:
    fps: float | Literal["native"]  # a model that is told each clip's rate keeps the file's own
    frames: tuple[int, ...]  # several lengths up to its own, so that short videos are not lost
    needs_first_frame: bool = False  # it makes no video from text alone
    first_latent: FirstLatentKind | None = None  # with `mean`, that is the start of the clip's own mean
    image_states: ImageStates | None = None


_SIGLIP = ImageStates("feature_extractor", -1, {"do_resize": True, "do_convert_rgb": True})

WAN = Clips(16, USUAL_LENGTHS)
WAN_I2V = Clips(16, USUAL_LENGTHS, True, "padded", ImageStates("image_processor", -2))
HUNYUAN = Clips(24, _LENGTHS_AT_24_FPS)
HUNYUAN_I2V = Clips(24, _LENGTHS_AT_24_FPS, True, "mean", _SIGLIP)
LTX = Clips("native", (*_LENGTHS_AT_24_FPS, 161))  # it draws its first frame's latent, as `latent` begins with one
COGVIDEOX = Clips(8, (9, 17, 25, 33, 41, 49))
COGVIDEOX_I2V = dataclasses.replace(COGVIDEOX, needs_first_frame=True, first_latent="alone")

Config = Mapping[str, Any]


def of_wan(usual: Clips, index: Config, denoiser: Config, vae: Config) -> Clips:
    """TI2V-5B serves both tasks, whichever class its index names. Wan 2.2 has no image encoder."""
    changes: dict[str, Any] = {}
    if vae.get("patch_size") == 2:
        changes |= {"fps": 24, "frames": _LENGTHS_AT_24_FPS}
    if index.get("expand_timesteps"):
        changes |= {"needs_first_frame": False, "first_latent": "mean"}
    if not (denoiser.get("image_dim") if denoiser else any(index.get("image_encoder") or ())):
        changes["image_states"] = None
    return dataclasses.replace(usual, **changes)


def of_cogvideox(usual: Clips, denoiser: Config) -> Clips:
    if denoiser.get("patch_size_t"):  # CogVideoX 1.5
        return dataclasses.replace(usual, fps=16, frames=USUAL_LENGTHS)
    if denoiser.get("use_learned_positional_embeddings"):  # at any other length, it would drop what it has learned
        return dataclasses.replace(usual, frames=(denoiser["sample_frames"],))
    return usual
