"""Gathers the pictures of a preview: each sample's crop or original, its decoded latent, and its views."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsprep.audit.labels import label_of
from wdsprep.audit.moments import Moments, spread_over
from wdsprep.audit.originals import find_originals
from wdsprep.audit.sheet import NO_SOURCE, Card, Picture, thumbnail
from wdsprep.audit.state import State
from wdsprep.dataset.codecs.members import decode_sample, with_ranges
from wdsprep.dataset.columns import TIME, TIME_STRIDE, Column, Role, with_role
from wdsprep.dataset.reader import Place, Reader
from wdsprep.encoders.vae.decode import decode_latents
from wdsprep.errors import Rejected, SourceError, UsageError, describe
from wdsprep.media.images.decode import decode_whole, pillow_settings, read_header
from wdsprep.media.images.geometry import Crop, chance_of, choose_crop
from wdsprep.media.images.resize import cut_pixels
from wdsprep.media.video.clips import take_clip
from wdsprep.media.video.frames import Frame
from wdsprep.media.video.reading import Video
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import CLIP, MAIN, Clip, Sample, SampleFile, Size
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_shape


class Shown(NamedTuple):
    """A picture, or some frames of a clip."""

    pixels: np.ndarray  # as a sheet takes them
    in_full: np.ndarray  # the picture itself, or the frames of `spread_over` at their full size

    @classmethod
    def of(cls, frames: np.ndarray, clip: Clip | None, moments: Moments) -> "Shown":
        """From uint8 [T, H, W, 3]."""
        if len(frames) == 1 or not clip:
            return cls(frames[0], frames[0])
        return cls(np.stack([thumbnail(frames[place]) for place in moments.of(clip)]), frames[spread_over(clip)])


@dataclass(frozen=True)
class _Originals:
    """Reads each sample's main file: as a thumbnail of the whole, or cut as its record says."""

    recipe: Recipe
    moments: Moments
    is_cut: bool

    def _crop(self, record: Mapping[str, Any], size: Size) -> Crop:
        spec = self.recipe.image
        return choose_crop(spec, size, chance_of(spec, size, record["crop_top_left"]))

    def _of_picture(self, file: SampleFile, record: Mapping[str, Any]) -> Shown:
        data, spec = file.read(), self.recipe.image
        with pillow_settings():
            decoded = decode_whole(data, read_header(data, self.recipe.limits), spec)
        if self.is_cut:
            pixels = cut_pixels(decoded, self._crop(record, decoded.header.size), spec, exact=True)
        else:
            pixels = thumbnail(decoded.region())
        return Shown(pixels, pixels)

    def _of_video(self, file: SampleFile, record: Mapping[str, Any], clip: Clip) -> Shown:
        def pixels(frame: Frame) -> np.ndarray:
            if self.is_cut:
                return frame.cut(self._crop(record, video.size), self.recipe.image)
            return thumbnail(frame.whole(self.recipe.image))

        with file.open() as opened, Video(opened, self.recipe.limits) as video:
            taken = take_clip(video, clip, lambda frame: thumbnail(pixels(frame)), lambda _: spread_over(clip))
            in_full = np.stack([pixels(taken.kept[place]) for place in spread_over(clip)])
        shown = np.stack([taken.frames[place] for place in self.moments.of(clip)])
        return Shown(shown, in_full) if clip.frames > 1 else Shown(in_full[0], in_full[0])

    def __call__(self, sample: Sample) -> Shown | None:
        assert sample.earlier
        file, record = sample.images[MAIN], sample.earlier.record
        with contextlib.suppress(Rejected):
            return (
                self._of_video(file, record, Clip(**record[CLIP])) if CLIP in record else self._of_picture(file, record)
            )
        return None


def originals(
    state: State, places: Sequence[Place], options: Options, moments: Moments, is_cut: bool, warn: Callable[[str], None]
) -> dict[str, Shown]:
    """By key: each that can be found."""
    found, alone = {}, "showing the latents alone" if is_cut else "showing only what the dataset itself holds"
    try:
        read = _Originals(load_recipe(state.manifest.recipe), moments, is_cut)
        for key, shown in find_originals(state, places, options, read):
            if shown:
                found[key] = shown
    except (UsageError, SourceError, OSError) as error:
        warn(f"{alone}: {describe(error)}")
        return found
    if is_cut and not found:
        warn(f"{alone}: their sources are not where they were; name them with --source")
    return found


