"""Sound archives that other tools have packed in less usual ways."""

import re
import struct

import kit
import pytest
import zstandard

from wdsprep import UsageError

DATA = kit.tar_bytes(kit.pairs(range(4)))
NO_VAE = {"vae": "none", "image.keep": True}


def like_pzstd(data):
    """Several frames, each behind a skippable frame that holds its size."""
    frames = map(zstandard.compress, (data[: len(data) // 2], data[len(data) // 2 :]))
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)


def with_a_long_window(data):
    """As `zstd --long=31` packs a stream whose size it does not know."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = packer.compress(data) + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 2**31
    return packed


@pytest.mark.parametrize("pack", [like_pzstd, with_a_long_window])
def test_every_kind_of_zstd_is_read(tmp_path, encode, pack):
    sources = [kit.write(tmp_path / name, pack(DATA)) for name in ("a.tar.zst", "no-suffix")]
    assert kit.captions(encode(sources, NO_VAE)) == kit.numbered(range(4)) * 2
    table = kit.write(tmp_path / "t.csv.zst", pack(b"key,text\n00001,one\n00003,three\n"))
    fields = NO_VAE | {"join.table": table, "join.on": "key", "join.caption": "text"}
    assert kit.captions(encode(sources[0], fields)) == ["one", "three"]


@pytest.mark.parametrize("extra", [{}, {"metadata.csv": "file_name,text\n00000.jpg,a\n"}], ids=["plain", "table"])
def test_a_zip_in_deflate64_is_refused_and_not_called_damaged(tmp_path, encode, extra):
    data = kit.zip_bytes(kit.pairs(range(2)) | extra)
    data = re.sub(rb"(?s)(PK\x03\x04.{4}|PK\x01\x02.{6})\x08\x00", lambda header: header[1] + b"\x09\x00", data)
    with pytest.raises(UsageError, match="Deflate64.*unpack it"):
        encode(kit.write(tmp_path / "a.zip", data), NO_VAE, accept_damaged=True)
