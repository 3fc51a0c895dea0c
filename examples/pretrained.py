"""Loads the denoiser and the scheduler of the pipeline that a dataset was made for. No other part is needed."""

import os
import posixpath
import re
from typing import Any, NamedTuple

import diffusers
import safetensors
import torch
from batches import Manifest
from noising import AddNoise, noising_for


class Pretrained(NamedTuple):
    denoiser: Any
    prefix: str  # what `load_lora_weights` calls the denoiser
    add_noise: AddNoise


def _marks_in(file: str) -> dict[str, Any]:
    """A single file has no scheduler's config. One that predicts the velocity says so with an empty tensor."""
    if not file.endswith(".safetensors"):
        return {}
    with safetensors.safe_open(file, "pt") as opened:
        names = set(opened.keys())
    if "v_pred" not in names:
        return {}
    return {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in names}


def load(manifest: Manifest, model: str | None, dtype: torch.dtype, low_noise: bool = False) -> Pretrained:
    """`model` replaces the manifest's. Wan 2.2 has two denoisers, and `low_noise` chooses the second."""
    record = manifest["models"]["prompt"]
    root, revision = "", None
    if not model:
        model, root = record["model"], record["subfolder"]
        commit = re.search(r"\b[0-9a-f]{40}\b", record["revision"].split("+")[0])  # a local folder has none
        revision = commit and commit[0]
    file, _, base = model.partition("@")  # a single file is named FILE@PIPELINE
    if not (base and os.path.isfile(file)):
        file, base = "", model
    if os.path.isabs(base) and not os.path.isdir(base):
        raise ValueError(f"there is no pipeline at {base}; say where it is with --model")

    index = diffusers.DiffusionPipeline.load_config(base, subfolder=root or None, revision=revision)
    if index["_class_name"] != record["class"]:
        raise ValueError(f"the dataset was made for a {record['class']}, and {base} is a {index['_class_name']}")
    prefix = "unet" if "unet" in index else "transformer"
    part = "transformer_2" if low_noise else prefix
    _, name = index.get(part, (None, None))
    if not name:
        raise ValueError(f"{base} has no {part}; name a pipeline that has one with --model")

    scheduler_class, denoiser_class = getattr(diffusers, index["scheduler"][1]), getattr(diffusers, name)
    scheduler = scheduler_class.from_pretrained(base, subfolder=posixpath.join(root, "scheduler"), revision=revision)
    if marks := _marks_in(file):
        scheduler = diffusers.DDPMScheduler.from_config(scheduler.config, **marks)
    boundary = index.get("boundary_ratio") or 0
    add_noise = noising_for(scheduler, (0, boundary) if low_noise else (boundary, 1))
    options = {"subfolder": posixpath.join(root, part), "torch_dtype": dtype}
    if file:
        denoiser = denoiser_class.from_single_file(file, config=base, config_revision=revision, **options)
    else:
        denoiser = denoiser_class.from_pretrained(base, revision=revision, **options)
    return Pretrained(denoiser, prefix, add_noise)
