"""Previews for cleaning: samples with their measures, what a condition would drop, and groups of duplicates."""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from wdsprep.audit.originals import find_originals
from wdsprep.audit.preview import any_places, kept_images, latent_decoder
from wdsprep.audit.sheet import TILE, TILES_ACROSS, Strip, Tile
from wdsprep.audit.state import State
from wdsprep.dataset.columns import MEASURES, RECORD
from wdsprep.dataset.reader import Place
from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.remixing.decide.dropped import DUPLICATE, Line
from wdsprep.remixing.job import scratch_job
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.storage.addresses import without_credentials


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
        reader, latent = self.state.reader, self.state.manifest.latent
        for name in kept_images(reader):
            return reader.sample(*place, [name])[1][name].transpose(1, 2, 0)
        if not latent:
            return None
        decode = latent_decoder(self.state, self.options, self.trusted)
        return decode(reader.sample(*place, [latent.name])[1][latent.name])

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
        reader, in_order, tiles = self.state.reader, sorted(set(places)), {}
        originals = self._originals(in_order)
        for place in in_order:
            key, stored = reader.sample(*place, [x.name for x in (RECORD, MEASURES) if x.name in reader.columns])
            record, measures = stored[RECORD.name], stored.get(MEASURES.name)
            lines = [without_credentials(record["source_key"]) or key, f"{record['width']} x {record['height']}"]
            if measures:
                lines.append(f"sharpness {measures['sharpness']:.0f}, contrast {measures['contrast']:.0f}")
            pixels = originals[key] if key in originals else self._stored_picture(place)
            tiles[key] = Tile(pixels, lines)
        return tiles

    def of_any_samples(self, count: int, seed: int) -> Strip:
        tiles = self.tiles(any_places(self.state.reader, count, seed)[:count])
        return Strip("Samples and their measures", list(tiles.values()))

    def tiles_of_keys(self, keys: Sequence[str]) -> dict[str, Tile]:
        reader = self.state.reader
        places = reader.places_of(keys, range(len(reader.shards)))
        return self.tiles(places.values()) if places else {}


@dataclass(frozen=True)
class _Chosen:
    counts: Counter[str]  # of all that would be dropped, by reason
    filtered: list[Line]
    groups: list[list[Line]]  # the first of each stays

    @property
    def lines(self) -> list[Line]:
        return [*self.filtered, *(line for group in self.groups for line in group)]


def _choose(lines: Iterable[Line], count: int, seed: int) -> _Chosen:
    """They stay in the order in which they are stored."""
    counts, draws = Counter[str](), random.Random(seed)
    filtered: list[tuple[float, int, Line]] = []  # a heap of those with the highest random numbers
    groups: dict[tuple[int, str], list[Line]] = {}
    for position, line in enumerate(lines):
        counts[line["reason"]] += 1
        if line["reason"] != DUPLICATE:
            heapq.heappush(filtered, (draws.random(), position, line))
            if len(filtered) > count:
                heapq.heappop(filtered)
            continue
        kept = line["kept"]
        group = groups.setdefault((kept["dataset"], kept["key"]), [kept])
        if len(group) < TILES_ACROSS:
            group.append(line)
    all_groups, in_order = list(groups.values()), sorted(filtered, key=lambda entry: entry[1])
    shown = sorted(draws.sample(range(len(groups)), min(count, len(groups))))
    return _Chosen(counts, [line for _, _, line in in_order], [all_groups[number] for number in shown])


def strips_of_dropped(galleries: Sequence[Gallery], request: Request, count: int, seed: int) -> tuple[list[Strip], str]:
    """Up to `count` samples that fail a condition and `count` groups, and a sentence with the full counts.

    There is a gallery for each dataset that the request reads, such as each side of a split.
    """
    with scratch_job(request, quiet=True) as job:
        _, decider = job.survey_alone()
        chosen = _choose(decider.choose()[1].lines(), count, seed)
    if not chosen.counts:
        return [], "no sample would be dropped"
    tiles = [
        gallery.tiles_of_keys([line["key"] for line in chosen.lines if line["dataset"] == number])
        for number, gallery in enumerate(galleries)
    ]

    def tile(line: Line, heading: str) -> Tile:
        """A sample that would stay under a new KEY cannot be looked up."""
        return tiles[line["dataset"]].get(line["key"], Tile(None, [line["source_key"]])).with_line(heading)

    strips = []
    if chosen.filtered:
        failing = [tile(line, line["detail"]) for line in chosen.filtered]
        strips.append(Strip("Each of these fails a condition of --where", failing))
    for stays, *dropped in chosen.groups:
        strips.append(Strip("A group of duplicates", [tile(stays, "stays"), *(tile(x, "dropped") for x in dropped)]))
    total = sum(gallery.state.manifest.samples for gallery in galleries)
    verdict = f"{chosen.counts.total():,} of {total:,} samples would be dropped"
    return strips, f"{verdict} ({describe_counts(chosen.counts)})"
