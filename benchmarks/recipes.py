"""The five scripts' pixels against those of their recipes, and what a difference does to the stored tensors."""

import functools
import http.server
import io
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import wdsprep
from benchmarks.error import plain_means
from benchmarks.kit import Setup, alone, line

_SIDE = 256


def _opened(photo: bytes) -> Image.Image:
    return Image.open(io.BytesIO(photo)).convert("RGB")


def _middle(image: Image.Image, side: int) -> Image.Image:
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


def _resize_then_crop(photo: bytes) -> Image.Image:
    image = _opened(photo)
    width, height = (int(side * _SIDE / min(image.size) + 0.5) for side in image.size)
    return _middle(image.resize((width, height), Image.Resampling.BICUBIC), _SIDE)


def _crop_then_resize(photo: bytes) -> Image.Image:
    image = _opened(photo)
    return _middle(image, min(image.size)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)


def _img2dataset(photo: bytes) -> Image.Image:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    from img2dataset.resizer import Resizer

    return _opened(Resizer(_SIDE, "center_crop", resize_only_if_bigger=False)(io.BytesIO(photo))[0])


def _adm(photo: bytes) -> Image.Image:
    image = _opened(photo)
    while min(image.size) >= 2 * _SIDE:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    width, height = (round(side * _SIDE / min(image.size)) for side in image.size)
    return _middle(image.resize((width, height), Image.Resampling.BICUBIC), _SIDE)


_SCRIPTS: dict[str, Callable[[bytes], Image.Image]] = {
    "cc12m-tokens": _resize_then_crop,
    "coco-clip": _crop_then_resize,  # cc12m-cleaned has the same crop
    "urls-sdxl": _img2dataset,
    "repa-dinov2": _adm,
}


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def _url_list(setup: Setup, photos: Sequence[bytes]) -> Path:
    """Serves the photos on loopback until this process ends."""
    folder = Path(tempfile.mkdtemp(dir=setup.scratch))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_QuietHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rows = ["url,caption"]
    for number, photo in enumerate(photos):
        (folder / f"{number}.jpg").write_bytes(photo)
        rows.append(f"http://127.0.0.1:{server.server_port}/{number}.jpg,a photo")
    (folder / "list.csv").write_text("\n".join(rows))
    return folder / "list.csv"


def _fed_pixels(setup: Setup, source: Path, recipe: str, color: str) -> list[np.ndarray]:
    """What the recipe's models are given. A very small VAE takes their place."""
    from diffusers import AutoencoderKL

    out, vae = tempfile.mkdtemp(dir=setup.scratch), tempfile.mkdtemp(dir=setup.scratch)
    AutoencoderKL(
        block_out_channels=(4,) * 4, norm_num_groups=4, down_block_types=("DownEncoderBlock2D",) * 4
    ).save_pretrained(vae)
    fields: dict[str, object] = {"vae": {"model": vae}, "text": None, "vision": None, "image.keep": "png"}
    fields |= {"image.color": color, "source.download.private_hosts": True}
    wdsprep.prepare(source, out, recipe=recipe, set=fields, device=setup.device, quiet=True)
    dataset = wdsprep.Dataset(out)
    return [dataset[number]["png"].permute(1, 2, 0).numpy() for number in range(len(dataset))]


def _latents(setup: Setup, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
    return plain_means(setup, [x.transpose(2, 0, 1) / np.float32(127.5) - 1 for x in pictures])


def _features(setup: Setup, pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
    source, out = Path(tempfile.mkdtemp(dir=setup.scratch)), tempfile.mkdtemp(dir=setup.scratch)
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(source / f"{number:04d}.png")
    wdsprep.prepare(source, out, recipe="repa-dinov2", device=setup.device, precision="fp32", quiet=True)
    dataset = wdsprep.Dataset(out)
    return [dataset[number]["dino_patches"].numpy() for number in range(len(dataset))]


@torch.no_grad()
def _compare(setup: Setup) -> None:
    photos = setup.photos[:50]
    source = _url_list(setup, photos)
    for recipe, script in _SCRIPTS.items():
        theirs = [np.asarray(script(photo)) for photo in photos]
        model = _features if recipe == "repa-dinov2" else _latents
        for color in ("srgb", "ignore"):
            pairs = zip(_fed_pixels(setup, source, recipe, color), theirs, strict=True)
            unequal = [pair for pair in pairs if not np.array_equal(*pair)]
            beside = ""
            if unequal:
                ours, exact = (model(setup, side) for side in zip(*unequal, strict=True))
                errors = sorted(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, exact, strict=True))
                beside = f"their tensors by {', '.join(f'{error:.1%}' for error in errors)}"
            line(f"{recipe}, image.color={color}", f"{len(unequal)} of {len(photos)} differ", beside)


def run(setup: Setup) -> None:
    alone(_compare, setup)
