"""What the manual's examples take for granted: a reader's files, and the models that they name."""

import functools
import json
import re
import shutil

import kit
import models
import numpy as np
import pipelines
import servers
import transformers as tf
import videos

import wdsprep

COUNT, SIZE, WIDE = 4, (640, 480), (208, 120)
URLS = [f"https://photos.example/{n}.jpg" for n in range(8 * COUNT)]  # only ever metadata


def _captioned(encoding="utf-8", caption="A cat on a sofa."):
    files = {f"{n}.jpg": kit.jpeg(n, SIZE) for n in range(COUNT)}
    return files | {f"{n}.txt": caption.encode(encoding) for n in range(COUNT)}


def _pets():
    return {f"{kind}/{name}": data for kind in ("cat", "dog") for name, data in _captioned().items()}


def _edits():
    files = {f"{n}.target.png": kit.saved(kit.picture(n, SIZE), "PNG") for n in range(COUNT)}
    files |= {f"{n}.source.png": kit.saved(kit.picture(n + COUNT, (320, 240)), "PNG") for n in range(COUNT)}
    return files | {f"{n}.txt": "make it winter" for n in range(COUNT)}


def _subject():
    masks = {f"{n}-masklabel.png": kit.saved(kit.picture(n, SIZE).convert("L"), "PNG") for n in range(COUNT)}
    return masks | {f"{n}.jpg": kit.jpeg(n, SIZE) for n in range(COUNT)}


def _described():
    rows = "".join(f"{n}.jpg,A cat.,A tabby cat sleeps on sofa number {n}.\n" for n in range(COUNT))
    return {f"{n}.jpg": kit.jpeg(n, SIZE) for n in range(COUNT)} | {"metadata.csv": "file_name,short,long\n" + rows}


def _tars():
    def members(n):
        metadata = {"url": URLS[n], "aesthetic": 4 + n % 3, "language": "en"}
        return {f"{n}.jpg": kit.jpeg(n, (320, 256)), f"{n}.txt": f"photo {n}", f"{n}.json": json.dumps(metadata)}

    shares = [range(start, start + COUNT) for start in range(0, len(URLS), COUNT)]
    tars = [[member for n in share for member in members(n).items()] for share in shares]
    return {f"{number:05d}.tar": kit.tar_bytes(tar) for number, tar in enumerate(tars)}


def _videos():
    """One has two shots, one has another rate, and one is too short."""
    shots = np.concatenate([videos.scene(0, 35, WIDE, speed=2), videos.scene(1, 18, WIDE)])
    films = {"surf": videos.encoded(shots), "tide": videos.mp4(2, 40, WIDE, fps=30), "blink": videos.mp4(3, 8, WIDE)}
    return {f"{name}.mp4": data for name, data in films.items()} | {f"{name}.txt": name for name in films}


def _lectures():
    rows = "file_name,text,start_time,end_time\na.mp4,A greeting.,0:00:01.000,0:00:02.250\n"
    return {"a.mp4": videos.mp4(0, 64, WIDE), "metadata.csv": rows}


def _guided():
    return {"a.mp4": videos.mp4(0, 17, WIDE), "a.txt": "A wave.", "depth/a.mp4": videos.mp4(1, 17, WIDE)}


def _folder(files):
    return lambda path, site: kit.write_files(path, files())


def _url_list(path, site):
    urls = [site.add(f"{n}.jpg", kit.jpeg(n, SIZE)) for n in range(COUNT)]
    kit.write(path, kit.parquet_bytes({"URL": urls, "TEXT": kit.numbered(range(COUNT))}))


def _captions_by_url(path, site):
    kit.write(path, kit.parquet_bytes({"url": URLS, "short": ["a cat"] * len(URLS), "long": URLS}))


def _dataset(path, site):
    source = kit.write_files(path.with_name(f"source-of-{path.name}"), _tars())
    wdsprep.prepare(source, path, set={"model": "Qwen/Qwen-Image", "image.size": 64}, quiet=True)


# By the name that an example gives it: a function that makes it, given its path and a web server.
INPUTS = {
    "photos": _folder(_captioned),
    "chinese-photos": _folder(functools.partial(_captioned, "gbk", "一只猫坐在窗台上")),
    "pets": _folder(_pets),
    "imagenet/train": _folder(_pets),
    "edits": _folder(_edits),
    "subject": _folder(_subject),
    "described": _folder(_described),
    "videos": _folder(_videos),
    "lectures": _folder(_lectures),
    "guided": _folder(_guided),
    "data": _folder(_tars),
    "list.parquet": _url_list,
    "captions.parquet": _captions_by_url,
    "latents": _dataset,
    "takedown.txt": lambda path, site: kit.write(path, f"{URLS[3]}\n"),
    "scripts": lambda path, site: path.symlink_to(kit.ROOT / "scripts"),
    "examples": lambda path, site: path.symlink_to(kit.ROOT / "examples"),
}


def _quick_vae(path):
    """With attention or 3-D convolutions, even a small VAE takes seconds for an image of 1024 px."""
    shutil.rmtree(path, ignore_errors=True)
    kit.small_vae((4, 4, 4, 4), mid_block_add_attention=False, norm_num_groups=1).save_pretrained(path)


def _pipeline(family):
    return lambda path: _quick_vae(pipelines.saved(path, family) / "vae")


def _dinov2(path):
    models.save(path, tf.Dinov2Model(tf.Dinov2Config(**models.TINY, image_size=56, patch_size=14)))


# By its name on the Hub: a function that saves a small model with random weights in its place.
MODELS = {
    "stable-diffusion-v1-5/stable-diffusion-v1-5": _pipeline("SD 1.5"),
    "Qwen/Qwen-Image": _pipeline("Qwen-Image"),
    "Qwen/Qwen-Image-Edit": _pipeline("Qwen-Image-Edit"),
    "black-forest-labs/FLUX.1-dev": _pipeline("FLUX.1"),
    "black-forest-labs/FLUX.1-Kontext-dev": _pipeline("FLUX.1 Kontext"),
    "black-forest-labs/FLUX.2-dev": _pipeline("FLUX.2"),
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": functools.partial(pipelines.saved, family="Wan"),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": functools.partial(pipelines.saved, family="Wan I2V"),
    "stabilityai/sd-vae-ft-mse": _quick_vae,
    "google-t5/t5-small": lambda path: models.save(path, models.t5(), models.t5_tokenizer()),
    "Falconsai/nsfw_image_detection": models.classifier,
    "google/vit-base-patch16-224": functools.partial(models.classifier, labels=["tench", "tabby, tabby cat"]),
    "google/siglip-base-patch16-224": models.siglip_with_processor,
    "Qwen/Qwen3-VL-8B-Instruct": models.captioner,
    "facebook/dinov2-small": _dinov2,
    "facebook/dinov2-base": _dinov2,
}


def files_of(folder):
    return {str(name): data for name, data in kit.snapshot(folder).items()}


class ModelHub(servers.Hub):
    """Serves several repositories, as commits of the tests' one."""

    def __init__(self, repositories):
        super().__init__()
        self._heads = {name: self.commit(files) for name, files in repositories.items()}

    def answer(self, request, path, query):
        for name, head in self._heads.items():
            if f"{name}/" in path:
                path = re.sub(r"/main\b", f"/{head}", path.replace(name, "own/name"), count=1)
                break
        return super().answer(request, path, query)
