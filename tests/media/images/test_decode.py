import io
import struct
import sys
import zlib

import kit
import numpy as np
import pytest
from PIL import Image, ImageOps

from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.images import decode, formats
from wdsprep.media.images.decode import decode_whole
from wdsprep.media.images.geometry import choose_crop
from wdsprep.media.images.resize import cut_pixels, least_share
from wdsprep.media.images.spec import ImageSpec


def load(data, **fields):
    spec, header = ImageSpec(**{"crop": "none"} | fields), decode.read_header(data, Limits())
    crop = choose_crop(spec, header.size)
    return cut_pixels(decode_whole(data, header, spec, least_share(crop, spec)), crop, spec)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png(rows, depth, color_type, width, **chunks):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = struct.pack(">IIBBBBB", width, len(rows), depth, color_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    parts = {"IHDR": header, **chunks, "IDAT": body, "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(name.encode(), data) for name, data in parts.items())


@pytest.mark.parametrize("resample", ["bicubic", "bilinear", "lanczos", "box"])
@pytest.mark.parametrize("size", [64, 256, 700])
def test_photos_are_within_60_db_of_pillow(resample, size):
    import skimage.data

    for pixels in (skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()):
        data = kit.saved(Image.fromarray(pixels), quality=90)
        expected = kit.center_crop(Image.open(io.BytesIO(data)), size, Image.Resampling[resample.upper()])
        assert kit.psnr(load(data, crop="center", size=size, resample=resample), expected) >= 60


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(format, orientation):
    tagged = kit.picture(0)
    tagged.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(tagged)
    data = kit.saved(kit.picture(0), format, exif=exif(orientation), quality=100)
    assert decode.read_header(data, Limits()).size == upright.size
    assert kit.psnr(load(data), upright) > 28


JPEGS = {
    "grey": lambda image: kit.saved(image.convert("L")),
    "cmyk": lambda image: kit.saved(image.convert("CMYK")),
    "progressive": lambda image: kit.saved(image, progressive=True),
    "rotated": lambda image: kit.saved(image, exif=exif(6)),
    "profiled": lambda image: kit.saved(image, icc_profile=kit.swapped_profile()),
    "broken exif": lambda image: kit.saved(image, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"),
    "broken profile": lambda image: kit.saved(image, icc_profile=b"nonsense"),
    "stray bytes": lambda image: kit.saved(image).replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
}


@pytest.mark.parametrize("kind", JPEGS)
def test_the_fast_path_agrees_with_pillow(kind, monkeypatch):
    data = JPEGS[kind](kit.picture(1, (97, 71)))
    fast = load(data)
    monkeypatch.setattr(decode, "_decode_jpeg", lambda *_: None)
    np.testing.assert_array_equal(fast, load(data))
    if kind != "profiled":
        np.testing.assert_array_equal(fast, ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_profile_is_converted_to_srgb(format):
    data = kit.saved(kit.picture(2), format, icc_profile=kit.swapped_profile())
    stored = np.asarray(Image.open(io.BytesIO(data)))
    assert kit.psnr(load(data), stored[..., ::-1]) > 45
    np.testing.assert_array_equal(load(data, color="ignore"), stored)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", ["grey", "cmyk", "progressive", "rotated", "stray bytes"])
def test_half_a_jpeg_is_rejected(kind, fast, monkeypatch):
    data = JPEGS[kind](kit.picture(1, (400, 300)))
    if not fast:
        monkeypatch.setattr(decode, "_decode_jpeg", lambda *_: None)
    with pytest.raises(Rejected, match="unreadable_image"):
        load(data[: len(data) // 2])


@pytest.mark.parametrize("data", [b"", b"<html>404</html>", kit.jpeg(0, (400, 300))[:4000] + b"\xff\xd9"], ids=len)
def test_what_is_no_whole_image_is_rejected(data):
    with pytest.raises(Rejected, match="unreadable_image"):
        load(data)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png([bytes([255, 0, 0, 0, 0, 0, 0, 128])], 8, 6, 2), [255, 127]),
        (png([bytes([9, 0, 9, 255])], 8, 4, 2), [255, 9]),
        (png([bytes([0, 1])], 8, 3, 2, PLTE=bytes([1, 2, 3, 7, 7, 7]), tRNS=b"\0"), [255, 7]),
        (png([b"\x80\x80\x01\x01"], 16, 0, 2), [128, 1]),
        (png([b"\x80\x80\x80\x81"], 16, 0, 2, tRNS=b"\x80\x80"), [255, 128]),
        (png([b"\x10\x10" * 3 + b"\x10\x11" * 3], 16, 2, 2, tRNS=b"\x10\x10" * 3), [255, 16]),
        (png([b"\x12"], 4, 0, 2, tRNS=b"\0\x01"), [255, 34]),
        (png([b"\x40\x80"], 8, 0, 2, gAMA=struct.pack(">I", 100_000)), [64, 128]),
    ],
    ids=["rgba", "la", "palette", "grey16", "grey16 key", "rgb16 key", "grey4 key", "gamma"],
)
def test_depth_and_transparency(data, expected):
    assert load(data).tolist() == [[[value] * 3 for value in expected]]


def test_the_background_can_be_chosen():
    assert load(png([bytes([9, 0])], 8, 4, 1), background=(1, 2, 3)).tolist() == [[[1, 2, 3]]]


def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), color) for color in ("red", "blue")]
    assert load(kit.saved(frames[0], "GIF", save_all=True, append_images=frames[1:]))[0, 0].tolist() == [
        255,
        0,
        0,
    ]


