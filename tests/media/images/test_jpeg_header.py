"""The quick reading of a JPEG's header agrees with Pillow's, or leaves the file to it."""

import kit
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wdsprep.limits import Limits
from wdsprep.media.images.decode import header_by_pillow, read_header
from wdsprep.media.images.jpeg_header import plain_header


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif.tobytes()


EXTRAS = {
    "icc_profile": st.sampled_from([kit.swapped_profile(), bytes(100_000)]),  # the second takes two segments
    "exif": st.just(turned()),
    "comment": st.just("\xff\xda"),
    "progressive": st.booleans(),
    "restart_marker_rows": st.just(1),
}


@given(st.integers(1, 300), st.sampled_from(["RGB", "L", "CMYK"]), st.fixed_dictionaries({}, optional=EXTRAS))
def test_it_agrees_with_pillow(width, mode, extras):
    file = kit.saved(kit.picture(0, (width, 20)).convert(mode), **extras)
    assert read_header(file, Limits()) == header_by_pillow(file, Limits())
    is_ordinary = mode != "CMYK" and "exif" not in extras and len(extras.get("icc_profile", b"")) < 2**16
    assert bool(plain_header(file)) == is_ordinary


def test_a_file_that_is_cut_in_its_header_is_left_to_pillow():
    file = kit.saved(kit.picture(0), icc_profile=kit.swapped_profile())
    assert not any(plain_header(file[:length]) for length in range(file.rindex(b"\xff\xda")))
