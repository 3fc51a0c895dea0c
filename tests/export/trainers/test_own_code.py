"""Each trainer parses the printed arguments, batches our export, and caches the same photos with its own code.

It runs in an environment of its own, from the checkout that MUSUBI_TUNER or SD_SCRIPTS names. The photos need a crop
but no resize, so that both sides encode the same pixels.
"""

import contextlib
import io
import json
import os
import pickle
import shlex
import subprocess
from pathlib import Path

import diffusers as df
import kit
import models
import numpy as np
import pipelines
import pytest
import single_files
import torch
import videos
from truth import published_form

import wdsprep
from wdsprep import commands
from wdsprep.dataset.keys import seed_of
from wdsprep.dataset.noise import latent_noise

pytestmark = [pytest.mark.slow, pytest.mark.truth]
PYTHON = kit.ROOT / ".venv/trainers/bin/python"
OUT = """it's a "cache" \\u0041 \\ #1 $HOME, é猫 = {x}"""
CAPTIONS = ["a cat", 'A sign that says "OPEN"! It’s 猫 &amp; more', "a red fox, " * 300 + "and no more"]

# By family: its name as a model, which tells its version, and its recipe's fields.
MEAN, CONTROL = {"vae.latent": "mean"}, {"views.control.file": "control/{name}.png"}
# The text encoder of the Qwen editors sees 384 x 384 pixels there, so the photos have that size.
AT_384 = CONTROL | {"image.size": 384}
CLIPS = MEAN | {"video.frames": [5, 9]}
MUSUBI = {
    "Qwen-Image": ("qwen", MEAN | {"prompt.options.max_sequence_length": 1024}),
    "Qwen-Image-Edit": ("edit", AT_384),
    "Qwen-Image-Edit Plus": ("edit-2511", AT_384),
    "Z-Image": ("z", {"vae.latent": "moments"}),
    "FLUX.2": ("dev", CONTROL),
    "FLUX.2 Klein": ("klein-base-4b", {}),
    "FLUX.1 Kontext": ("kontext", CONTROL | {"vae.latent": "sample"}),
    "Krea 2": ("krea", MEAN),
    "Wan": ("t2v-1.3b", MEAN),
    "Wan, with clips": ("t2v-1.3b", CLIPS),
    "Wan I2V, with clips": ("i2v", CLIPS | {"first_hidden.resize": "original", "first_hidden.store": "float32"}),
    "Wan 2.2 A14B I2V, with clips": ("i2v", CLIPS | {"vae.latent": "moments"}),
}
MASKED = {"image.flip": True, "views.mask.store": "weights"}
SD_SCRIPTS = {
    "SD 1.5": ("sd", MASKED),
    "SDXL": ("sdxl", MASKED),
    "SD3": ("sd3", MASKED | {"vae.latent": "moments"}),
    "FLUX.1": ("flux", MASKED | {"prompt.options.max_sequence_length": 256}),
    "Lumina 2": ("lumina", MASKED | {"prompt.options.system_prompt": "-It's $(a) `test`"}),
}
# sd-scripts wants these in the file, and trains without them.
UNUSED = {"clip_l_attn_mask", "clip_g_attn_mask", "t5_attn_mask", "input_ids"}


def parts_that_the_trainer_can_load(family):
    """The VAEs' original code has 32 groups, and the trainers go by the layers of the published models."""
    torch.manual_seed(0)
    groups = {"norm_num_groups": 32}
    if family in ("FLUX.1", "FLUX.1 Kontext", "SD3", "Lumina 2"):
        factors = {"scaling_factor": 0.4, "shift_factor": 0.2, "use_quant_conv": False, "use_post_quant_conv": False}
        return {"vae": kit.small_vae((32,) * 4, **groups, **factors)}
    if family.startswith("FLUX.2"):
        vae = df.AutoencoderKLFlux2(block_out_channels=(32,) * 4, layers_per_block=1, latent_channels=2, **groups)
        vae.bn.running_mean, vae.bn.running_var = torch.linspace(-1, 1, 8), torch.linspace(0.001, 3, 8)
        return {"vae": vae}
    if family.startswith("Wan"):
        statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.6], "latents_std": [1.5, 0.7, 2.0, 0.9]}
        return {"vae": df.AutoencoderKLWan(base_dim=4, z_dim=4, **statistics)}
    if family == "SDXL":
        return {"text_encoder": models.clip_text(num_hidden_layers=12, bos_token_id=0, eos_token_id=2)}
    return {}


def save_pipeline(folder, family):
    pipeline = pipelines.build(family, **parts_that_the_trainer_can_load(family))
    pipeline.save_pretrained(folder)
    published_form.restate_pipeline(folder, family)
    if "block_out_channels" in pipeline.vae.config:
        single_files.write(folder.parent / "original_vae.safetensors", single_files.vae_tensors(pipeline.vae))


def write_photos(folder, format, fields):
    sizes = [(72, 64), (64, 70), (128, 32) if format == "musubi" else (64, 64)]
    sizes, lines = [(384, 384)] * 2 if fields is AT_384 else sizes, []
    for n, size in enumerate(sizes):
        photo = kit.picture(n, size)
        if format == "sd-scripts":
            photo.putalpha(kit.picture(n + 20, size).convert("L"))
        kit.write_files(folder, {f"{n}.png": kit.saved(photo, "PNG"), f"{n}.txt": CAPTIONS[n]})
        line = {"image_path": str(folder / f"{n}.png"), "caption": CAPTIONS[n]}
        if CONTROL.items() <= fields.items():
            control = kit.write(folder / f"control/{n}.png", kit.saved(kit.picture(n + 10, size), "PNG"))
            line["control_path"] = str(control)
        lines.append(json.dumps(line))
    return kit.write(folder.parent / "photos.jsonl", "\n".join(lines))