def test_a_draft_shows_the_same_crop():
    data = kit.saved(kit.picture(3, (900, 600)), exif=exif(6))
    exact, draft = (load(data, crop="center", size=64, draft=draft) for draft in (False, True))
    assert 35 < kit.psnr(draft, exact) < 90


def with_stray_bytes(data):
    return data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)


def with_odd_scan_header(data):
    """As some phones write it."""
    return data.replace(b"\x00\x3f\x00", b"\x00\x00\x00", 1)


HARMLESS = [with_stray_bytes, with_odd_scan_header, lambda data: data.replace(b"JFIF\0\x01", b"JFIF\0\x02")]


@pytest.mark.parametrize("spoil", HARMLESS)
def test_a_harmless_warning_hides_no_missing_half(spoil):
    whole = kit.jpeg(1, (200, 150))
    assert spoil(whole) != whole
    np.testing.assert_array_equal(load(spoil(whole)), load(whole))
    with pytest.raises(Rejected, match="premature end"):
        load(spoil(whole)[: len(whole) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("trailer", [b"", bytes(5000), b"maker data " * 500], ids=["bare", "zeros", "text"])
@pytest.mark.parametrize("kind", ["grey", "cmyk", "progressive", "rotated", "profiled", "stray bytes"])
def test_a_jpeg_needs_its_pixels_but_no_end_marker(kind, trailer):
    whole = JPEGS[kind](kit.picture(1, (97, 71)))
    np.testing.assert_array_equal(load(whole[:-2] + trailer), load(whole))
    first_scan = whole.index(b"\xff\xda")
    between_scans = [at for at in range(first_scan, len(whole)) if whole[at : at + 2] in (b"\xff\xda", b"\xff\xc4")]
    for length in [*range(first_scan, len(whole) - 12, 37), *between_scans]:
        with pytest.raises(Rejected, match="unreadable_image"):
            load(whole[:length] + trailer)


def test_a_png_may_have_megabytes_of_metadata():
    data = png([bytes([9])], 8, 0, 1, zTXt=b"history\0\0" + zlib.compress(b"x" * 3_000_000))
    with decode.pillow_settings():
        assert load(data).tolist() == [[[9, 9, 9]]]


def heic(image, **options):
    import pillow_heif

    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=-1, chroma=444, **options)
    return buffer.getvalue()


def jxl(image, **options):
    import pillow_jxl  # noqa: F401

    return kit.saved(image, "JXL", lossless=True, **options)


def test_heic_and_jpeg_xl_come_out_upright_and_in_srgb(tmp_path):
    picture, turned = kit.picture(4, (64, 48)), kit.picture(4, (64, 48)).transpose(Image.Transpose.ROTATE_270)
    assert kit.psnr(load(heic(picture)), picture) > 40
    assert kit.psnr(load(heic(picture, exif=exif(6).tobytes())), turned) > 40
    assert kit.psnr(load(heic(picture, icc_profile=kit.swapped_profile())), np.asarray(picture)[..., ::-1]) > 40
    np.testing.assert_array_equal(load(jxl(picture)), picture)

    jpeg = kit.saved(picture, exif=exif(6), icc_profile=kit.swapped_profile())
    with Image.open(kit.write(tmp_path / "a.jpg", jpeg)) as image:
        repacked = kit.saved(image, "JXL", lossless_jpeg=True)
    assert kit.psnr(load(repacked), load(jpeg)) > 50


def test_a_heic_may_state_its_colours_by_number():
    """CSS Color 4 gives Display P3's (0.9175, 0.2003, 0.1386) for sRGB's red."""
    numbers = {"save_nclx_profile": True, "matrix_coefficients": 6, "full_range_flag": 1}
    p3_red = Image.new("RGB", (64, 64), (234, 51, 35))
    data = heic(p3_red, color_primaries=12, transfer_characteristics=13, **numbers)
    assert np.abs(load(data)[0, 0].astype(int) - [255, 0, 0]).max() <= 6
    with pytest.raises(Rejected, match="HDR"):
        load(heic(p3_red, color_primaries=9, transfer_characteristics=16, **numbers))


@pytest.mark.parametrize(("save", "module", "name"), [(heic, "pillow_heif", "HEIC"), (jxl, "pillow_jxl", "JPEG XL")])
def test_without_the_extra_a_skip_names_it(monkeypatch, save, module, name):
    data = save(kit.picture(0))
    formats._add_heif.cache_clear()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Rejected, match=rf"a {name} image needs .*\[formats\]"):
        load(data)
