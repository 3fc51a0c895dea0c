"""Previews for cleaning: samples with their numbers, what a condition would drop, and groups of duplicates."""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from wdsprep.audit.choosing import ranked_places
from wdsprep.audit.labels import label_of
from wdsprep.audit.moments import Moments
from wdsprep.audit.preview import Shown, kept_image, latent_decoder, originals, stored_frames
from wdsprep.audit.sheet import TILES_ACROSS, Strip, Tile, as_a_list, wrapped
from wdsprep.audit.state import State
from wdsprep.dataset.reader import Place
from wdsprep.records import Clip
from wdsprep.remixing.decide.dropped import DUPLICATE, Line
from wdsprep.remixing.job import scratch_job
from wdsprep.remixing.request import Request
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.text import counted


@dataclass(frozen=True)
class Gallery:
    state: State
    options: Options
    moments: Moments
    trusted: bool
    warn: Callable[[str], None]

    def _stored_picture(self, place: Place, clip: Clip | None) -> np.ndarray | None:
        reader = self.state.reader
        column = kept_image(reader) or self.state.manifest.latent
        if not column:
            return None
        frames = stored_frames(reader, place, column, latent_decoder(self.state, self.options, self.trusted))
        return None if frames is None else Shown.of(frames, clip, self.moments).pixels

    def tiles(self, places: Iterable[Place], without: str = "") -> dict[Place, Tile]:
        """The whole source image, or else the kept image or the decoded latent, with what is known of it.

        `without` is a number that the caller shows itself.
        """
        in_order, tiles = sorted(set(places)), {}
        found = originals(self.state, in_order, self.options, self.moments, False, self.warn)
        for place in in_order:
            label = label_of(self.state.reader, place)
            numbers = as_a_list(text for name, text in label.numbers.items() if name != without)
            lines = [label.name, label.size, *wrapped(numbers, most=3), *wrapped(label.captions[0], most=2)]
            pixels = found[label.key].pixels if label.key in found else self._stored_picture(place, label.clip)
            tiles[place] = Tile(pixels, lines)
        return tiles

    def along(self, field: str, count: int, seed: int) -> tuple[Strip, str]:
        """Also gives a sentence on what it shows."""
        ranked = ranked_places(self.state.reader, field, count, seed)
        tiles = self.tiles((sample.place for sample in ranked), without=field)
        strip = Strip(
            f"From low to high {field}, each with the share of samples that lies below it",
            [tiles[x.place].with_line(f"{field} {x.value:.4g}  ({x.share_below:.0%})") for x in ranked],
        )
        return (
            strip,
            f"{counted(len(ranked), 'sample')} with {field} from {ranked[0].value:.4g} to {ranked[-1].value:.4g}",
        )

    def tiles_of_keys(self, keys: Sequence[str]) -> dict[str, Tile]:
        reader = self.state.reader
        places = reader.places_of(keys, range(len(reader.shards)))
        tiles = self.tiles(places.values()) if places else {}
        return {key: tiles[place] for key, place in places.items()}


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
