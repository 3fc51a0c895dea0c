"""A contact sheet: each sample's crop beside what its stored latent decodes to."""

import math
import os
import random
import textwrap
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from wdsprep.audit.replay import choose_units, find_rows, replay
from wdsprep.audit.state import State
from wdsprep.encoders.vae.decode import decode_latents
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.format.columns import CAPTION, LABEL, Role, with_role
from wdsprep.reader.store import Store
from wdsprep.records import MAIN
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_shape

_TILE, _GAP, _MARGIN, _HEAD, _FOOT = 256, 4, 24, 64, 60
_PAPER, _INK, _FAINT, _EMPTY = "#ffffff", "#1b1f24", "#6a737d", "#f0f2f4"


@dataclass(frozen=True, slots=True)
class Card:
    key: str
    caption: str
    source: np.ndarray | None  # [H, W, 3]
    decoded: np.ndarray

    @property
    def psnr(self) -> float | None:
        if self.source is None or self.source.shape != self.decoded.shape:  # an RAE decodes to a size of its own
            return None
        return 10 * math.log10(255**2 / max(float(np.mean((self.source.astype(float) - self.decoded) ** 2)), 1e-10))


def _write(
    draw: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, color: str, anchor: str = "la"
) -> None:
    try:
        font = ImageFont.truetype("DejaVuSans.ttf", size - 1)
    except OSError:  # Pillow's own font knows little beyond ASCII
        font = ImageFont.load_default(size)  # type: ignore[assignment]
        text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    draw.text(at, text, color, font, anchor)


def draw_sheet(cards: Sequence[Card], title: str) -> Image.Image:
    across = min(len(cards), 2)
    if len(cards) > 8:
        across = 3
    width, height = 2 * _TILE + _GAP, _TILE + _FOOT
    rows = math.ceil(len(cards) / across)
    sheet = Image.new("RGB", (across * (width + _MARGIN) + _MARGIN, _HEAD + rows * (height + _GAP) + _GAP), _PAPER)
    draw = ImageDraw.Draw(sheet)
    _write(draw, (_MARGIN, 14), textwrap.shorten(title, 52 * across, placeholder="..."), 17, _INK)
    _write(draw, (_MARGIN, 38), "Left: the source's crop. Right: the stored latent, decoded.", 14, _FAINT)
    for number, card in enumerate(cards):
        left, top = _MARGIN + number % across * (width + _MARGIN), _HEAD + number // across * (height + _GAP)
        for x, pixels in ((left, card.source), (left + _TILE + _GAP, card.decoded)):
            if pixels is None:
                draw.rectangle((x, top, x + _TILE - 1, top + _TILE - 1), _EMPTY)
                _write(draw, (x + _TILE // 2, top + _TILE // 2), "source not at hand", 14, _FAINT, "mm")
            else:
                sheet.paste(
                    ImageOps.pad(Image.fromarray(pixels), (_TILE, _TILE), Image.Resampling.LANCZOS, _EMPTY), (x, top)
                )
        _write(
            draw,
            (left, top + _TILE + 7),
            "".join(textwrap.wrap(card.caption, 68, max_lines=1, placeholder="...")),
            14,
            _INK,
        )
        _write(
            draw,
            (left, top + _TILE + 28),
            f"{card.key}   {card.decoded.shape[1]} x {card.decoded.shape[0]}",
            13,
            _FAINT,
        )
        if card.psnr is not None:
            _write(draw, (left + width, top + _TILE + 28), f"PSNR {card.psnr:.1f} dB", 13, _INK, "ra")
    return sheet


def _source_crops(
    state: State, count: int, sources: Sequence[str], options: Options, trusted: bool, seed: int
) -> dict[str, np.ndarray]:
    """By key. A dataset that was made from a prepared one has none."""
    units = choose_units(state, seed)[:count]
    with replay(state, units, math.ceil(count / len(units)), sources, options, trusted) as (setup, batches):
        tensor = setup.work.recipe.all_views()[MAIN].tensor
        return {key: x for batch in batches for key, x in zip(batch.keys, batch.tensors.get(tensor, ()), strict=False)}


def _any_places(store: Store, count: int, seed: int) -> list[tuple[int, int]]:
    """The shard and row of the first samples of a few shards, taking turns."""
    shards = random.Random(seed).sample(range(len(store.shards)), min(count, len(store.shards)))
    places = [(shard, row) for shard in shards for row in range(min(count, store.shards[shard].samples))]
    return sorted(places, key=lambda place: place[::-1])


def _caption(sample: Mapping[str, Any], classes: Sequence[str]) -> str:
    """Or else the sample's class."""
    caption, label = sample.get(CAPTION.name, ""), int(sample.get(LABEL.name, -1))
    if caption or label < 0:
        return caption
    return classes[label] if label < len(classes) else f"class {label}"


def make_cards(
    state: State,
    count: int,
    sources: Sequence[str],
    options: Options,
    trusted: bool,
    seed: int,
    warn: Callable[[str], None],
) -> list[Card]:
    store, manifest, latent = state.store, state.manifest, state.manifest.latent
    if not latent or not store.shards:
        raise UsageError(f"{store.files.url} holds no latents to preview")
    kept = [column.name for column in with_role(store.columns.values(), Role.IMAGE) if column.view == latent.view]
    crops: dict[str, np.ndarray] = {}
    try:
        if not kept:
            crops = _source_crops(state, count, sources, options, trusted, seed)
    except (UsageError, SourceError, OSError) as error:
        warn(f"showing the latents alone: {describe(error)}")
    places = list(find_rows(state, list(crops)).values()) or _any_places(store, count, seed)

    names = [latent.name, *kept, *(name for name in (CAPTION.name, LABEL.name) if name in store.columns)]
    device, document, cards = Hardware.detect(options).device, manifest.as_json(), []
    for shard, row in sorted(places[:count]):
        key, sample = store.sample(shard, row, names)
        decoded = decode_latents(torch.from_numpy(sample[latent.name]).to(device), document, trust_remote_code=trusted)
        source = crops.get(key)
        if kept:
            source = sample[kept[0]].transpose(1, 2, 0)
        cards.append(Card(key, _caption(sample, manifest.classes), source, decoded.permute(1, 2, 0).cpu().numpy()))
    return cards


def title_of(state: State) -> str:
    latent = state.manifest.latent
    assert latent and latent.encoder
    model = state.manifest.models[latent.encoder]["model"]
    if model.startswith("/"):
        model = os.path.basename(model)
    return f"{model}: {describe_shape(latent.shape)}, {latent.dtype}"
