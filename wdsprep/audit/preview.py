"""Chooses the samples of a preview, and gathers each one's crop, decoded latent, views and captions."""

import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.audit.originals import find_originals
from wdsprep.audit.sheet import Card
from wdsprep.audit.state import State
from wdsprep.dataset.columns import LABEL, RECORD, Column, Role, with_role
from wdsprep.dataset.reader import Place, Reader
from wdsprep.encoders.vae.decode import decode_latents
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.media.images.geometry import chance_of, choose_crop
from wdsprep.media.images.resize import cut_pixels
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import MAIN
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_shape


def _source_crops(
    state: State, places: Sequence[Place], options: Options, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """By key: each original that can be found, cut as its record says."""
    records, crops = dict(state.reader.sample(*place, [RECORD.name]) for place in places), {}
    try:
        for key, decoded in find_originals(state, places, options):
            spec, size = ImageSpec.model_validate(state.manifest.recipe["image"]), decoded.header.size
            chance = chance_of(spec, size, records[key][RECORD.name]["crop_top_left"])
            crops[key] = cut_pixels(decoded, choose_crop(spec, size, chance), spec, exact=True)
    except (UsageError, SourceError, OSError) as error:
        warn(f"showing the latents alone: {describe(error)}")
        return crops
    if not crops:
        warn("showing the latents alone: their sources are not where they were; name them with --source")
    return crops


def kept_images(reader: Reader) -> list[str]:
    return [column.name for column in with_role(reader.columns.values(), Role.IMAGE) if column.view in (None, MAIN)]


def latent_decoder(state: State, options: Options, trusted: bool) -> Callable[[np.ndarray], np.ndarray]:
    """From a stored latent to uint8 [H, W, 3]."""
    device, document = Hardware.detect(options).device, state.manifest.as_json()

    def decode(stored: np.ndarray) -> np.ndarray:
        pixels = decode_latents(torch.from_numpy(stored).to(device), document, trust_remote_code=trusted)
        return pixels.permute(1, 2, 0).cpu().numpy()

    return decode


def any_places(reader: Reader, count: int, seed: int) -> list[Place]:
    """The shard and row of the first samples of a few shards, taking turns."""
    shards = random.Random(seed).sample(range(len(reader.shards)), min(count, len(reader.shards)))
    places = [(shard, row) for shard in shards for row in range(min(count, reader.shards[shard].samples))]
    return sorted(places, key=lambda place: place[::-1])


def _captions(sample: Mapping[str, Any], columns: Sequence[Column], classes: Sequence[str]) -> list[str]:
    """A sample that has no first caption shows its class there."""
    captions, label = [sample[column.name] for column in columns] or [""], int(sample.get(LABEL.name, -1))
    if not captions[0] and label >= 0:
        captions[0] = classes[label] if label < len(classes) else f"class {label}"
    return captions


def _view_columns(columns: Iterable[Column]) -> list[Column]:
    """The column that shows each view. A latent goes before a kept image, since it is what a model trains on."""
    shown: dict[str | None, Column] = {}
    for column in with_role(columns, Role.LATENT, Role.WEIGHTS, Role.IMAGE):
        is_first_choice = column.view not in shown or column.role is Role.LATENT
        if column.view != MAIN and not column.mirrors and is_first_choice:
            shown[column.view] = column
    return list(shown.values())


def _as_picture(column: Column, value: np.ndarray, decode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """uint8 [H, W, 3]."""
    if column.role is Role.LATENT:
        return decode(value)
    if column.role is Role.WEIGHTS:
        stride = column.settings["stride"]
        value = (value.astype(np.float32) * 255).round().astype(np.uint8)
        value = value.repeat(3, 0).repeat(stride, 1).repeat(stride, 2)
    return value.transpose(1, 2, 0)


def make_cards(
    state: State,
    count: int,
    options: Options,
    trusted: bool,
    seed: int,
    warn: Callable[[str], None],
) -> list[Card]:
    reader, manifest, latent = state.reader, state.manifest, state.manifest.latent
    if not latent or not reader.shards:
        raise UsageError(f"{reader.url} holds no latents to preview")
    kept = [column.name for column in with_role(reader.columns.values(), Role.IMAGE) if column.view == latent.view]
    places = any_places(reader, count, seed)[:count]
    crops = {} if kept else _source_crops(state, places, options, warn)

    decode = latent_decoder(state, options, trusted)
    columns = reader.columns.values()
    views, captions = _view_columns(columns), with_role(columns, Role.CAPTION)
    names = [*kept, *(column.name for column in [latent, *views, *captions, *with_role(columns, Role.LABEL)])]
    cards = []
    for shard, row in sorted(places):
        key, sample = reader.sample(shard, row, names)
        source = crops.get(key)
        if kept:
            source = sample[kept[0]].transpose(1, 2, 0)
        pictures = {str(x.view): _as_picture(x, sample[x.name], decode) if x.name in sample else None for x in views}
        texts = _captions(sample, captions, manifest.classes)
        cards.append(Card(key, texts, source, decode(sample[latent.name]), pictures))
    return cards


def title_of(state: State) -> str:
    latent = state.manifest.latent
    assert latent and latent.encoder
    model = state.manifest.models[latent.encoder]["model"]
    if model.startswith("/"):
        model = os.path.basename(model)
    if None in latent.shape:
        return f"{model}: {latent.shape[0]} channels, {latent.dtype}, in buckets"
    return f"{model}: {describe_shape(latent.shape)}, {latent.dtype}"
