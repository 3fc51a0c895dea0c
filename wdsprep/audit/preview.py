"""Gathers the pictures of a preview: each sample's crop or original, its decoded latent, and its views."""

import math
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from PIL import Image

from wdsprep.audit.labels import label_of
from wdsprep.audit.originals import find_originals
from wdsprep.audit.sheet import NO_SOURCE, TILE, Card, Picture
from wdsprep.audit.state import State
from wdsprep.dataset.codecs.members import decode_sample, with_ranges
from wdsprep.dataset.columns import RECORD, Column, Role, with_role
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


def originals(
    state: State, places: Sequence[Place], options: Options, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """By key: a thumbnail of each whole original that can be found."""
    found = {}
    try:
        for key, decoded in find_originals(state, places, options):
            image = Image.fromarray(decoded.region())
            image.thumbnail((TILE, TILE), Image.Resampling.LANCZOS)
            found[key] = np.asarray(image)
    except (UsageError, SourceError, OSError) as error:
        warn(f"showing only what the dataset itself holds: {describe(error)}")
    return found


def kept_image(reader: Reader) -> Column | None:
    return next((x for x in with_role(reader.columns.values(), Role.IMAGE) if x.view in (None, MAIN)), None)


def latent_decoder(state: State, options: Options, trusted: bool) -> Callable[[np.ndarray], np.ndarray]:
    """From a stored latent to uint8 [H, W, 3], or [T, H, W, 3] in a video dataset."""
    device, document = Hardware.detect(options).device, state.manifest.as_json()

    def decode(stored: np.ndarray) -> np.ndarray:
        pixels = decode_latents(torch.from_numpy(stored).to(device), document, trust_remote_code=trusted)
        return pixels.movedim(-3, -1).cpu().numpy()

    return decode


def view_columns(columns: Iterable[Column]) -> list[Column]:
    """The column that shows each view. A latent goes before a kept image, since it is what a model trains on."""
    shown: dict[str | None, Column] = {}
    for column in with_role(columns, Role.LATENT, Role.WEIGHTS, Role.IMAGE):
        is_first_choice = column.view not in shown or column.role is Role.LATENT
        if column.view != MAIN and not column.mirrors and is_first_choice:
            shown[column.view] = column
    return list(shown.values())


def stored_picture(
    reader: Reader, place: Place, column: Column, decode: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """uint8 [H, W, 3]. None if the sample lacks that view, or has no value in that column."""
    _, members = reader.read(*place, names := with_ranges([column.name], reader.columns))
    if not all(members):
        return None
    value = decode_sample(dict(zip(names, members, strict=True)), reader.columns)[column.name]
    if column.role is Role.LATENT:
        return decode(value)
    if column.role is Role.WEIGHTS:
        stride = column.settings["stride"]
        value = (value.astype(np.float32) * 255).round().astype(np.uint8)
        value = value.repeat(3, 0).repeat(stride, 1).repeat(stride, 2)
    return value.transpose(1, 2, 0)


def _psnr(source: np.ndarray | None, decoded: np.ndarray | None) -> float | None:
    if source is None or decoded is None or source.shape != decoded.shape:  # an RAE decodes to a size of its own
        return None
    return 10 * math.log10(255**2 / max(float(np.mean((source.astype(float) - decoded) ** 2)), 1e-10))


def _shown(pixels: np.ndarray | None, column: Column) -> Picture:
    if pixels is None:
        return Picture(
            None, str(column.view), "the sample has no such view" if column.optional else "no value is stored"
        )
    return Picture(pixels, f"{column.view}   {pixels.shape[1]} x {pixels.shape[0]}")


def make_cards(
    state: State, places: Sequence[Place], options: Options, trusted: bool, warn: Callable[[str], None]
) -> list[Card]:
    reader, latent, kept = state.reader, state.manifest.latent, kept_image(state.reader)
    find_sources = _source_crops if latent else originals
    sources, decode = (
        {} if kept else find_sources(state, places, options, warn),
        latent_decoder(state, options, trusted),
    )
    cards = []
    for place in places:
        label, psnr = label_of(reader, place), None
        source = stored_picture(reader, place, kept, decode) if kept else sources.get(label.key)
        pictures = [Picture(source, "", NO_SOURCE)]
        if latent:
            decoded = stored_picture(reader, place, latent, decode)
            psnr, shown = _psnr(source, decoded), _shown(decoded, latent)
            note = shown.note.removeprefix(MAIN).strip() + ("" if psnr is None else f"   PSNR {psnr:.1f} dB")
            pictures.append(shown._replace(note=note))
        pictures += [_shown(stored_picture(reader, place, x, decode), x) for x in view_columns(reader.columns.values())]
        cards.append(Card(label, pictures, psnr))
    return cards


def legend_of(state: State) -> str:
    parts = ["the source's crop", "the stored latent, decoded"] if state.manifest.latent else ["the picture"]
    if view_columns(state.manifest.columns.values()):
        parts.append("each view as it is stored")
    return f"From the left: {'; '.join(parts)}." if len(parts) > 1 else ""


def title_of(state: State) -> str:
    latent = state.manifest.latent
    if not (latent and latent.encoder):
        return state.reader.url
    model = state.manifest.models[latent.encoder]["model"]
    if model.startswith("/"):
        model = os.path.basename(model)
    if None in latent.shape:
        return f"{model}: {latent.shape[0]} channels, {latent.dtype}, in buckets"
    return f"{model}: {describe_shape(latent.shape)}, {latent.dtype}"
