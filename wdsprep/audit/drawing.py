"""`wdsprep preview`: which kind of sheet is drawn, and what is said of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from PIL import Image

from wdsprep.audit.galleries import Gallery, strips_of_dropped
from wdsprep.audit.preview import make_cards, title_of
from wdsprep.audit.sheet import draw_sheet, draw_strips, stacked
from wdsprep.audit.state import State
from wdsprep.dataset.columns import MEASURES
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options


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

    def _of_one_side(self, side: str, state: State) -> tuple[Image.Image, str]:
        manifest, label = state.manifest, side and f"{side}: "
        if manifest.shards and MEASURES.name in manifest.columns and not manifest.latent:
            strip = self._gallery(state).of_any_samples(self.count, self.seed)
            return draw_strips([strip], state.reader.url), f"{label}{len(strip.tiles)} samples"
        cards = make_cards(state, self.count, self.options, self.trusted, self.seed, self.warn)
        scores, summary = sorted(card.psnr for card in cards if card.psnr is not None), f"{len(cards)} samples"
        if scores:
            summary += f", PSNR {scores[0]:.1f} to {scores[-1]:.1f} dB"
        return draw_sheet(cards, label + title_of(state)), label + summary

    def of_samples(self) -> tuple[Image.Image, str]:
        sheets, summaries = zip(*(self._of_one_side(*side) for side in self.sides.items()), strict=True)
        return stacked(sheets), "; ".join(summaries)

    def of_dropped(self, where: Sequence[str], dedup: str | None) -> tuple[Image.Image, str]:
        request = Request(datasets=[self.location], where=where, dedup=dedup)
        galleries = [self._gallery(state) for state in self.sides.values()]
        strips, summary = strips_of_dropped(galleries, request, self.count, self.seed)
        return draw_strips(strips, summary), summary
