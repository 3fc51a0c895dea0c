"""A contact sheet: each sample's crop beside what its stored latent decodes to."""

import math
import os
import random
import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from wdsprep.audit.replay import choose_units, find_rows, replay
from wdsprep.audit.state import State
from wdsprep.encoders.vae.decode import decode_latents
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.options import Options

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
        if self.source is None:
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
    across = 1 if len(cards) == 1 else 2 if len(cards) <= 8 else 3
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


def make_cards(
    state: State,
    count: int,
    sources: Sequence[str],
    options: Options,
    trusted: bool,
    seed: int,
    warn: Callable[[str], None],
) -> list[Card]:
    store, manifest = state.store, state.manifest
    if "latent" not in store.columns or not store.shards:
        raise UsageError(f"{store.files.url} holds no latents to preview")
    kept = next((name for name in ("png", "jpg") if name in store.columns), None)
    crops: dict[str, np.ndarray] = {}
    try:
        units = choose_units(state, seed)[:count]
        if not kept:
            with replay(state, units, math.ceil(count / len(units)), sources, options, trusted) as (_, batches):
                crops = {k: x for b in batches for k, x in zip(b.keys, b.tensors.get("pixels", ()), strict=False)}
    except (UsageError, SourceError, OSError) as error:
        warn(f"showing the latents alone: {describe(error)}")
    places = list(find_rows(state, list(crops)).values())
    if not places:
        shards = random.Random(seed).sample(range(len(store.shards)), min(count, len(store.shards)))
        rows = (range(min(count, store.shards[shard]["samples"])) for shard in shards)
        places = sorted(((n, row) for n, some in zip(shards, rows, strict=True) for row in some), key=lambda x: x[::-1])
    names = [name for name in ("latent", "txt", "cls", kept) if name and name in store.columns]
    device, cards = Hardware.detect(options).device, []
    for shard, row in sorted(places[:count]):
        key, sample = store.sample(shard, row, names)
        decoded = decode_latents(torch.from_numpy(sample["latent"]).to(device), manifest, trust_remote_code=trusted)
        label = int(sample.get("cls", -1))
        named = manifest["classes"][label] if 0 <= label < len(manifest["classes"]) else f"class {label}" * (label >= 0)
        source = sample[kept].transpose(1, 2, 0) if kept else crops.get(key)
        cards.append(Card(key, sample.get("txt") or named, source, decoded.permute(1, 2, 0).cpu().numpy()))
    return cards


def title_of(state: State) -> str:
    column, model = state.manifest["columns"]["latent"], state.manifest["models"]["latent"]["model"]
    shape = " x ".join("?" if side is None else str(side) for side in column["shape"])
    return f"{os.path.basename(model) if model.startswith('/') else model}: {shape}, {column['dtype']}"
