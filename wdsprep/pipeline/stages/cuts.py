"""Decides, from the headers of a sample's images, where each view is cut."""

import zlib
from collections.abc import Sequence

import numpy as np

from wdsprep.errors import NotDamage, Rejected
from wdsprep.media.images.decode import Header, read_header
from wdsprep.media.images.geometry import Crop, aligned, chance_of, choose_crop, has_same_shape
from wdsprep.media.images.spec import ImageSpec, View
from wdsprep.pipeline.stages.items import UNALIGNED, UNMASKED, Cut
from wdsprep.pipeline.work import Work
from wdsprep.records import MAIN, Sample, SampleFile, Size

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

    def _opened(self, name: str, file: SampleFile) -> tuple[bytes, Header]:
        if name not in self._images:
            data = file.read()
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
        """It places the main image's random crop."""
        if self._main_chance is None and self._sample.earlier and self._work.keeps_the_cut:
            self._main_chance = self._recorded_chance(dict(self._sample.earlier.record))
        if self._main_chance is None and view.spec.crop == "random":
            self._main_chance = self._drawn()
        return self._main_chance or 0.0

    def _from_kept_image(self, view: str, kept: bytes) -> Cut | None:
        if not kept:  # the stored sample lacks the view
            return None
        data, header = self._opened(view, SampleFile.of(kept))
        return Cut(view, data, header, choose_crop(ImageSpec(crop="none"), header.size))

    def _of_main_image(self, view: View, note: str = "") -> Cut:
        data, header = self._image(MAIN)
        if view.name == MAIN:
            self._work.recipe.filter.check_size(header.size)
        return Cut(MAIN, data, header, choose_crop(view.spec, header.size, self._chance(view)), note)

    def _on_its_own(self, view: View, spec: ImageSpec, note: str = "") -> Cut:
        data, header = self._image(view.image)
        crop = choose_crop(spec, header.size, self._drawn(zlib.crc32(view.image.encode())))
        return Cut(view.image, data, header, crop, note)

    def _aligned(self, view: View) -> Cut:
        (data, header), main = self._image(view.image), self._image(MAIN)[1].size
        if has_same_shape(main, header.size, view.max_stretch):
            return Cut(view.image, data, header, aligned(self._of_main_image(view).crop, main, header.size))
        if view.if_unaligned:
            return self._on_its_own(view, view.if_unaligned, UNALIGNED)
        sizes = "the image is {}x{}, and its {} {}x{}".format(*main, view.image[1:], *header.size)
        raise Rejected("other_aspect", sizes)

    def cut(self, view: View) -> Cut | None:
        """None for an optional view that the sample lacks."""
        if self._sample.earlier and view.name in self._sample.earlier.crops:
            return self._from_kept_image(view.name, self._sample.earlier.crops[view.name])
        if view.image == MAIN:
            return self._of_main_image(view)
        if view.image not in self._sample.images and not view.needs_file:
            return None if view.is_optional else self._of_main_image(view, UNMASKED)
        return self._aligned(view) if view.is_aligned else self._on_its_own(view, view.spec)


def cut_views(sample: Sample, seed: Sequence[int], position: int, work: Work) -> dict[str, Cut]:
    """By view, for those that the sample has. Raises Rejected."""
    cutter = _Cutter(sample, seed, position, work)
    cuts = {view.name: cut for view in work.views if (cut := cutter.cut(view))}
    for view, needed_by, multiple in work.multiples:
        if view in cuts and any(side % multiple for side in cuts[view].crop.size):
            raise Rejected("indivisible_size", f"{needed_by} needs sides that divide by {multiple}")
    return cuts
