import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from wdsprep import UsageError
from wdsprep.text import Decoder, plain_digits

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))
CHINESE = st.text(st.characters(min_codepoint=0x4E00, max_codepoint=0x9FA5), min_size=1)
SETS = {
    "cp1252": ["the cat’s “toy”", "a piñata at a party", "crème brûlée on a plate", "a café in Tromsø", "only £5"],
    "cp1250": ["żółty kot śpi na śniegu", "dwa psy biegną przez łąkę"],
    "cp1251": ["кошка сидит на окне", "две собаки в снегу"],
    "gbk": ["一只猫坐在窗台上", "雪地里的两只狗", "a cat’s “toy”"],
    "cp932": ["窓辺に座る猫", "雪の中の二匹の犬"],
    "euc-kr": ["창가에 앉은 고양이", "눈 속의 개 두 마리"],
}


def decode(files, encoding=None):
    decoder = Decoder(encoding)
    return [decoder.decode(data, f"{number}.txt") for number, data in enumerate(files)]


def lines(data, encoding=None):
    return list(Decoder(encoding).lines(io.BytesIO(data), data[:1024], "t.csv", 10**6))


@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from([None, "cp1252", "cp1251"]))
@example("GIF89a on a banner", "utf-8", None)  # the detector takes these two for binary files
@example("a \x1b[32mgreen\x1b[0m cat", "utf-8", None)
def test_any_text_comes_back_from_unicode(text, saved_as, named):
    assert decode([text.encode(saved_as)], named) == [text]
    assert "".join(lines(text.encode(saved_as), named)) == text


@pytest.mark.parametrize("mark", [b"\xfe\xff", b""])
def test_big_endian_utf16(mark):
    assert decode([mark + "the café’s".encode("utf-16-be")]) == ["the café’s"]


@pytest.mark.parametrize("encoding", SETS)
@pytest.mark.parametrize("is_named", [False, True])
def test_one_legacy_encoding_beside_unicode(encoding, is_named):
    texts, named = [f"{text}\n" for text in SETS[encoding]], encoding if is_named else None
    files = ["雪の猫\n".encode(), *(text.encode(encoding) for text in texts), "雪の犬\n".encode(), b"a \\ ~"]
    assert decode(files, named) == lines(b"".join(files), named) == ["雪の猫\n", *texts, "雪の犬\n", "a \\ ~"]


@pytest.mark.parametrize(("one", "other"), [("gbk", "cp932"), ("cp1251", "gbk"), ("euc-kr", "cp1251")])
def test_two_legacy_encodings_are_ambiguous(one, other):
    files = [f"{SETS[encoding][0]}\n".encode(encoding) for encoding in (one, other)]
    with pytest.raises(
        UsageError, match=f"several encodings: 0.txt .* 1.txt reads '{SETS[other][0]}'.*source.encoding"
    ):
        decode(files)
    with pytest.raises(UsageError, match=r"several encodings: t.csv, line 1 .* line 9001 .*source.encoding"):
        lines(files[0] + b"a row in ASCII\n" * 8999 + files[1])


@pytest.mark.parametrize("text", ["naïve", "a crêpe on a plate"])
def test_one_accent_that_the_detector_would_misread_is_refused(text):
    with pytest.raises(UsageError, match=f"0.txt .* could be '{text}' in cp1252 or .*source.encoding"):
        decode([text.encode("cp1252")])
    assert decode([text.encode("cp1252")], "cp1252") == [text]


def test_a_short_word_that_is_also_valid_utf8():
    files = [text.encode("gbk") for text in ("一只猫坐在窗台上", "猫")]
    assert decode(files, "gbk")[1] == "猫"
    with pytest.raises(UsageError, match="1.txt could be 'è' in utf-8 or '猫' in gb18030"):
        decode(files)


@given(CHINESE, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_read_as_such_beside_a_named_encoding(text, saved_as):
    assert decode([text.encode(saved_as)], "gbk") == [text]


@pytest.mark.parametrize(("data", "named"), [(b"caf\xe9", "gbk"), (b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\2", None)])
def test_what_does_not_decode_is_named(data, named):
    with pytest.raises(UsageError, match=r"^0.txt .*source.encoding"):
        decode([data], named)


def test_a_long_table_keeps_its_lines_and_counts_them():
    rows = [f"{number}.jpg,一只猫坐在窗台上\r\n" for number in range(9000)]
    data = "".join(rows).encode("gbk")
    assert lines(data) == rows
    with pytest.raises(UsageError, match="line 9001 is neither UTF-8 nor gbk"):
        lines(data + b"caf\xe9\n", "gbk")
    with pytest.raises(UsageError, match="damaged text"):
        lines("".join(rows).encode("utf-16")[:-1])


@pytest.mark.parametrize(
    ("cell", "plain"),
    [
        ("1,234.5", "1234.5"),
        ("-1.234,5", "-1234,5"),
        ("1\u202f234,5", "1234,5"),
        ("12'345", "12345"),
        ("1,234,567", "1234567"),
        *((text, text) for text in ("1,234", "1.234", "0,123.4", "1,23,4", "1,234,5", "12 34")),
    ],
)
def test_marks_of_thousands_go_unless_they_may_mean_something_else(cell, plain):
    assert plain_digits(cell) == plain
