"""One small dataset of each kind, and what it holds according to `tarfile`."""

import contextlib
import functools
import json
import tarfile
from dataclasses import dataclass, replace
from unittest import mock

import chats
import kit
import models
import numpy as np
import torch
import video_vaes
import videos
from grouped import move_into_group

import wdsprep
from benchmarks.chat_server import completion
from wdsprep.pipeline import unit

RELEASES = kit.ROOT / "tests/releases"
SIZES = [(64, 64), (74, 60), (60, 74), (120, 60), (60, 96)]
TEXT_FORMATS = ("npz", "pt", "npy", "hdf5")


@dataclass(frozen=True)
class Kind:
    """`name` is the dataset's folder. `formats` are the older scripts' formats that it suits."""

    name: str
    formats: tuple[str, ...]
    is_remote: bool = False
    release: str = ""


KINDS = {
    "plain": Kind("plain", TEXT_FORMATS),
    "buckets": Kind("buckets", ()),
    "views with sizes of their own": Kind("views", ("repa", "features")),
    "optional views and repeats": Kind("optional", ("pt",)),
    "masks": Kind("masks", ("edm2",)),
    "several captions": Kind("captions", TEXT_FORMATS),
    "uint8": Kind("uint8", ("pt",)),
    "trimmed text": Kind("trimmed", ("npz", "pt")),
    "int8 states": Kind("int8", (*TEXT_FORMATS, "features")),
    "bfloat16 states": Kind("bfloat16", (*TEXT_FORMATS, "features")),
    "scores": Kind("scores", ("pt",)),
    "generated captions": Kind("generated", TEXT_FORMATS),
    "groups": Kind("groups", TEXT_FORMATS),
    "merged": Kind("merged", TEXT_FORMATS),
    "split": Kind("split", TEXT_FORMATS),
    "clips and stills": Kind("video", ()),
    "clips with control videos, in uint8": Kind("video_controls", ()),
    "remote groups": Kind("groups", TEXT_FORMATS, is_remote=True),
    "remote optional views and repeats": Kind("optional", ("pt",), is_remote=True),
    "remote split": Kind("views_split", ("repa", "features"), is_remote=True),
    "0.1.0": Kind("finished", (), release="0.1.0"),
    "0.2.0": Kind("finished", (), release="0.2.0"),
    "0.2.0 views": Kind("views", ("npz", "pt"), release="0.2.0"),
    "0.2.0 split": Kind("remixed", ("npz", "pt"), release="0.2.0"),
    "0.3.0 added columns and a takedown": Kind("changed", ("npz", "pt"), release="0.3.0"),
    "0.3.0 clips": Kind("clips", (), release="0.3.0"),
}


@contextlib.contextmanager
def with_repeats(counts):
    """Every source gives the samples of these names so many repeats. Forked workers take the patch over."""
    select = unit.select

    def repeated(samples, **arguments):
        for sample in select(samples, **arguments):
            if count := counts.get(getattr(sample, "sample", sample).key):
                sample = replace(sample, sample=replace(sample.sample, repeats=count))
            yield sample

    with mock.patch.object(unit, "select", repeated):
        yield


