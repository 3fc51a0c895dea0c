"""Previews for cleaning: samples with their measures, what a condition would drop, and groups of duplicates."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from wdsprep.audit.originals import Place, find_originals
from wdsprep.audit.preview import any_places, kept_images, latent_decoder
from wdsprep.audit.replay import find_rows
from wdsprep.audit.sheet import TILE, TILES_ACROSS, Strip, Tile
from wdsprep.audit.state import State
from wdsprep.dataset.columns import MEASURES, RECORD
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.remixing.decide.dropped import DUPLICATE, Line
from wdsprep.remixing.job import scratch_job
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_counts


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels)
    image.thumbnail((TILE, TILE), Image.Resampling.LANCZOS)
    return np.asarray(image)


@dataclass(frozen=True)
class Gallery:
    state: State
    options: Options
    trusted: bool
    warn: Callable[[str], None]

    def _stored_picture(self, place: Place) -> np.ndarray | None:
        store, latent = self.state.store, self.state.manifest.latent
        for name in kept_images(store):
            return store.sample(*place, [name])[1][name].transpose(1, 2, 0)
        if not latent:
            return None
        decode = latent_decoder(self.state, self.options, self.trusted)
        return decode(store.sample(*place, [latent.name])[1][latent.name])

    def _originals(self, places: Sequence[Place]) -> dict[str, np.ndarray]:
        found = {}
        try:
            for key, decoded in find_originals(self.state, places, self.options):
                found[key] = _thumbnail(decoded.region())
        except (UsageError, SourceError, OSError) as error:
            self.warn(f"showing only what the dataset itself holds: {describe(error)}")
        return found

    def tiles(self, places: Iterable[Place]) -> dict[str, Tile]:
        """By key: the whole source image, or else the kept image or the decoded latent, with what is known of it."""
        store, in_order, tiles = self.state.store, sorted(set(places)), {}
        originals = self._originals(in_order)
        for place in in_order:
            key, stored = store.sample(*place, [x.name for x in (RECORD, MEASURES) if x.name in store.columns])
            record, measures = stored[RECORD.name], stored.get(MEASURES.name)
            lines = [record["source_key"] or key, f"{record['width']} x {record['height']}"]
            if measures:
                lines.append(f"sharpness {measures['sharpness']:.0f}, contrast {measures['contrast']:.0f}")
            pixels = originals[key] if key in originals else self._stored_picture(place)
            tiles[key] = Tile(pixels, lines)
        return tiles

    def of_any_samples(self, count: int, seed: int) -> Strip:
        tiles = self.tiles(any_places(self.state.store, count, seed)[:count])
        return Strip("Samples and their measures", list(tiles.values()))

    def of_dropped(self, request: Request, count: int, seed: int) -> tuple[list[Strip], str]:
        """Up to `count` samples that fail a condition and `count` groups, and a sentence with the full counts."""
        with scratch_job(request, quiet=True) as job:
            _, decider = job.survey_alone()
            chosen = _choose(decider.choose()[1].lines(), count, seed)
        if not chosen.counts:
            return [], "no sample would be dropped"
        keys = [line["key"] for line in chosen.filtered] + [key for group in chosen.groups for key in group]
        tiles, strips = self.tiles(find_rows(self.state, keys).values()), []
        if chosen.filtered:
            failing = [tiles[line["key"]].with_line(line["detail"]) for line in chosen.filtered]
            strips.append(Strip("Each of these fails a condition of --where", failing))
        for stays, *dropped in chosen.groups:
            group = [tiles[stays].with_line("stays"), *(tiles[key].with_line("dropped") for key in dropped)]
            strips.append(Strip("A group of duplicates", group))
        total = sum(chosen.counts.values())
        verdict = f"{total:,} of {self.state.manifest.samples:,} samples would be dropped"
        return strips, f"{verdict} ({describe_counts(chosen.counts)})"


@dataclass(frozen=True)
class _Chosen:
    counts: Counter[str]  # of all that would be dropped, by reason
    filtered: list[Line]
    groups: list[list[str]]  # keys; the first of each stays


def _choose(lines: Iterable[Line], count: int, seed: int) -> _Chosen:
    counts, draws = Counter[str](), random.Random(seed)
    filtered: list[tuple[float, str, Line]] = []  # a heap of those with the highest random numbers
    groups = defaultdict[str, list[str]](list)
    for line in lines:
        counts[line["reason"]] += 1
        if line["reason"] != DUPLICATE:
            heapq.heappush(filtered, (draws.random(), line["key"], line))
            if len(filtered) > count:
                heapq.heappop(filtered)
        elif len(groups[line["kept"]["key"]]) < TILES_ACROSS - 1:
            groups[line["kept"]["key"]].append(line["key"])
    shown = sorted(draws.sample(sorted(groups), min(count, len(groups))))
    in_order = sorted((line for _, _, line in filtered), key=lambda line: line["key"])
    return _Chosen(counts, in_order, [[key, *groups[key]] for key in shown])
