"""`wdsprep preview`: which kind of sheet is drawn, and what is said of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from wdsprep.audit.choosing import any_places, places_named
from wdsprep.audit.galleries import Gallery, strips_of_dropped
from wdsprep.audit.moments import Moments
from wdsprep.audit.preview import legend_of, make_cards, title_of, view_columns
from wdsprep.audit.sheet import Strip, count_frames, draw_sheet, draw_strips, stacked
from wdsprep.audit.state import State
from wdsprep.dataset.fields import generated_fields
from wdsprep.dataset.reader import Place
from wdsprep.errors import UsageError
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options
from wdsprep.storage.addresses import scrub
from wdsprep.text import counted, first_few

MOST_SAMPLES = 96
_LARGEST_WEBP = 16_383
_MOST_PIXELS = 2**28  # in all steps of an animation, which are in memory together


class Sheet(NamedTuple):
    draw: Callable[[int | None], Image.Image]  # one step of the animation or, with None, the sheet that stands still
    frames: int  # of its longest clip
    summary: str


def _of_strips(strips: Sequence[Strip], title: str, summary: str) -> Sheet:
    def draw(step: int | None) -> Image.Image:
        return draw_strips(strips if step is None else [strip.at(step) for strip in strips], title)

    return Sheet(draw, max((count_frames(tile.pixels) for x in strips for tile in x.tiles), default=1), summary)


def _together(sheets: Sequence[Sheet]) -> Sheet:
    def draw(step: int | None) -> Image.Image:
        return stacked([sheet.draw(step) for sheet in sheets])

    return Sheet(draw, max(sheet.frames for sheet in sheets), "; ".join(sheet.summary for sheet in sheets))


@dataclass(frozen=True)
class Drawing:
    location: str
    sides: Mapping[str, State]  # a dataset that is not split has one, with no name
    options: Options
    trusted: bool
    count: int  # for each side
    seed: int
    warn: Callable[[str], None]
    may_animate: bool

    @property
    def _moments(self) -> Moments:
        manifest = next(iter(self.sides.values())).manifest
        return Moments.animating(manifest) if self.may_animate and manifest.video else Moments()

    def _gallery(self, state: State) -> Gallery:
        return Gallery(state, self.options, self._moments, self.trusted, self.warn)

    def _of_places(self, side: str, places: Sequence[Place]) -> Sheet:
        state, label, summary = self.sides[side], side and f"{side}: ", counted(len(places), "sample")
        columns = state.manifest.columns.values()
        if not (state.manifest.latent or state.manifest.clips or view_columns(columns) or generated_fields(columns)):
            strip = Strip("Samples and what is known of them", list(self._gallery(state).tiles(places).values()))
            return _of_strips([strip], state.reader.url, label + summary)
        cards = make_cards(state, places, self.options, self._moments, self.trusted, self.warn)
        if scores := sorted(card.psnr for card in cards if card.psnr is not None):
            summary += f", PSNR {scores[0]:.1f} to {scores[-1]:.1f} dB"

        def draw(step: int | None) -> Image.Image:
            shown = cards if step is None else [card.at(step) for card in cards]
            return draw_sheet(shown, label + title_of(state), legend_of(state, any(x.frames > 1 for x in shown)))

        return Sheet(draw, max(card.frames for card in cards), label + summary)

    def _sides_with_samples(self) -> dict[str, State]:
        sides = {side: state for side, state in self.sides.items() if state.reader.shards}
        if not sides:
            raise UsageError(f"{scrub(self.location)} has no samples to preview")
        return sides

    def of_samples(self) -> Sheet:
        places = {side: any_places(x.reader, self.count, self.seed) for side, x in self._sides_with_samples().items()}
        return _together([self._of_places(side, own) for side, own in places.items()])

    def of_named(self, names: Sequence[str]) -> Sheet:
        found = {side: places_named(state.reader, names) for side, state in self.sides.items()}
        if unknown := [name for name in names if not any(name in own for own in found.values())]:
            raise UsageError(
                f"--key {first_few(unknown)}: no sample of {scrub(self.location)} has such a KEY or name; "
                "`wdsprep export --format table` lists them, and those that were left out"
            )
        places = {side: [x for name in dict.fromkeys(names) for x in own.get(name, ())] for side, own in found.items()}
        if (most := max(map(len, places.values()))) > MOST_SAMPLES:
            self.warn(f"{most:,} samples have those names, and the first {MOST_SAMPLES} are shown")
        return _together([self._of_places(side, own[:MOST_SAMPLES]) for side, own in places.items() if own])

    def along(self, field: str) -> Sheet:
        sheets = []
        for side, state in self._sides_with_samples().items():
            strip, summary = self._gallery(state).along(field, self.count, self.seed)
            sheets.append(_of_strips([strip], state.reader.url, (side and f"{side}: ") + summary))
        return _together(sheets)

    def of_dropped(self, where: Sequence[str], dedup: str | None) -> Sheet:
        request = Request(datasets=[self.location], where=where, dedup=dedup)
        galleries = [self._gallery(state) for state in self.sides.values()]
        strips, summary = strips_of_dropped(galleries, request, self.count, self.seed)
        return _of_strips(strips, summary, summary)

    def save(self, sheet: Sheet, out: str) -> str:
        """Gives what is to be said of the file."""
        step = self._moments.step if sheet.frames > 1 else None
        first = sheet.draw(0 if step else None)
        if max(first.size) > _LARGEST_WEBP and out.lower().endswith(".webp"):
            raise UsageError(
                f"the sheet is {max(first.size):,} pixels long, too much for .webp; name a .png, or lower --count"
            )
        if not step:
            first.save(out, quality=90)
            return sheet.summary
        steps = min(sheet.frames, _MOST_PIXELS // (first.width * first.height))
        others = [sheet.draw(number) for number in range(1, steps)]
        first.save(out, quality=90, save_all=True, append_images=others, duration=1000 * step, loop=0)
        if steps < sheet.frames:
            self.warn(f"the animation shows only the first {steps * step:.1f} s; lower --count for all of it")
        return f"{sheet.summary}, animated"