class Maker:
    """Makes each dataset once, when it is first asked for. The method `_NAME` makes the folder NAME."""

    def __init__(self, root, vae_path):
        self.root, self._vae_path = root, vae_path

    def folder(self, kind):
        if not kind.release:
            return self._made(kind.name)
        if not (self.root / kind.release).exists():
            with tarfile.open(RELEASES / f"{kind.release}.tar.xz") as tar:
                tar.extractall(self.root / kind.release, filter="data")
        return self.root / kind.release / kind.name

    def _made(self, name):
        if not (self.root / name).exists():
            getattr(self, f"_{name}")(self.root / name)
        return self.root / name

    @functools.cached_property
    def _source(self):
        """Ten samples in two tars. One lacks its second caption, and only some have the file `rare.png`."""
        for tar in range(2):
            files = {}
            for n in range(5 * tar, 5 * tar + 5):
                size, captions = SIZES[n % 5], {"caption": f"id {n}" + " x" * (n % 3), "long": f"a fox {n}" * (n != 3)}
                files |= {f"{n}.jpg": kit.jpeg(n, size), f"{n}.json": json.dumps(captions), f"{n}.cls": str(n % 3)}
                files[f"{n}.ref.png"] = kit.saved(kit.picture(30 + n, SIZES[(n + tar + 1) % 5]), "PNG")
                files[f"{n}.mask.png"] = kit.saved(kit.picture(60 + n, size).convert("L"), "PNG")
                if n in (3, 4, 5, 8):
                    files[f"{n}.rare.png"] = kit.saved(kit.picture(90 + n, SIZES[n % 4]), "PNG")
            kit.write_tar(self.root / f"in/{tar}.tar", files)
        return self.root / "in"

    @functools.cached_property
    def _text(self):
        model = models.save(self.root / "clip", models.clip_text(max_position_embeddings=24), models.clip_tokenizer())
        return {"text.t": {"model": str(model), "max_length": 24, "outputs": ["tokens", "hidden", "pooled"]}}

    def _encode(self, out, fields, source=None):
        fields = {"vae.model": str(self._vae_path), "image.size": 32, "source.image": "jpg"} | fields
        options = {"device": "cpu", "precision": "fp32", "threads": 1, "workers": 1, "quiet": True}
        assert wdsprep.prepare(source or self._source, out, set=fields, **options).complete

    def _plain(self, out):
        self._encode(out, self._text | {"image.crop": "random"})

    def _buckets(self, out):
        self._encode(out, {"image.buckets": ["32x32", "32x16", "16x32"], "image.flip": True, "image.keep": "jpg"})

    def _views(self, out):
        views = {
            "hi": {"size": 40, "buckets": ["40x40", "48x32", "32x48"]},
            "ref": {"file": "ref.png", "store": "pixels", "aligned": False, "size": 16, "buckets": ["16x16", "24x8"]},
        }
        vision = models.encoder_fields("dino", self.root / "dino")
        self._encode(out, vision | {"views": views, "vae.latent": "moments", "image.keep": "png", "measure": True})

    def _optional(self, out):
        views = {"rare": {"file": "rare.png", "optional": True, "keep": "png"}}
        with with_repeats({"1": 3, "4": 2}):
            self._encode(out, {"views": views, "vae.store": "uint8", "image.flip": True})

    def _masks(self, out):
        mask = {"file": "mask.png", "store": "weights"}
        views = {"mask": mask, "large": mask | {"size": 64}, "wide": mask | {"size": 48, "buckets": ["48x48", "64x32"]}}
        self._encode(out, {"views": views, "vae.latent": "moments", "vae.input_range": "unit"})

    def _captions(self, out):
        self._encode(out, self._text | {"source.captions": ["caption", "long"]})

    def _uint8(self, out):
        self._encode(out, {"vae.store": "uint8", "image.flip": True, "shard_bytes": 20_000})

    def _trimmed(self, out):
        model = models.save(self.root / "t5", models.t5(), models.t5_tokenizer())
        text = {"model": str(model), "max_length": 24, "padding": "trim", "outputs": ["tokens", "hidden"]}
        self._encode(out, {"text.t": text})

    def _packed(self, out, store):
        text = {"text.t.store": store, "text.t.padding": "trim", "source.captions": ["caption", "long"]}
        vision = models.encoder_fields("dino", self.root / "dino") | {"vision.v.store": store, "image.flip": True}
        self._encode(out, self._text | text | vision)

    def _int8(self, out):
        self._packed(out, "int8")

    def _bfloat16(self, out):
        self._packed(out, "bfloat16")

    def _scores(self, out):
        nsfw = {"model": str(models.classifier(self.root / "classifier")), "label": "nsfw"}
        fit, views = (
            str(models.siglip_with_processor(self.root / "siglip")),
            {"r": {"file": "rare.png", "optional": True}},
        )
        self._encode(out, {"views": views, "scorers": {"nsfw": nsfw, "r_nsfw": nsfw | {"view": "r"}, "fit": fit}})

    def _generated(self, out):
        with contextlib.closing(chats.Mock()) as server:
            server.rule = lambda request: completion("" if request.prompt.endswith("3") else f"On {request.prompt}.")
            self._encode(out, self._text | server.fields("described", prompt="{name}"))

    @functools.cached_property
    def _videos(self):
        """Two videos that give three clips each, a short one, and two pictures. A control is a video or a picture."""
        files = {}
        for n, frames in enumerate([24, 1, 6, 24, 1]):
            size = (64, 48) if n < 3 else (48, 64)
            files |= {f"{n}.mp4": videos.mp4(n, frames, size)} if frames > 1 else {f"{n}.jpg": kit.jpeg(n, size)}
            files |= (
                {f"{n}.depth.mp4": videos.mp4(-n, frames, size)}
                if frames > 6
                else {f"{n}.depth.png": kit.saved(kit.picture(9 + n, size), "PNG")}
            )
            files[f"{n}.txt"] = f"id {n}"
        for name, data in files.items():
            kit.write(self.root / "videos" / name, data)
        return self.root / "videos"

    def _encode_videos(self, out, fields):
        video = {"video": {"frames": [5, 9], "fps": 16, "clips": "chunk"}, "image.buckets": ["32x16", "16x32"]}
        vae = {"vae.model": video_vaes.saved("wan 2.1", self.root / "wan"), "source.image": None}
        self._encode(out, vae | video | fields, self._videos)

    def _video(self, out):
        self._encode_videos(out, self._text | {"measure": True, "source.ignore": ["*.depth.*"]})

    def _video_controls(self, out):
        self._encode_videos(out, {"views.depth.file": "{name}.depth.*", "vae.store": "uint8", "image.flip": True})

    def _groups(self, out):
        self._plain(out)
        move_into_group(out, "text", ["t_hidden", "t_pooled", "txt"])
        move_into_group(out, "labels", ["cls"])

    def _merged(self, out):
        """Both inputs have the same KEYs."""
        wdsprep.remix([self._made("plain"), self._made("groups")], out, shuffle=1, shard_samples=8, quiet=True)

    def _split(self, out):
        wdsprep.remix(self._made("plain"), out, split={"val": 3, "test": 2}, quiet=True)

    def _views_split(self, out):
        wdsprep.remix(self._made("views"), out, split={"val": 3}, quiet=True)


