"""Which pixels make the output. Plain arithmetic on sizes, so it can be decided from a header."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.errors import Rejected
from wdsprep.media.images import references
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import Size

Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True, slots=True)
class Crop:
    """Cut `region` from the source, halve it `halvings` times, resize it, and cut `window` from that."""

    region: Box
    resized: Size
    window: Box  # may reach past the edges, where it is black
    halvings: int = 0
    # For an aligned picture of another resolution: `region` as shares of its sides, since it falls between pixels.
    shares: tuple[float, ...] | None = None

    @property
    def size(self) -> Size:
        return self.window[2] - self.window[0], self.window[3] - self.window[1]

    @property
    def scale(self) -> tuple[float, float]:
        left, top, right, bottom = self.region
        return self.resized[0] / (right - left), self.resized[1] / (bottom - top)

    @property
    def source_box(self) -> Box:
        """What the output shows, in the upright source's pixels."""
        (x, y), (left, top, right, bottom) = self.scale, self.window
        return (
            self.region[0] + round(left / x),
            self.region[1] + round(max(top, 0) / y),
            self.region[0] + round(right / x),
            self.region[1] + round(min(bottom, self.resized[1]) / y),
        )

    @property
    def top_left(self) -> tuple[int, int]:
        """The output's corner in the whole image at the output's scale: SDXL's crop conditioning."""
        x, y = self.scale
        return round(self.region[1] * y) + max(self.window[1], 0), round(self.region[0] * x) + self.window[0]

    def in_original(self, resized: Size, original: Size, has_border: bool) -> "Crop":
        """For an image that a download has scaled and then cut, or else given a border, around its middle."""
        scales = original[0] / resized[0], original[1] / resized[1]
        scale = max(scales) if has_border else min(scales)
        left, top, right, bottom = (
            round(original[at % 2] / 2 + scale * (edge - resized[at % 2] / 2)) for at, edge in enumerate(self.region)
        )
        return dataclasses.replace(self, region=(left, top, max(right, left + 1), max(bottom, top + 1)))


def _centered(outer: Size, inner: Size) -> Box:
    left, top = (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2
    return left, top, left + inner[0], top + inner[1]


def _ratio(numerator: int, denominator: int) -> int:
    """Rounded half up, in exact arithmetic."""
    return (2 * numerator + denominator) // (2 * denominator)


def _covering(source: Size, target: Size) -> Size:
    """The smallest size with the source's shape that covers the target."""
    if source[0] * target[1] >= source[1] * target[0]:
        return _ratio(source[0] * target[1], source[1]), target[1]
    return target[0], _ratio(source[1] * target[0], source[0])


def _adm(source: Size, target: Size) -> Crop:
    width, height, halvings = *source, 0
    while width >= 2 * target[0] and height >= 2 * target[1]:
        width, height, halvings = width // 2, height // 2, halvings + 1
    scale = max(target[0] / width, target[1] / height)
    resized = round(width * scale), round(height * scale)
    return Crop((0, 0, *source), resized, _centered(resized, target), halvings)


def _wide(source: Size, target: Size) -> Crop:
    rows = round(target[0] * source[1] / source[0])
    if source[0] < target[0] or rows < target[1]:
        raise Rejected("too_small", f"{source[0]}x{source[1]} does not fill the wide crop")
    top = -((target[0] - target[1]) // 2)
    return Crop(_centered(source, (source[0], rows)), target, (0, top, target[0], top + target[0]))


def has_same_shape(main: Size, other: Size, max_stretch: float) -> bool:
    """Whether two aspect ratios differ by no more than this share, or than a rounding of the sides."""
    narrow, wide = sorted((other[0] * main[1], other[1] * main[0]))
    return wide - narrow <= max(*main, *other, max_stretch * wide)


def aligned(crop: Crop, main: Size, other: Size) -> Crop:
    """The main image's crop for another picture of the same scene, as if that had been resized to the main one."""
    if other == main:
        return crop
    shares = tuple(edge / main[at % 2] for at, edge in enumerate(crop.region))
    return Crop((0, 0, *other), crop.resized, crop.window, shares=shares)


def chance_of(spec: ImageSpec, source: Size, top_left: Sequence[int]) -> float:
    """A `chance` that puts a random crop there. It has room to move along one axis only."""
    target = spec.output_size(source)
    room = [covering - side for covering, side in zip(_covering(source, target), target, strict=True)]
    return (max(top_left) + 0.5) / (max(room) + 1)


def choose_crop(spec: ImageSpec, source: Size, chance: float = 0.5) -> Crop:
    """`chance`, in [0, 1), places a random crop."""
    target = spec.output_size(source)
    whole, full = (0, 0, *source), (0, 0, *target)
    if spec.crop in ("none", "stretch") or source in spec.as_is:
        return Crop(whole, target, full)
    if spec.crop in references.RULES:
        resized = references.fit(spec.crop, source, spec.size).resized
        return Crop(whole, resized, _centered(resized, target))
    if spec.crop == "adm":
        return _adm(source, target)
    if spec.crop == "wide":
        return _wide(source, spec.size)
    if spec.crop == "center":
        width = min(source[0], max(1, _ratio(source[1] * target[0], target[1])))
        height = min(source[1], max(1, _ratio(source[0] * target[1], target[0])))
        return Crop(_centered(source, (width, height)), target, full)
    resized = _covering(source, target)
    if spec.crop == "resize-center":
        return Crop(whole, resized, _centered(resized, target))
    left, top = (int(chance * (resized[axis] - target[axis] + 1)) for axis in (0, 1))
    return Crop(whole, resized, (left, top, left + target[0], top + target[1]))


def _shown_part(crop: Crop) -> Box:
    """`source_box`, also for an aligned picture of another resolution."""
    if not crop.shares:
        return crop.source_box
    left, top, right, bottom = (round(share * crop.region[2 + at % 2]) for at, share in enumerate(crop.shares))
    return dataclasses.replace(crop, region=(left, top, max(right, left + 1), max(bottom, top + 1))).source_box


def rescaled(crop: Crop, spec: ImageSpec) -> Crop:
    """What a crop shows, cut from the source again as if it were a picture of its own."""
    left, top, right, bottom = _shown_part(crop)
    own = choose_crop(spec, (max(right - left, 1), max(bottom - top, 1)))
    box = own.region
    return dataclasses.replace(own, region=(left + box[0], top + box[1], left + box[2], top + box[3]))
