"""The cases that the report times, and the model and photos that it runs them on."""

import io
import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from PIL import Image

from scripts.stand_in import sd_architecture
from wdsprep.encoders.vae import DEFAULT_MODEL

_ASPECTS = (4 / 3, 3 / 4, 3 / 2, 1, 16 / 9, 2 / 3)


@dataclass(frozen=True)
class Case:
    name: str
    image: dict[str, Any]  # the recipe's section
    batch_size: int
    photo_side: int  # the long side of made-up photos
    tars: int
    samples_per_tar: int


CASES = (
    Case("256", {"size": 256}, 32, 640, 40, 512),
    Case("1024", {"size": 1024}, 4, 1440, 20, 64),
    Case("buckets", {"size": 512, "buckets": True}, 8, 800, 20, 256),
)
SMALL_CASES = (
    Case("256", {"size": 16}, 4, 32, 2, 16),
    Case("1024", {"size": 32}, 2, 48, 2, 8),
    Case("buckets", {"size": 24, "buckets": {"step": 8}}, 2, 32, 2, 24),
)


@dataclass(frozen=True)
class Setting:
    """All that one contender needs for one case."""

    case: Case
    vae: str
    tars: list[str]
    device: str
    seconds: float  # how long to run
    scratch: Path


def find_vae(scratch: Path, small: bool) -> tuple[str, str]:
    """A folder, and what it holds. The real weights are used if the cache has them."""
    import diffusers
    from huggingface_hub import try_to_load_from_cache

    if small:
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks).save_pretrained(scratch / "vae")
        return str(scratch / "vae"), "a very small VAE with random weights"
    weights = try_to_load_from_cache(DEFAULT_MODEL, "diffusion_pytorch_model.safetensors")
    if isinstance(weights, str) and Path(weights).with_name("config.json").exists():
        return str(Path(weights).parent), DEFAULT_MODEL
    sd_architecture().save_pretrained(scratch / "vae")
    return str(scratch / "vae"), "SD's architecture with random weights"


def made_up_photos(long_side: int) -> list[bytes]:
    """Noise with detail at every scale, whose JPEGs are about as large and as slow to decode as photos'."""
    random, photos = np.random.default_rng(0), []
    for aspect in _ASPECTS:
        size = round(long_side * min(aspect, 1)), round(long_side / max(aspect, 1))
        pixels = np.full((size[1], size[0], 3), 128.0)
        for cells in (4, 16, 64, long_side // 2):
            layer = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
            pixels += (np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) - 128.0) / cells**0.3
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=90)
        photos.append(buffer.getvalue())
    return photos


def write_tars(case: Case, photos: Sequence[bytes], scratch: Path) -> list[str]:
    paths = [str(scratch / f"{case.name}-{number:03d}.tar") for number in range(case.tars)]
    with open(paths[0], "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
        for key, photo in zip(range(case.samples_per_tar), itertools.cycle(photos)):
            writer.write({"__key__": f"{key:06d}", "jpg": photo, "txt": "a photo"})
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return paths
