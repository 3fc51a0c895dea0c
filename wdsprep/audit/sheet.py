"""Draws contact sheets: cards with a sample's pictures side by side, or strips with one picture of each sample.

Pixels are [H, W, 3] or, for a clip, [T, H, W, 3]. A card shows a clip as a row of its frames, and a tile as the middle
one. For an animation, a sheet is drawn again for each step.
"""

import bisect
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from wdsprep.audit.labels import Label
from wdsprep.text import storable

TILE, TILES_ACROSS = 256, 6
NO_SOURCE = "source not at hand"
_GAP, _MARGIN, _HEAD, _LINE, _NOTE = 4, 24, 64, 21, 28
_PANEL, _LINES_OF_A_CAPTION = 760, 16  # beside the pictures, for old and new captions
_SMALL, _NORMAL, _LARGE = 13, 14, 17
_PAPER, _INK, _FAINT, _EMPTY = "#ffffff", "#1b1f24", "#6a737d", "#f0f2f4"


@functools.cache
def _font(size: int) -> tuple[Any, bool]:
    """And whether it has accents. Pillow's own font knows little beyond ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size - 1), True
    except OSError:
        return ImageFont.load_default(size), False


def _drawable(text: str, size: int) -> str:
    text = re.sub(r"[^\S \xa0]+", " ", storable(text)).strip()
    return (
        text
        if _font(size)[1]
        else "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    )


def _fitting(text: str, width: int, size: int) -> int:
    """How many of its first letters fit that many pixels, and at least one."""
    lengths = range(1, min(len(text), width) + 1)
    return max(1, bisect.bisect_right(lengths, width, key=lambda count: _font(size)[0].getlength(text[:count])))


def wrapped(text: str, width: int = TILE - 2 * _GAP, most: int = 1, size: int = _SMALL) -> list[str]:
    """Lines of at most `width` pixels. The last ends in dots if some text is left."""
    lines, rest = list[str](), _drawable(text, size)
    while rest:
        count = _fitting(rest, width, size)
        if count < len(rest) and len(lines) == most - 1:
            return [*lines, rest[: _fitting(rest, width - size, size)].rstrip() + "..."]
        if count < len(rest) and " " in rest[: count + 1]:
            count = rest.rindex(" ", 0, count + 1)
        lines.append(rest[:count])
        rest = rest[count:].lstrip()
    return lines


def as_a_list(items: Iterable[str]) -> str:
    """A line then breaks only between them."""
    return ", ".join(item.replace(" ", "\xa0") for item in items)


def _end_of(name: str, width: int) -> str:
    """A path's end tells it from the others."""
    name = _drawable(name, _SMALL)
    if _fitting(name, width, _SMALL) >= len(name):
        return name
    return "..." + name[-_fitting(name[::-1], width - _NORMAL, _SMALL) :]


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels)
    image.thumbnail((TILE, TILE), Image.Resampling.LANCZOS)
    return np.asarray(image)


def count_frames(pixels: np.ndarray | None) -> int:
    return len(pixels) if pixels is not None and pixels.ndim == 4 else 1


def _frame_at(pixels: np.ndarray | None, step: int) -> np.ndarray | None:
    """A clip that is over begins again."""
    return pixels[step % len(pixels)] if pixels is not None and pixels.ndim == 4 else pixels


class Picture(NamedTuple):
    pixels: np.ndarray | None
    note: str  # stands below it
    if_none: str = ""

    @property
    def height_in_a_row(self) -> int:
        if self.pixels is None:
            return TILE // 4
        height, width = self.pixels.shape[-3:-1]
        return max(1, min(TILE, round(TILE * height / width)))


@dataclass(frozen=True)
class Card:
    label: Label
    pictures: Sequence[Picture]
    psnr: float | None

    def at(self, step: int) -> "Card":
        return dataclasses.replace(self, pictures=[x._replace(pixels=_frame_at(x.pixels, step)) for x in self.pictures])

    @property
    def frames(self) -> int:
        """If there are several, each picture has a row of its own."""
        return max(count_frames(picture.pixels) for picture in self.pictures)

    @property
    def pictures_width(self) -> int:
        return (self.frames if self.frames > 1 else len(self.pictures)) * (TILE + _GAP) - _GAP

    @property
    def pictures_height(self) -> int:
        """Without the last line of notes."""
        if self.frames == 1:
            return TILE
        return sum(picture.height_in_a_row + _NOTE for picture in self.pictures) - _NOTE

    @functools.cached_property
    def below(self) -> list[tuple[str, str]]:
        """The lines under the name and the notes, each with its colour."""
        captions = [] if self.label.compared else self.label.captions
        lines = [("".join(wrapped(caption, self.pictures_width, size=_NORMAL)), _INK) for caption in captions]
        numbers = wrapped(as_a_list(self.label.numbers.values()), self.pictures_width, 3, _NORMAL)
        return lines + [(line, _FAINT) for line in numbers]

    @functools.cached_property
    def beside(self) -> list[tuple[str, str]]:
        lines = []
        for heading, text in self.label.compared:
            lines.append((heading, _FAINT))
            lines += [(line, _INK) for line in (*wrapped(text, _PANEL, _LINES_OF_A_CAPTION, _NORMAL), "")]
        return lines

    @property
    def size(self) -> tuple[int, int]:
        height = max(self.pictures_height + len(self.below) * _LINE + 39, len(self.beside) * _LINE)
        return self.pictures_width + (_MARGIN + _PANEL) * bool(self.beside), height


