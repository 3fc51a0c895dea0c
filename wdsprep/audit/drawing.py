"""`wdsprep preview`: which kind of sheet is drawn, and what is said of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from wdsprep.audit.galleries import Gallery
from wdsprep.audit.preview import make_cards, title_of
from wdsprep.audit.sheet import draw_sheet, draw_strips
from wdsprep.audit.state import State
from wdsprep.dataset.columns import MEASURES
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options


@dataclass(frozen=True)
class Drawing:
    state: State
    options: Options
    trusted: bool
    count: int
    seed: int
    warn: Callable[[str], None]

    @property
    def _gallery(self) -> Gallery:
        return Gallery(self.state, self.options, self.trusted, self.warn)

    def of_samples(self) -> tuple[Image.Image, str]:
        state, manifest = self.state, self.state.manifest
        if manifest.shards and MEASURES.name in manifest.columns and not manifest.latent:
            strip = self._gallery.of_any_samples(self.count, self.seed)
            return draw_strips([strip], state.store.files.url), f"{len(strip.tiles)} samples"
        cards = make_cards(state, self.count, self.options.source, self.options, self.trusted, self.seed, self.warn)
        scores, summary = sorted(card.psnr for card in cards if card.psnr is not None), f"{len(cards)} samples"
        if scores:
            summary += f", PSNR {scores[0]:.1f} to {scores[-1]:.1f} dB"
        return draw_sheet(cards, title_of(state)), summary

    def of_dropped(self, where: Sequence[str], dedup: str | None) -> tuple[Image.Image, str]:
        request = Request(datasets=[self.state.ledger.folder.location("")], where=where, dedup=dedup)
        strips, summary = self._gallery.of_dropped(request, self.count, self.seed)
        return draw_strips(strips, summary), summary