def sides(folder):
    """The names of a split's subfolders, with train first, or else one empty name."""
    if (folder / "manifest.json").exists():
        return [""]
    return sorted((path.parent.name for path in folder.glob("*/manifest.json")), key=lambda x: (x != "train", x))


def stored(folder):
    """One dataset's samples, with its groups of columns joined in."""
    samples = kit.samples(folder)
    for group in folder.glob("columns/*"):
        for sample, more in zip(samples, kit.samples(group), strict=True):
            assert sample["key"] == more["key"]
            sample |= more
    return samples


def from_blocks(stored, width):
    return stored[..., :width] * stored[..., width:].copy().view("<f2").repeat(32, -1)[..., :width]


def decoded(sample):
    """As the manual says: uint8 latents are scaled by their ranges, states are unpacked, and channels come first."""
    values = {name: x.transpose(2, 0, 1) if name.endswith(("png", "jpg")) else x for name, x in sample.items()}
    for name in [name for name in sample if name.endswith("_range")]:
        codes = name.removesuffix("_range")
        low, high = (np.expand_dims(x, tuple(range(1, sample[codes].ndim))) for x in values.pop(name).T)
        fraction = values[codes] / np.float32(255)
        values[codes] = low * (1 - fraction) + high * fraction
    for name, value in sample.items():
        if getattr(value, "dtype", None) == np.int8:
            values[name] = from_blocks(value, value.shape[-1] - 2 * -(-value.shape[-1] // 34))
        elif getattr(value, "dtype", None) == np.uint16:
            values[name] = torch.from_numpy(value).view(torch.bfloat16).float().numpy()
    return values