def write_videos(folder):
    """Without loss, so that both sides decode the same pixels. Each has a few frames too many."""
    lines = []
    for n, (frames, size) in enumerate([(11, (72, 64)), (10, (64, 70)), (6, (128, 32))]):
        video = videos.encoded(videos.scene(n, frames, size), format="matroska", codec="ffv1", pix_fmt="bgr0")
        kit.write_files(folder, {f"clip{n}.mkv": video, f"clip{n}.txt": CAPTIONS[n]})
        lines.append(json.dumps({"video_path": str(folder / f"clip{n}.mkv"), "caption": CAPTIONS[n]}))
    return kit.write(folder.parent / "videos.jsonl", "\n".join(lines))


def job_for(root, format, family, name, own):
    family = family.removesuffix(", with clips")
    save_pipeline(root / name, family)
    clips = {"videos": write_videos(root / "photos")} if "video.frames" in own else {}
    listing = write_photos(root / "photos", format, own)
    fields = {"model": root / name, "image.size": 64, "image.buckets.step": 32} | own
    wdsprep.prepare(root / "photos", root / "data", set=fields, device="cpu", precision="fp32", threads=1, quiet=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert commands.run(["export", str(root / "data"), "--format", format, "--out", str(root / OUT)]) == 0
    (command,) = [line for line in printed.getvalue().splitlines() if line.startswith("accelerate launch ")]
    job = {"pipeline": root / name, "listing": listing, "photos": root / "photos"} | clips
    facts = {"size": fields["image.size"], "draws": format == "sd-scripts" or family == "FLUX.1 Kontext"}
    return {name: str(path) for name, path in job.items()} | facts | {"command": shlex.split(command)[2:]}


def run_trainer(root, format, families, variable, program):
    if not (os.environ.get(variable) and PYTHON.exists()):
        pytest.skip(f"needs `make test-trainers`, with a checkout of the trainer in {variable}")
    checkout = Path(os.environ[variable]).resolve()
    jobs = {family: job_for(root / family, format, family, *own) for family, own in families.items()}
    assert all((checkout / job["command"][0]).exists() for job in jobs.values())
    arguments = Path(__file__).with_name(program), kit.write(root / "job", json.dumps(jobs)), root / "results"
    environment = os.environ | {"PYTHONPATH": f"{checkout}:{checkout}/src", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([PYTHON, *arguments], env=environment, capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    return root, pickle.loads((root / "results").read_bytes())


@pytest.fixture(scope="module")
def musubi(tmp_path_factory):
    return run_trainer(tmp_path_factory.mktemp("musubi"), "musubi", MUSUBI, "MUSUBI_TUNER", "in_musubi.py")


@pytest.fixture(scope="module")
def sd_scripts(tmp_path_factory):
    return run_trainer(tmp_path_factory.mktemp("sd"), "sd-scripts", SD_SCRIPTS, "SD_SCRIPTS", "in_sd_scripts.py")


def as_trained_on(name, tensors):
    if name == "alpha_masks":  # the loss takes the mean of each latent cell
        return tensors[name].reshape(len(tensors[name]) // 8, 8, -1, 8).mean((1, 3))
    if name == "hidden_state":
        return tensors[name] * tensors["attention_mask"][:, None]
    return tensors[name]


def compare(root, results, family, record_property):
    """The trainer has cached twice, with noise of 0 and of 1. That tells what it would draw with our noise."""
    assert not isinstance(results[family], str), results[family]
    batches, by_itself = results[family]
    assert max(map(len, batches)) == 2
    ours, at_0, at_1 = (dict(item for batch in each for item in batch) for each in (batches, *by_itself))
    photos = {x["key"]: Path(x["json"]["source_key"]).stem for x in kit.samples(root / family / "data")}
    assert len(ours) == len(at_0) >= len(photos)
    distances = {}
    for stem, tensors in ours.items():
        key, _, flip = stem.partition("-")
        zero, one = (each[stem.replace(key, photos[key])] for each in (at_0, at_1))
        assert {name: x.shape for name, x in tensors.items()} == {name: x.shape for name, x in zero.items()}
        for name in tensors.keys() - UNUSED:
            expected = as_trained_on(name, zero)
            if name.startswith("latents"):
                view = "control" if "control" in name else "image"
                noise = latent_noise((0, *seed_of(key)), view, bool(flip), expected.shape)
                expected = expected + (one[name] - expected) * noise
            actual = as_trained_on(name, tensors)
            distances[stem, name] = 0.0 if np.array_equal(actual, expected) else float(kit.distance(actual, expected))
    record_property("distance", max(distances.values()))
    assert {name: x for name, x in distances.items() if not x < 1e-3} == {}


@pytest.mark.parametrize("family", MUSUBI)
def test_musubi_tuner(musubi, family, record_property):
    compare(*musubi, family, record_property)


@pytest.mark.parametrize("family", SD_SCRIPTS)
def test_sd_scripts(sd_scripts, family, record_property):
    compare(*sd_scripts, family, record_property)
