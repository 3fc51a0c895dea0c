import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep.text import Decoder, decode_text

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_text_comes_back_from_unicode(text, encoding):
    assert decode_text(text.encode(encoding)) == text
    data = text.encode(encoding)
    assert "".join(Decoder().lines(io.BytesIO(data), data[:1024], 10**6)) == text


@pytest.mark.parametrize(
    "data", [b"\xfe\xff" + "the caf\xe9’s".encode("utf-16-be"), "the caf\xe9’s".encode("utf-16-be")]
)
def test_big_endian_utf16(data):
    assert decode_text(data) == "the caf\xe9’s"


def test_a_table_that_was_joined_from_utf8_and_windows_1252():
    data = "猫,caf\xe9\n".encode() + "cat’s,caf\xe9\n".encode("cp1252")
    assert list(Decoder().lines(io.BytesIO(data), data, 100)) == ["猫,caf\xe9\n", "cat’s,caf\xe9\n"]
