import io
import tarfile

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep.errors import SourceError
from wdsprep.storage import tar

segments = st.text("abé .漢", min_size=1, max_size=60)
archives = st.lists(st.tuples(st.lists(segments, min_size=1, max_size=3).map("/".join), st.binary(max_size=1100)))


def parse(data):
    return [(e.name, data[e.offset : e.offset + e.size]) for e in tar.entries(lambda at, n: data[at : at + n])]


@given(archives, st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_reads_what_tarfile_writes(members, format):
    assert parse(kit.tar_bytes(members, format=format)) == members


def test_reads_a_ustar_prefix_and_concatenated_archives():
    name = "d" * 90 + "/" + "f" * 90
    data = kit.tar_bytes({name: b"1"}, format=tarfile.USTAR_FORMAT) + kit.tar_bytes({"b": b"2"})
    assert parse(data) == [(name, b"1"), ("b", b"2")]


@given(st.lists(st.binary(max_size=1100), min_size=1))
def test_tarfile_reads_what_we_write(contents):
    parts = [tar.header(b"%d.bin" % n, len(x)) + x + tar.padding(len(x)) for n, x in enumerate(contents)]
    with tarfile.open(fileobj=io.BytesIO(b"".join(parts) + tar.END)) as archive:
        assert [archive.extractfile(member).read() for member in archive] == contents


def test_every_cut_before_the_end_marker_is_noticed():
    data = kit.tar_bytes({"a.jpg": b"x" * 700, "é" * 80: b"y" * 512, "c": b""})
    marker = len(data.rstrip(b"\0")) // 512 * 512 + 512
    for length in range(marker + 512):
        with pytest.raises(SourceError, match="cut off"):
            parse(data[:length])
    assert len(parse(data[: marker + 512])) == 3


def test_a_damaged_header_is_noticed():
    data = bytearray(kit.tar_bytes({"a": b"1", "b": b"2"}))
    data[1024] ^= 1
    with pytest.raises(SourceError, match="damaged at byte 1,024"):
        parse(bytes(data))
