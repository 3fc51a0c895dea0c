"""Draws a contact sheet: a card for each sample, with its pictures side by side and its captions below."""

import math
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

_TILE, _GAP, _MARGIN, _HEAD, _LINE = 256, 4, 24, 64, 21
_LETTERS_IN_A_TILE = 34
_PAPER, _INK, _FAINT, _EMPTY = "#ffffff", "#1b1f24", "#6a737d", "#f0f2f4"


@dataclass(frozen=True, slots=True)
class Card:
    key: str
    captions: Sequence[str]
    source: np.ndarray | None  # [H, W, 3]
    decoded: np.ndarray
    views: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def psnr(self) -> float | None:
        if self.source is None or self.source.shape != self.decoded.shape:  # an RAE decodes to a size of its own
            return None
        return 10 * math.log10(255**2 / max(float(np.mean((self.source.astype(float) - self.decoded) ** 2)), 1e-10))

    @property
    def pictures(self) -> list[np.ndarray | None]:
        return [self.source, self.decoded, *self.views.values()]

    @property
    def size(self) -> tuple[int, int]:
        return len(self.pictures) * (_TILE + _GAP) - _GAP, _TILE + len(self.captions) * _LINE + 39


def _write(
    draw: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, color: str, anchor: str = "la"
) -> None:
    try:
        font = ImageFont.truetype("DejaVuSans.ttf", size - 1)
    except OSError:  # Pillow's own font knows little beyond ASCII
        font = ImageFont.load_default(size)  # type: ignore[assignment]
        text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    draw.text(at, text, color, font, anchor)


def _sides(pixels: np.ndarray) -> str:
    return f"{pixels.shape[1]} x {pixels.shape[0]}"


def _draw_card(sheet: Image.Image, card: Card, left: int, top: int) -> None:
    draw = ImageDraw.Draw(sheet)
    edges = [left + number * (_TILE + _GAP) for number in range(len(card.pictures))]
    for x, pixels in zip(edges, card.pictures, strict=True):
        if pixels is None:
            draw.rectangle((x, top, x + _TILE - 1, top + _TILE - 1), _EMPTY)
            _write(draw, (x + _TILE // 2, top + _TILE // 2), "source not at hand", 14, _FAINT, "mm")
        else:
            tile = ImageOps.pad(Image.fromarray(pixels), (_TILE, _TILE), Image.Resampling.LANCZOS, _EMPTY)
            sheet.paste(tile, (x, top))

    y = top + _TILE + 7
    for caption in card.captions:
        line = textwrap.wrap(caption, _LETTERS_IN_A_TILE * len(edges), max_lines=1, placeholder="...")
        _write(draw, (left, y), "".join(line), 14, _INK)
        y += _LINE
    _write(draw, (left, y), f"{card.key}   {_sides(card.decoded)}", 13, _FAINT)
    if card.psnr is not None:
        _write(draw, (edges[1] + _TILE, y), f"PSNR {card.psnr:.1f} dB", 13, _INK, "ra")
    for x, (name, pixels) in zip(edges[2:], card.views.items(), strict=True):
        _write(draw, (x + _TILE, y), f"{name}   {_sides(pixels)}", 13, _FAINT, "ra")


def _cards_across(cards: Sequence[Card]) -> int:
    most_tiles = 6 if len(cards) > 8 else 4
    return max(1, min(len(cards), most_tiles // len(cards[0].pictures)))


def draw_sheet(cards: Sequence[Card], title: str) -> Image.Image:
    across, (width, height) = _cards_across(cards), cards[0].size
    rows = math.ceil(len(cards) / across)
    sheet = Image.new("RGB", (across * (width + _MARGIN) + _MARGIN, _HEAD + rows * (height + _GAP) + _GAP), _PAPER)
    legend = "Left: the source's crop. Right: the stored latent, decoded."
    if cards[0].views:
        legend = "From the left: the source's crop, the stored latent, decoded, and then each view as it is stored."
    draw, title_letters = ImageDraw.Draw(sheet), 26 * len(cards[0].pictures) * across
    _write(draw, (_MARGIN, 14), textwrap.shorten(title, title_letters, placeholder="..."), 17, _INK)
    _write(draw, (_MARGIN, 38), legend, 14, _FAINT)
    for number, card in enumerate(cards):
        row, place = divmod(number, across)
        _draw_card(sheet, card, _MARGIN + place * (width + _MARGIN), _HEAD + row * (height + _GAP))
    return sheet
