"""`wdsprep preview`: which kind of sheet is drawn, and what is said of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from PIL import Image

from wdsprep.audit.choosing import any_places, places_named
from wdsprep.audit.galleries import Gallery, strips_of_dropped
from wdsprep.audit.preview import legend_of, make_cards, title_of, view_columns
from wdsprep.audit.sheet import Strip, draw_sheet, draw_strips, stacked
from wdsprep.audit.state import State
from wdsprep.dataset.fields import generated_fields
from wdsprep.dataset.reader import Place
from wdsprep.errors import UsageError
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options
from wdsprep.storage.addresses import scrub
from wdsprep.text import counted, first_few

Sheet = tuple[Image.Image, str]  # and what is said of it

MOST_SAMPLES = 96


def _together(sheets: Iterable[Sheet]) -> Sheet:
    pictures, summaries = zip(*sheets, strict=True)
    return stacked(pictures), "; ".join(summaries)


@dataclass(frozen=True)
class Drawing:
    location: str
    sides: Mapping[str, State]  # a dataset that is not split has one, with no name
    options: Options
    trusted: bool
    count: int  # for each side
    seed: int
    warn: Callable[[str], None]

    def _gallery(self, state: State) -> Gallery:
        return Gallery(state, self.options, self.trusted, self.warn)

    def _of_places(self, side: str, places: Sequence[Place]) -> Sheet:
        state, label, summary = self.sides[side], side and f"{side}: ", counted(len(places), "sample")
        columns = state.manifest.columns.values()
        if not (state.manifest.latent or view_columns(columns) or generated_fields(columns)):
            strip = Strip("Samples and what is known of them", list(self._gallery(state).tiles(places).values()))
            return draw_strips([strip], state.reader.url), label + summary
        cards = make_cards(state, places, self.options, self.trusted, self.warn)
        if scores := sorted(card.psnr for card in cards if card.psnr is not None):
            summary += f", PSNR {scores[0]:.1f} to {scores[-1]:.1f} dB"
        return draw_sheet(cards, label + title_of(state), legend_of(state)), label + summary

    def _sides_with_samples(self) -> dict[str, State]:
        sides = {side: state for side, state in self.sides.items() if state.reader.shards}
        if not sides:
            raise UsageError(f"{scrub(self.location)} has no samples to preview")
        return sides

    def of_samples(self) -> Sheet:
        places = {side: any_places(x.reader, self.count, self.seed) for side, x in self._sides_with_samples().items()}
        return _together(self._of_places(side, own) for side, own in places.items())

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
        return _together(self._of_places(side, own[:MOST_SAMPLES]) for side, own in places.items() if own)

    def along(self, field: str) -> Sheet:
        sheets = []
        for side, state in self._sides_with_samples().items():
            strip, summary = self._gallery(state).along(field, self.count, self.seed)
            sheets.append((draw_strips([strip], state.reader.url), (side and f"{side}: ") + summary))
        return _together(sheets)

    def of_dropped(self, where: Sequence[str], dedup: str | None) -> Sheet:
        request = Request(datasets=[self.location], where=where, dedup=dedup)
        galleries = [self._gallery(state) for state in self.sides.values()]
        strips, summary = strips_of_dropped(galleries, request, self.count, self.seed)
        return draw_strips(strips, summary), summary
