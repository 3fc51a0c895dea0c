"""Decides, from the headers of a sample's images, where each view is cut."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from wdsprep.errors import NotDamage, Rejected
from wdsprep.media.images.decode import Header, read_header
from wdsprep.media.images.geometry import Crop, aligned, chance_of, choose_crop
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.pipeline.stages.items import Cut
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Sample, Size

_CROP_STREAM = 2  # 0 and 1 are the noise of a latent and of its mirror image


def recorded_geometry(sample: Sample, size: Size, crop: Crop, work: Work) -> dict[str, object]:
    """What a sample's JSON member says of its main image, which was read at `size`."""
    if sample.original_size:
        has_border = work.recipe.source.download.resize_mode == "border"
        size, crop = sample.original_size, crop.in_original(size, sample.original_size, has_border)
    boxes = {"crop": crop.source_box, "crop_top_left": crop.top_left, "size": crop.size}
    return {"width": size[0], "height": size[1]} | {name: list(box) for name, box in boxes.items()}


class _Cutter:
    def __init__(self, sample: Sample, seed: Sequence[int], position: int, work: Work) -> None:
        self._sample, self._position, self._work = sample, position, work
        self._seed = seed
        self._images: dict[str, tuple[bytes, Header]] = {}
        self._main_chance: float | None = None

    def _opened(self, name: str, read: Callable[[], bytes]) -> tuple[bytes, Header]:
        if name not in self._images:
            data = read()
            with self._work.handling(self._position):
                self._images[name] = data, read_header(data, self._work.recipe.limits)
        return self._images[name]

    def _image(self, name: str) -> tuple[bytes, Header]:
        sample = self._sample
        if name not in sample.images:
            seen = [*(f".{suffix}" for suffix in sample.others), *sample.fields]
            raise Rejected("no_view", f"it has no {name[1:]}, only {', '.join(['its image', *seen[:20]])}")
        try:
            return self._opened(name, sample.images[name])
        except Rejected as rejected:
            if name == MAIN:
                raise
            raise Rejected(rejected.reason, f"its {name[1:]}: {rejected.detail}") from None

    def _drawn(self, *stream: int) -> float:
        return np.random.default_rng([*self._seed, _CROP_STREAM, *stream]).random()

    def _recorded_chance(self, record: dict[str, object]) -> float:
        """One that gives the crop of a prepared dataset's sample."""
        spec, size = self._work.recipe.image, self._image(MAIN)[1].size
        for chance in (self._drawn(), chance_of(spec, size, record["crop_top_left"])):  # type: ignore[arg-type]
            geometry = recorded_geometry(self._sample, size, choose_crop(spec, size, chance), self._work)
            if geometry.items() <= record.items():
                return chance
        raise NotDamage(f"the image of {record['source_key']} is not the one that was encoded: it has another size")

    def _chance(self, view: View) -> float:
        """It places a random crop. Only a file that is cut on its own has another than the main image."""
        if view.image != MAIN and not view.is_aligned:
            return self._drawn(zlib.crc32(view.image.encode()))
        if self._main_chance is None and self._sample.earlier and self._work.keeps_the_cut:
            self._main_chance = self._recorded_chance(dict(self._sample.earlier.record))
        if self._main_chance is None and view.spec.crop == "random":
            self._main_chance = self._drawn()
        return self._main_chance or 0.0

    def _from_kept_image(self, view: str, kept: bytes) -> Cut:
        data, header = self._opened(view, lambda: kept)
        return Cut(view, data, header, choose_crop(ImageSpec(crop="none"), header.size))

    def cut(self, view: View) -> Cut:
        if self._sample.earlier and view.name in self._sample.earlier.crops:
            return self._from_kept_image(view.name, self._sample.earlier.crops[view.name])
        data, header = self._image(view.image)
        if view.name == MAIN:
            self._work.recipe.filter.check_size(header.size)
        size = self._image(MAIN)[1].size if view.is_aligned else header.size
        crop = choose_crop(view.spec, size, self._chance(view))
        return Cut(view.image, data, header, aligned(crop, size, header.size))


def cut_views(sample: Sample, seed: Sequence[int], position: int, work: Work) -> dict[str, Cut]:
    """By view. Raises Rejected."""
    cutter = _Cutter(sample, seed, position, work)
    cuts = {view.name: cutter.cut(view) for view in work.views}
    for view, needed_by, multiple in work.multiples:
        if any(side % multiple for side in cuts[view].crop.size):
            raise Rejected("indivisible_size", f"{needed_by} needs sides that divide by {multiple}")
    return cuts
