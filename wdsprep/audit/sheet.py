"""Draws contact sheets: cards with a sample's pictures side by side, or strips with one picture of each sample."""

import math
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

TILE, TILES_ACROSS = 256, 6
_GAP, _MARGIN, _HEAD, _LINE = 4, 24, 64, 21
_LETTERS_IN_A_TILE = 34
_NO_SOURCE, _NO_VIEW = "source not at hand", "the sample has no such view"
_PAPER, _INK, _FAINT, _EMPTY = "#ffffff", "#1b1f24", "#6a737d", "#f0f2f4"


@dataclass(frozen=True, slots=True)
class Card:
    key: str
    captions: Sequence[str]
    source: np.ndarray | None  # [H, W, 3]
    decoded: np.ndarray
    views: Mapping[str, np.ndarray | None] = field(default_factory=dict)  # None if the sample lacks one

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
        return len(self.pictures) * (TILE + _GAP) - _GAP, TILE + len(self.captions) * _LINE + 39


@dataclass(frozen=True, slots=True)
class Tile:
    pixels: np.ndarray | None  # [H, W, 3]
    lines: Sequence[str]

    def with_line(self, line: str) -> "Tile":
        wrapped = textwrap.wrap(line, _LETTERS_IN_A_TILE, max_lines=2, placeholder="...")
        return Tile(self.pixels, [*wrapped, *self.lines])


@dataclass(frozen=True, slots=True)
class Strip:
    heading: str
    tiles: Sequence[Tile]

    @property
    def row_height(self) -> int:
        return TILE + 14 + _LINE * max(len(tile.lines) for tile in self.tiles)

    @property
    def height(self) -> int:
        return _MARGIN + math.ceil(len(self.tiles) / TILES_ACROSS) * self.row_height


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


def _one_line(text: str, tiles: int) -> str:
    return "".join(textwrap.wrap(text, _LETTERS_IN_A_TILE * tiles, max_lines=1, placeholder="..."))


def _draw_picture(
    sheet: Image.Image, pixels: np.ndarray | None, left: int, top: int, if_none: str = _NO_SOURCE
) -> None:
    if pixels is None:
        draw = ImageDraw.Draw(sheet)
        draw.rectangle((left, top, left + TILE - 1, top + TILE - 1), _EMPTY)
        _write(draw, (left + TILE // 2, top + TILE // 2), if_none, 14, _FAINT, "mm")
    else:
        sheet.paste(ImageOps.pad(Image.fromarray(pixels), (TILE, TILE), Image.Resampling.LANCZOS, _EMPTY), (left, top))


def _draw_card(sheet: Image.Image, card: Card, left: int, top: int) -> None:
    draw = ImageDraw.Draw(sheet)
    edges = [left + number * (TILE + _GAP) for number in range(len(card.pictures))]
    for x, pixels in zip(edges, card.pictures, strict=True):
        _draw_picture(sheet, pixels, x, top, _NO_SOURCE if x == left else _NO_VIEW)

    y = top + TILE + 7
    for caption in card.captions:
        _write(draw, (left, y), _one_line(caption, len(edges)), 14, _INK)
        y += _LINE
    _write(draw, (left, y), f"{card.key}   {_sides(card.decoded)}", 13, _FAINT)
    if card.psnr is not None:
        _write(draw, (edges[1] + TILE, y), f"PSNR {card.psnr:.1f} dB", 13, _INK, "ra")
    for x, (name, pixels) in zip(edges[2:], card.views.items(), strict=True):
        _write(draw, (x + TILE, y), name if pixels is None else f"{name}   {_sides(pixels)}", 13, _FAINT, "ra")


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


def stacked(sheets: Sequence[Image.Image]) -> Image.Image:
    """One below the other."""
    whole = Image.new("RGB", (max(sheet.width for sheet in sheets), sum(sheet.height for sheet in sheets)), _PAPER)
    top = 0
    for sheet in sheets:
        whole.paste(sheet, (0, top))
        top += sheet.height
    return whole


def draw_strips(strips: Sequence[Strip], title: str) -> Image.Image:
    across = max([3, *(min(len(strip.tiles), TILES_ACROSS) for strip in strips)])
    top = 2 * _MARGIN
    size = across * (TILE + _GAP) - _GAP + 2 * _MARGIN, top + sum(strip.height for strip in strips)
    sheet = Image.new("RGB", size, _PAPER)
    draw = ImageDraw.Draw(sheet)
    _write(draw, (_MARGIN, 14), textwrap.shorten(title, 28 * across, placeholder="..."), 17, _INK)
    for strip in strips:
        _write(draw, (_MARGIN, top), strip.heading, 15, _INK)
        for number, tile in enumerate(strip.tiles):
            row, place = divmod(number, TILES_ACROSS)
            left, y = _MARGIN + place * (TILE + _GAP), top + _MARGIN + row * strip.row_height
            _draw_picture(sheet, tile.pixels, left, y)
            for line, text in enumerate(tile.lines):
                color = _FAINT if line else _INK
                _write(draw, (left, y + TILE + 5 + line * _LINE), _one_line(text, 1), 13, color)
        top += strip.height
    return sheet
