"""Reads what a dataset holds for training: a manifest says which columns there are, and what each is for."""

import re
from typing import Any

import torch

import wdsprep

Batch = dict[str, Any]
Manifest = dict[str, Any]


def family_of(manifest: Manifest) -> str:
    if "prompt" not in manifest["models"] or "latent" not in manifest["columns"]:
        raise ValueError("the dataset lacks a pipeline's latents or its text; make it with `wdsprep encode --model`")
    return manifest["models"]["prompt"]["family"]


def control_columns(manifest: Manifest) -> list[str]:
    """In the order in which the pipeline takes them: control, control2 and so on, and then any other names."""
    family, text = family_of(manifest), manifest["columns"]["prompt_hidden"]
    if "view" in text:  # the text encoder has seen them
        return [f"{view}_latent" for view in text.get("views", [text["view"]])]
    views, by_file = manifest["recipe"]["views"], dict[str, str]()
    numbers = {view: int(match[1] or 0) for view in views if (match := re.fullmatch(r"control(\d*)", view))}
    for view in sorted(views, key=lambda view: numbers.get(view, torch.inf)):
        shows_another_picture = views[view]["file"] not in (None, manifest["recipe"]["source"]["image"])
        if shows_another_picture and f"{view}_latent" in manifest["columns"] and "mask" not in view.split("_"):
            by_file.setdefault(views[view]["file"], f"{view}_latent")
    if family == "FLUX.1 Kontext":
        return list(by_file.values())[:1]
    return list(by_file.values()) if family in ("FLUX.2", "FLUX.2 Klein") else []


def mask_columns(manifest: Manifest) -> list[str]:
    """The loss masks that have the size of `latent`."""
    views, size = manifest["recipe"]["views"], manifest["recipe"]["image"]["size"]
    masks = {name: views[x["view"]] for name, x in manifest["columns"].items() if x["role"] == "weights"}
    return [name for name, view in masks.items() if view["size"] in (None, size)]


def size_views(manifest: Manifest) -> list[str]:
    """The views that show the main image in other sizes. What saw the controls or a first frame suits only one."""
    views, columns = manifest["recipe"]["views"], manifest["columns"]
    if "view" in columns["prompt_hidden"] or "first_latent" in columns:
        return []
    return [name for name, view in views.items() if view["size"] and not view["file"] and f"{name}_latent" in columns]


def open_loader(path: str, batch_size: int, **options: Any) -> wdsprep.Loader:
    """It uses all that the dataset has stored for variety: sizes, mirror images, fresh latents and captions."""
    manifest = wdsprep.Dataset(path).manifest
    columns, controls, sizes = manifest["columns"], control_columns(manifest), size_views(manifest)
    texts = [name for name in columns if re.fullmatch(r"prompt2?_(hidden|pooled|mask|image_mask)", name)]
    of_first_frame = [name for name in ("first_latent", "first_hidden") if name in columns]
    captions = 1 + max(column.get("caption") or 0 for column in columns.values())
    return wdsprep.Loader(
        path,
        batch_size,
        columns=["latent", "json", *texts, *of_first_frame, *controls, *mask_columns(manifest)],
        view=[None, *sizes] if sizes else None,
        pad="longest",
        flip="latent_flip" in columns,
        draw=columns["latent"]["content"] == "moments",
        caption_weights=[1] * captions if captions > 1 else None,
        **options,
    )


def on_device(batch: Batch, manifest: Manifest, device: torch.device | str, dtype: torch.dtype) -> Batch:
    """Floats get the denoiser's `dtype`.

    It adds `controls` (a list of latents), `weights` (the loss mask) and `size` (the height and the width in pixels).
    """

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(each) for each in value]
        if isinstance(value, torch.Tensor):
            return value.to(device, dtype if value.is_floating_point() else value.dtype)
        return value

    weights = torch.ones((), device=device)
    for name in mask_columns(manifest):
        weights = weights * batch[name].to(device, torch.float32)
    rates = {"fps": batch["fps"].to(device, torch.float32)} if "fps" in batch else {}  # bf16 would round them
    batch = {name: moved(value) for name, value in batch.items()} | rates
    controls = [batch[name] for name in control_columns(manifest) if name in batch]
    size = [cells * manifest["columns"]["latent"]["stride"] for cells in batch["latent"].shape[-2:]]
    return batch | {"controls": controls, "weights": weights, "size": size}
