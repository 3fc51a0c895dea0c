"""Decides, from the headers of a sample's files, where each view is cut."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from wdsprep.dataset import keys
from wdsprep.errors import NotDamage, Rejected
from wdsprep.media.images.decode import read_header
from wdsprep.media.images.geometry import Crop, aligned, chance_of, choose_crop, has_same_shape
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.pipeline.stages.files import Film, Films, Picture
from wdsprep.pipeline.stages.items import UNALIGNED, UNMASKED
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Sample, SampleFile, Size

_CROP_STREAM = 2  # 0 and 1 are the noise of a latent and of its mirror image


class PlannedCut(NamedTuple):
    image: str
    crop: Crop
    note: str = ""


class Planned(NamedTuple):
    cuts: Mapping[str, PlannedCut]  # by view, for those that the sample has
    files: Mapping[str, Picture | Film]  # by the name of the image


@contextmanager
def in_its_file(image: str) -> Iterator[None]:
    """Says in which of a sample's files a fault lies, unless that is the main one."""
    try:
        yield
    except Rejected as rejected:
        if image == MAIN:
            raise
        raise Rejected(rejected.reason, f"its {image[1:]}: {rejected.detail}") from None


def recorded_geometry(sample: Sample, size: Size, crop: Crop, work: Work) -> dict[str, object]:
    """What a sample's JSON member says of its main image, which was read at `size`."""
    if sample.original_size:
        has_border = work.recipe.source.download.resize_mode == "border"
        size, crop = sample.original_size, crop.in_original(size, sample.original_size, has_border)
    boxes = {"crop": crop.source_box, "crop_top_left": crop.top_left, "size": crop.size}
    return {"width": size[0], "height": size[1]} | {name: list(box) for name, box in boxes.items()}


class _Cutter:
    def __init__(self, sample: Sample, seed: Sequence[int], position: int, work: Work, films: Films) -> None:
        self._sample, self._seed, self._position, self._work = sample, seed, position, work
        self._films = films
        self.files: dict[str, Picture | Film] = {}
        self._main_chance: float | None = None

    def _picture(self, data: bytes) -> Picture:
        with self._work.handling(self._position):
            return Picture(data, read_header(data, self._work.recipe.limits))

    def _opened(self, name: str, file: SampleFile) -> Picture | Film:
        film = self._work.recipe.video and self._films.open(name, file, self._work.handling(self._position))
        return film or self._picture(file.read())

    def _size(self, name: str) -> Size:
        sample = self._sample
        if name not in sample.images:
            seen = [*(f".{suffix}" for suffix in sample.others), *sample.fields]
            raise Rejected("no_view", f"it has no {name[1:]}, only {', '.join(['its image', *seen[:20]])}")
        if name not in self.files:
            with in_its_file(name):
                self.files[name] = self._opened(name, sample.images[name].held())
        return self.files[name].size

    def _drawn(self, *stream: int) -> float:
        """A clip's KEY is known only after it has been scaled, so its crop follows from its video's digest."""
        seed = self._seed
        if isinstance(main := self.files.get(MAIN), Film):
            seed = self._work.recipe.seed, *keys.seed_of_file(main.sha256)
        return np.random.default_rng([*seed, _CROP_STREAM, *stream]).random()

    def _recorded_chance(self, record: dict[str, object]) -> float:
        """One that gives the crop of a prepared dataset's sample."""
        spec, size = self._work.recipe.image, self._size(MAIN)
        for chance in (self._drawn(), chance_of(spec, size, record["crop_top_left"])):  # type: ignore[arg-type]
            geometry = recorded_geometry(self._sample, size, choose_crop(spec, size, chance), self._work)
            if geometry.items() <= record.items():
                return chance
        raise NotDamage(f"the image of {record['source_key']} is not the one that was encoded: it has another size")

    def _chance(self, view: View) -> float:
        """It places the main image's random crop."""
        if self._main_chance is None and self._sample.earlier and self._work.keeps_the_cut:
            self._main_chance = self._recorded_chance(dict(self._sample.earlier.record))
        if self._main_chance is None and view.spec.crop == "random":
            self._main_chance = self._drawn()
        return self._main_chance or 0.0

    def _from_kept_image(self, view: str, kept: bytes) -> PlannedCut | None:
        if not kept:  # the stored sample lacks the view
            return None
        picture = self.files[view] = self._picture(kept)
        return PlannedCut(view, choose_crop(ImageSpec(crop="none"), picture.size))

    def _of_main_image(self, view: View, note: str = "") -> PlannedCut:
        size = self._size(MAIN)
        if view.name == MAIN:
            self._work.recipe.filter.check_size(size)
        return PlannedCut(MAIN, choose_crop(view.spec, size, self._chance(view)), note)

    def _on_its_own(self, view: View, spec: ImageSpec, note: str = "") -> PlannedCut:
        size = self._size(view.image)
        return PlannedCut(view.image, choose_crop(spec, size, self._drawn(zlib.crc32(view.image.encode()))), note)

    def _aligned(self, view: View) -> PlannedCut:
        size, main = self._size(view.image), self._size(MAIN)
        if has_same_shape(main, size, view.max_stretch):
            return PlannedCut(view.image, aligned(self._of_main_image(view).crop, main, size))
        if view.if_unaligned:
            return self._on_its_own(view, view.if_unaligned, UNALIGNED)
        raise Rejected("other_aspect", "the image is {}x{}, and its {} {}x{}".format(*main, view.image[1:], *size))

    def cut(self, view: View) -> PlannedCut | None:
        """None for an optional view that the sample lacks."""
        if self._sample.earlier and view.name in self._sample.earlier.crops:
            return self._from_kept_image(view.name, self._sample.earlier.crops[view.name])
        if view.image == MAIN:
            return self._of_main_image(view)
        if view.video:  # also a view that is cut on its own goes by the main video's pace and digest
            self._size(MAIN)
        if view.image not in self._sample.images and not view.needs_file:
            return None if view.is_optional else self._of_main_image(view, UNMASKED)
        return self._aligned(view) if view.is_aligned else self._on_its_own(view, view.spec)


def plan_cuts(sample: Sample, seed: Sequence[int], position: int, work: Work, films: Films) -> Planned:
    """Raises Rejected."""
    cutter = _Cutter(sample, seed, position, work, films)
    cuts = {view.name: cut for view in work.views if (cut := cutter.cut(view))}
    for view, needed_by, multiple in work.multiples:
        if view in cuts and any(side % multiple for side in cuts[view].crop.size):
            raise Rejected("indivisible_size", f"{needed_by} needs sides that divide by {multiple}")
    return Planned(cuts, cutter.files)
