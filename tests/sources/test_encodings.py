"""Captions, tables and names in legacy encodings. tests/test_text.py has the rules; here they meet each source."""

import kit
import pytest

from wdsprep import UsageError

TWO = {"a.jpg": kit.jpeg(0), "b.jpg": kit.jpeg(1)}
NO_VAE = {"vae": "none"}


@pytest.mark.parametrize("packing", ["folder", "zip", "tar", "tar.gz"])
def test_one_legacy_encoding_is_read_and_two_are_refused(tmp_path, encode, packing):
    files = TWO | {"a.txt": "窓辺に座る猫".encode("cp932"), "b.txt": "雪の中の二匹の犬"}
    assert kit.captions(encode(kit.packed(tmp_path / "1", packing, files), NO_VAE)) == [
        "窓辺に座る猫",
        "雪の中の二匹の犬",
    ]
    files["b.txt"] = "кошка сидит на окне".encode("cp1251")
    with pytest.raises(UsageError, match=r"a\.txt .*b\.txt .*source\.encoding"):
        encode(kit.packed(tmp_path / "2", packing, files), NO_VAE, tmp_path / "refused")
    assert not list(tmp_path.glob("refused/*.tar"))


def test_gbk_in_caption_files_and_a_table_is_right_or_asks_for_the_setting(tmp_path, encode):
    """The detector takes English with Chinese quotation marks for another encoding."""
    texts = ["一只猫坐在窗台上", "a cat’s “toy”", "雪地里的两只狗"]
    files = {"a.txt": texts[0], "b.txt": texts[1], "metadata.csv": f"file_name,text\nc.jpg,{texts[2]}\n"}
    files = {name: text.encode("gbk") for name, text in files.items()}
    source = kit.write_files(tmp_path / "in", TWO | {"c.jpg": kit.jpeg(2)} | files)
    assert kit.captions(encode(source, NO_VAE | {"source.encoding": "GBK"}, tmp_path / "named")) == texts
    try:
        assert kit.captions(encode(source, NO_VAE, tmp_path / "detected")) == texts
    except UsageError as error:
        assert "source.encoding" in str(error)
        assert not list(tmp_path.glob("detected/*.tar"))


def test_a_lone_caption_in_cp932_needs_no_setting(tmp_path, encode):
    source = kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0), "a.txt": "窓辺に座る猫".encode("cp932")})
    assert kit.captions(encode(source, NO_VAE)) == ["窓辺に座る猫"]


def test_tables(tmp_path, encode):
    texts = ["雪地里的两只狗", "一只猫坐在窗台上"]
    table = "file_name,text\na.jpg,{}\nb.jpg,{}\n".format(*texts).encode("gbk")
    captioned = kit.write_files(tmp_path / "1", TWO | {"metadata.csv": table})
    join = {"join.table": captioned / "metadata.csv", "join.on": "key", "join.caption": "text"}
    assert kit.captions(encode(captioned, NO_VAE)) == texts
    assert kit.captions(encode(kit.write_files(tmp_path / "2", TWO), NO_VAE | join)) == texts


def test_the_names_in_a_zip(tmp_path, encode):
    archive = kit.zip_bytes({"XXXX/a.jpg": kit.jpeg(0), "dog/b.jpg": kit.jpeg(1)})
    source = kit.write(tmp_path / "a.zip", archive.replace(b"XXXX", "小猫".encode("gbk")))
    assert kit.manifest(encode(source, NO_VAE | {"source.encoding": "gbk"}))["classes"] == ["dog", "小猫"]


def test_a_wrong_encoding_is_named(tmp_path, encode):
    source = kit.write_files(tmp_path / "in", TWO | {"a.txt": b"caf\xe9", "b.txt": "fine"})
    with pytest.raises(UsageError, match=r"a\.txt is neither UTF-8 nor gbk.*source\.encoding"):
        encode(source, NO_VAE | {"source.encoding": "gbk"})
    with pytest.raises(UsageError, match="such as gbk"):
        encode(source, NO_VAE | {"source.encoding": "chinese-ish"})
