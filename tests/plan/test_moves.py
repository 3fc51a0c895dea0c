"""A source under another name is recognised or refused, and never counts twice."""

import os
import re
import shutil

import kit
import pytest

from wdsprep import UsageError

NO_VAE = {"vae": "none"}


@pytest.fixture
def source(tmp_path):
    """Two tars of one size and one time."""
    folder = kit.write_tars(tmp_path / "in", 2, 2)
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    assert len({path.stat().st_size for path in folder.iterdir()}) == 1
    return folder


def forget_pictures(out):
    """As in a dataset of an earlier release."""
    for path in out.glob(".wdsprep/receipts/*"):
        kit.edit_json(path, lambda receipt: receipt | {"content": None})


@pytest.mark.parametrize("part", [None, (0, 2), (1, 2)])
def test_renamed_tars_are_encoded_once(source, encode, part):
    expected = kit.digests(encode(source, NO_VAE))
    out = encode(source, NO_VAE, part=part)
    times = kit.receipt_times(out)
    (source / "000.tar").rename(source / "z.tar")
    assert kit.digests(encode(source, NO_VAE, out)) == expected
    (source / "001.tar").rename(source / "a.tar")
    assert kit.digests(encode(source, NO_VAE, out)) == expected
    assert times.items() <= kit.receipt_times(out).items()


def test_a_source_that_is_also_mounted_elsewhere_is_encoded_once(tmp_path, source, encode):
    out = encode(source, NO_VAE, part=(0, 2))
    elsewhere = shutil.copytree(source, tmp_path / "mount")
    assert kit.captions(encode(elsewhere, NO_VAE, out)) == kit.numbered(range(4))


@pytest.mark.parametrize("kind", ["tars", "photos"])
def test_a_copy_with_new_times_is_not_encoded_again(tmp_path, source, encode, kind):
    if kind == "photos":
        source = kit.write_files(tmp_path / "photos", kit.pairs(range(4)))
        os.utime(source / "00000.jpg", (1e9, 1e9))
    times = kit.receipt_times(out := encode(source, NO_VAE))
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    for _ in range(2):
        assert kit.captions(encode(copy, NO_VAE, out)) == kit.numbered(range(4))
    assert kit.receipt_times(out) == times


@pytest.mark.parametrize("packing", ["folder", "tar"])
def test_a_source_that_is_renamed_and_edited_does_not_count_twice(tmp_path, encode, packing):
    write = kit.write_tar if packing == "tar" else kit.write_files
    old, new = (tmp_path / f"{name}.{packing}" for name in ("photos", "photos-clean"))
    out = encode(write(old, kit.pairs(range(6))), NO_VAE)
    keys = [sample["key"] for sample in kit.samples(out)]
    write(old.rename(new), kit.pairs(range(6)) | {"00003.txt": "fixed"})
    with pytest.raises(UsageError, match=f"{re.escape(str(old))}.*{re.escape(str(new))}.*--update"):
        encode(new, NO_VAE, out)
    encode(new, NO_VAE, out, update=True)
    assert kit.captions(out) == [*kit.numbered(range(3)), "fixed", *kit.numbered([4, 5])]
    assert [sample["key"] for sample in kit.samples(out)] == keys


def test_a_delivery_with_the_same_file_names_is_new_data(tmp_path, encode):
    def delivery(name, numbers):
        files = {f"{place}.jpg": kit.jpeg(number) for place, number in enumerate(numbers)}
        return kit.write_files(tmp_path / name / "photos", files)

    out = encode(delivery("monday", [0, 1, 2]), NO_VAE)
    shutil.rmtree(tmp_path / "monday")
    assert kit.manifest(encode(delivery("tuesday", [0, 4, 5]), NO_VAE, out, missing="keep"))["samples"] == 6


def test_another_tar_of_the_same_size_and_time_is_new_data_even_if_the_first_is_gone(source, encode):
    out = encode(source / "000.tar", NO_VAE)
    (source / "000.tar").unlink()
    assert kit.captions(encode(source / "001.tar", NO_VAE, out)) == kit.numbered(range(4))


def test_with_no_known_picture_the_version_decides_unless_two_sources_have_it(source, encode):
    forget_pictures(out := encode(source, NO_VAE))
    (source / "001.tar").rename(source / "b.tar")
    assert kit.captions(encode(source, NO_VAE, out)) == kit.numbered(range(4))
    (source / "000.tar").rename(source / "a.tar")
    with pytest.raises(UsageError, match="may be .*00..tar or .*00..tar"):
        encode(source, NO_VAE, out)


def test_a_tar_that_has_moved_to_a_server_is_not_encoded_again(source, site, encode):
    times = kit.receipt_times(out := encode(source, NO_VAE))
    url = site.add("uploaded.tar", (source / "001.tar").read_bytes())
    (source / "001.tar").unlink()
    assert kit.captions(encode([source, url], NO_VAE, out)) == kit.numbered(range(4))
    assert kit.receipt_times(out) == times


def test_with_no_known_picture_a_renamed_and_edited_folder_does_not_count_twice_either(tmp_path, encode):
    forget_pictures(out := encode(kit.write_files(tmp_path / "photos", kit.pairs(range(2))), NO_VAE))
    renamed = kit.write_files((tmp_path / "photos").rename(tmp_path / "clean"), {"00001.txt": "fixed"})
    with pytest.raises(UsageError, match="--update --missing drop"):
        encode(renamed, NO_VAE, out)
    assert kit.captions(encode(renamed, NO_VAE, out, update=True, missing="drop")) == ["caption 0", "fixed"]


def test_a_different_copy_replaces_a_source_that_is_still_there_only_when_told(tmp_path, encode):
    first, fewer = (kit.write_files(tmp_path / name, kit.pairs(range(n))) for name, n in (("all", 12), ("some", 9)))
    out = encode(first, {"vae": "none"})
    with pytest.raises(UsageError, match="To store both, name both"):
        encode(fewer, {"vae": "none"}, out=out, update=True)
    assert len(kit.samples(out)) == 12
    assert len(kit.samples(encode(fewer, {"vae": "none"}, out=out, update=True, missing="drop"))) == 9


def test_a_folder_that_is_moved_into_another_does_not_count_twice(tmp_path, encode):
    out = encode(first := kit.write_files(tmp_path / "photos", kit.pairs(range(4))), NO_VAE)
    (tmp_path / "outer").mkdir()
    first.rename(tmp_path / "outer/inner")
    with pytest.raises(UsageError, match="--missing drop"):
        encode(tmp_path / "outer", NO_VAE, out=out)
    assert len(kit.samples(encode(tmp_path / "outer", NO_VAE, out=out, update=True, missing="drop"))) == 4
