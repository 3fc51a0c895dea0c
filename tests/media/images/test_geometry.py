import kit
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.images.decode import decode_whole, read_header
from wdsprep.media.images.geometry import choose_crop
from wdsprep.media.images.resize import cut_pixels, least_share
from wdsprep.media.images.spec import ImageSpec

sides = st.integers(1, 6000)


def load(image, chance=0.5, **fields):
    data, spec = kit.saved(image, "PNG"), ImageSpec(**fields)
    header = read_header(data, Limits())
    crop = choose_crop(spec, header.size, chance)
    return cut_pixels(decode_whole(data, header, spec, least_share(crop, spec)), crop, spec, exact=True), crop


def middle(image, width, height):
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def resize_center(image):
    scale = 32 / min(image.size)
    return middle(image.resize([int(side * scale + 0.5) for side in image.size], Image.BICUBIC), 32, 32)


def wide(image):
    canvas = Image.new("RGB", (32, 32))
    canvas.paste(
        middle(image, image.width, round(32 * image.height / image.width)).resize((32, 13), Image.LANCZOS), (0, 9)
    )
    return canvas


CROPS = {
    "none": ({}, lambda image: image),
    "stretch": ({"size": "40x24", "resample": "lanczos"}, lambda image: image.resize((40, 24), Image.LANCZOS)),
    "center": ({"size": 32, "resample": "lanczos"}, lambda image: kit.center_crop(image, 32, Image.LANCZOS)),
    "resize-center": ({"size": 32}, resize_center),
    "adm": ({"size": 32}, lambda image: kit.adm_crop(image, 32)),
    "wide": ({"size": "32x13", "resample": "lanczos"}, wide),
}


@pytest.mark.parametrize("size", [(32, 32), (65, 64), (301, 139), (45, 200)])
@pytest.mark.parametrize("crop", CROPS)
def test_each_crop_gives_pillows_pixels(crop, size):
    fields, reference = CROPS[crop]
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    np.testing.assert_array_equal(load(image, crop=crop, **fields)[0], reference(image))


@pytest.mark.parametrize("size", [(31, 31), (400, 100)])
def test_wide_drops_what_is_too_small(size):
    with pytest.raises(Rejected, match="too_small"):
        load(kit.picture(0, size), crop="wide", size="32x13")


@pytest.mark.parametrize("crop", ["center", "resize-center", "random", "adm"])
def test_a_sliver_needs_no_large_buffer(crop, monkeypatch):
    real, sizes = Image.Image.resize, []
    monkeypatch.setattr(Image.Image, "resize", lambda self, size, *a: sizes.append(size) or real(self, size, *a))
    assert load(Image.new("RGB", (1, 5000), "red"), crop=crop)[0].tolist() == [[[255, 0, 0]] * 256] * 256
    assert sizes == [(256, 256)]


@given(
    sides,
    sides,
    st.integers(1, 700),
    st.integers(1, 700),
    st.sampled_from(["center", "resize-center", "random", "adm"]),
    st.floats(0, 1, exclude_max=True),
)
def test_a_crop_has_the_target_size_and_lies_inside(width, height, target_width, target_height, kind, chance):
    crop = choose_crop(ImageSpec(size=(target_width, target_height), crop=kind), (width, height), chance)
    assert crop.size == (target_width, target_height)
    for (left, top, right, bottom), outer in ((crop.window, crop.resized), (crop.source_box, (width, height))):
        assert 0 <= left <= right <= outer[0]
        assert 0 <= top <= bottom <= outer[1]
    assert (
        crop.source_box[2] - crop.source_box[0] >= width - 1
        or crop.source_box[3] - crop.source_box[1] >= height - 1
        or kind == "adm"
    )


def test_the_recorded_box_and_corner_are_where_the_pixels_came_from():
    image = kit.picture(0, (400, 100))
    pixels, crop = load(image, 0.25, crop="random", size=50)
    assert (crop.source_box, crop.top_left) == ((74, 0, 174, 100), (0, 37))
    assert kit.psnr(pixels, image.crop(crop.source_box).resize((50, 50))) > 45
    assert load(image, crop="center", size=50)[1].top_left == (0, 75)


@given(sides, sides, st.sampled_from([256, 512, 1024]), st.sampled_from([16, 32, 64]))
def test_the_bucket_is_the_nearest_in_aspect(width, height, size, step):
    spec = ImageSpec(size=size, buckets={"step": step})
    chosen = spec.output_size((width, height))
    assert all(w % step == h % step == 0 and w * h <= size * size and max(w / h, h / w) <= 4 for w, h in spec.sizes)
    gaps = {bucket: abs(np.log(bucket[0] / bucket[1] * height / width)) for bucket in spec.sizes}
    assert gaps[chosen] <= min(gaps.values()) + 1e-8


def test_the_default_buckets_hold_sdxls():
    assert {(1024, 1024), (1152, 896), (832, 1216), (1344, 768), (512, 2048)} <= set(
        ImageSpec(size=1024, buckets=True).sizes
    )