def kept_image(reader: Reader) -> Column | None:
    return next((x for x in with_role(reader.columns.values(), Role.IMAGE) if x.view in (None, MAIN)), None)


def latent_decoder(state: State, options: Options, trusted: bool) -> Callable[[np.ndarray], np.ndarray]:
    """From a stored latent to uint8 [T, H, W, 3]."""
    device, document = Hardware.detect(options).device, state.manifest.as_json()

    def decode(stored: np.ndarray) -> np.ndarray:
        pixels = decode_latents(torch.from_numpy(stored).to(device), document, trust_remote_code=trusted)
        return pixels.reshape(-1, *pixels.shape[-3:]).permute(0, 2, 3, 1).cpu().numpy()

    return decode


def view_columns(columns: Iterable[Column]) -> list[Column]:
    """The column that shows each view. A latent goes before a kept image, since it is what a model trains on."""
    shown: dict[str | None, Column] = {}
    for column in with_role(columns, Role.LATENT, Role.WEIGHTS, Role.IMAGE):
        is_first_choice = column.view not in shown or column.role is Role.LATENT
        if column.view != MAIN and not column.mirrors and is_first_choice:
            shown[column.view] = column
    return list(shown.values())


def stored_frames(
    reader: Reader, place: Place, column: Column, decode: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """uint8 [T, H, W, 3]. None if the sample lacks that view, or has no value in that column."""
    _, members = reader.read(*place, names := with_ranges([column.name], reader.columns))
    if not all(members):
        return None
    value = decode_sample(dict(zip(names, members, strict=True)), reader.columns)[column.name]
    if column.role is Role.LATENT:
        return decode(value)
    if column.role is Role.WEIGHTS:
        stride = column.settings["stride"]
        value = (value.astype(np.float32) * 255).round().astype(np.uint8)
        value = value.repeat(3, 0).repeat(stride, -2).repeat(stride, -1)
        if TIME in column.axes:  # the first cell stands for one frame
            frames = column.settings[TIME_STRIDE]
            value = value.repeat(frames, 1)[:, frames - 1 :]
    return np.moveaxis(value if TIME in column.axes else value[:, None], 0, -1)


def _psnr(source: Shown | None, decoded: Shown | None) -> float | None:
    if not (source and decoded) or source.in_full.shape != decoded.in_full.shape:  # an RAE has a size of its own
        return None
    return 10 * math.log10(255**2 / max(float(np.mean((source.in_full.astype(float) - decoded.in_full) ** 2)), 1e-10))


def _picture(shown: Shown | None, column: Column) -> Picture:
    if not shown:
        return Picture(
            None, str(column.view), "the sample has no such view" if column.optional else "no value is stored"
        )
    height, width = shown.in_full.shape[-3:-1]
    return Picture(shown.pixels, f"{column.view}   {width} x {height}")


def make_cards(
    state: State,
    places: Sequence[Place],
    options: Options,
    moments: Moments,
    trusted: bool,
    warn: Callable[[str], None],
) -> list[Card]:
    reader, latent, kept = state.reader, state.manifest.latent, kept_image(state.reader)
    sources = {} if kept else originals(state, places, options, moments, bool(latent), warn)
    decode = latent_decoder(state, options, trusted)

    def card_of(place: Place) -> Card:
        def stored(column: Column) -> Shown | None:
            frames = stored_frames(reader, place, column, decode)
            return None if frames is None else Shown.of(frames, label.clip, moments)

        label, psnr = label_of(reader, place), None
        source = stored(kept) if kept else sources.get(label.key)
        pictures = [Picture(source.pixels if source else None, "", NO_SOURCE)]
        if latent:
            decoded = stored(latent)
            psnr, picture = _psnr(source, decoded), _picture(decoded, latent)
            note = picture.note.removeprefix(MAIN).strip() + ("" if psnr is None else f"   PSNR {psnr:.1f} dB")
            pictures.append(picture._replace(note=note))
        pictures += [_picture(stored(column), column) for column in view_columns(reader.columns.values())]
        return Card(label, pictures, psnr)

    return list(map(card_of, places))


def legend_of(state: State, has_rows: bool) -> str:
    """`has_rows` says that some card shows a clip's frames side by side."""
    parts = ["the source's crop", "the stored latent, decoded"] if state.manifest.latent else ["the picture"]
    if view_columns(state.manifest.columns.values()):
        parts.append("each view as it is stored")
    if has_rows:
        return f"A clip runs from left to right. From the top: {'; '.join(parts)}."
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