@dataclass(frozen=True, slots=True)
class Tile:
    pixels: np.ndarray | None
    lines: Sequence[str]

    def with_line(self, line: str) -> "Tile":
        return Tile(self.pixels, [*wrapped(line, most=2), *self.lines])


@dataclass(frozen=True, slots=True)
class Strip:
    heading: str
    tiles: Sequence[Tile]

    def at(self, step: int) -> "Strip":
        return Strip(self.heading, [Tile(_frame_at(tile.pixels, step), tile.lines) for tile in self.tiles])

    @property
    def row_height(self) -> int:
        return TILE + 14 + _LINE * max(len(tile.lines) for tile in self.tiles)

    @property
    def height(self) -> int:
        return _MARGIN + math.ceil(len(self.tiles) / TILES_ACROSS) * self.row_height


def _write(
    draw: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, color: str, anchor: str = "la"
) -> None:
    draw.text(at, _drawable(text, size).replace("\xa0", " "), color, _font(size)[0], anchor)


def _write_title(draw: ImageDraw.ImageDraw, title: str, width: int) -> None:
    _write(draw, (_MARGIN, 14), "".join(wrapped(title, width - 2 * _MARGIN, size=_LARGE)), _LARGE, _INK)


def _draw_picture(
    sheet: Image.Image, pixels: np.ndarray | None, left: int, top: int, if_none: str = NO_SOURCE, height: int = TILE
) -> None:
    if pixels is None:
        draw = ImageDraw.Draw(sheet)
        draw.rectangle((left, top, left + TILE - 1, top + height - 1), _EMPTY)
        _write(draw, (left + TILE // 2, top + height // 2), if_none, 14, _FAINT, "mm")
    else:
        tile = ImageOps.pad(Image.fromarray(pixels), (TILE, height), Image.Resampling.LANCZOS, _EMPTY)
        sheet.paste(tile, (left, top))


def _draw_side_by_side(sheet: Image.Image, card: Card, left: int, top: int) -> None:
    for number, (pixels, note, if_none) in enumerate(card.pictures):
        x = left + number * (TILE + _GAP)
        _draw_picture(sheet, pixels, x, top, if_none)
        _write(ImageDraw.Draw(sheet), (x + TILE, top + TILE + 7), "".join(wrapped(note)), _SMALL, _FAINT, "ra")


def _draw_rows(sheet: Image.Image, card: Card, left: int, top: int) -> None:
    for picture in card.pictures:
        height = picture.height_in_a_row
        for step in range(count_frames(picture.pixels)):
            x = left + step * (TILE + _GAP)
            _draw_picture(sheet, _frame_at(picture.pixels, step), x, top, picture.if_none, height)
        _write(
            ImageDraw.Draw(sheet), (left + card.pictures_width, top + height + 7), picture.note, _SMALL, _FAINT, "ra"
        )
        top += height + _NOTE


def _draw_card(sheet: Image.Image, card: Card, left: int, top: int) -> None:
    draw, y = ImageDraw.Draw(sheet), top + card.pictures_height + 7
    (_draw_rows if card.frames > 1 else _draw_side_by_side)(sheet, card, left, top)
    _write(draw, (left, y), _end_of(card.label.name, TILE), _SMALL, _INK)
    for number, (line, color) in enumerate(card.below, 1):
        _write(draw, (left, y + number * _LINE), line, _NORMAL, color)
    for number, (line, color) in enumerate(card.beside):
        _write(draw, (left + card.pictures_width + _MARGIN, top + number * _LINE), line, _NORMAL, color)


def _cards_across(cards: Sequence[Card]) -> int:
    if any(card.beside or card.frames > 1 for card in cards):
        return 1
    most_tiles = 6 if len(cards) > 8 else 4
    return max(1, min(len(cards), most_tiles // len(cards[0].pictures)))


def draw_sheet(cards: Sequence[Card], title: str, legend: str) -> Image.Image:
    across, width = _cards_across(cards), max(card.size[0] for card in cards)
    rows = [cards[start : start + across] for start in range(0, len(cards), across)]
    heights = [max(card.size[1] for card in row) + _GAP for row in rows]
    sheet = Image.new("RGB", (across * (width + _MARGIN) + _MARGIN, _HEAD + sum(heights) + _GAP), _PAPER)
    draw = ImageDraw.Draw(sheet)
    _write_title(draw, title, sheet.width)
    _write(draw, (_MARGIN, 38), legend, _NORMAL, _FAINT)
    for number, row in enumerate(rows):
        for place, card in enumerate(row):
            _draw_card(sheet, card, _MARGIN + place * (width + _MARGIN), _HEAD + sum(heights[:number]))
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
    _write_title(draw, title, sheet.width)
    for strip in strips:
        _write(draw, (_MARGIN, top), strip.heading, 15, _INK)
        for number, tile in enumerate(strip.tiles):
            row, place = divmod(number, TILES_ACROSS)
            left, y = _MARGIN + place * (TILE + _GAP), top + _MARGIN + row * strip.row_height
            _draw_picture(sheet, _frame_at(tile.pixels, count_frames(tile.pixels) // 2), left, y)
            for line, text in enumerate(tile.lines):
                color = _FAINT if line else _INK
                _write(draw, (left, y + TILE + 5 + line * _LINE), _end_of(text, TILE - _GAP), _SMALL, color)
        top += strip.height
    return sheet
