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


def forget_sketches(out):
    """As in a dataset of the first release."""
    for path in out.glob(".wdsprep/receipts/*"):
        kit.edit_json(path, lambda receipt: {name: x for name, x in receipt.items() if name != "sketch"})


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
def test_a_copy_with_new_times_is_refused_with_both_names(tmp_path, source, encode, kind):
    if kind == "photos":
        source = kit.write_files(tmp_path / "photos", kit.pairs(range(4)))
        os.utime(source / "00000.jpg", (1e9, 1e9))
    out = encode(source, NO_VAE)
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    with pytest.raises(UsageError, match=f"{re.escape(str(source))}.*{re.escape(str(copy))}.*--update"):
        encode(copy, NO_VAE, out)
    assert kit.captions(encode(copy, NO_VAE, out, update=True)) == kit.numbered(range(4))


def test_another_tar_of_the_same_size_and_time_is_new_data_even_if_the_first_is_gone(source, encode):
    out = encode(source / "000.tar", NO_VAE)
    (source / "000.tar").unlink()
    assert kit.captions(encode(source, NO_VAE, out)) == kit.numbered(range(4))


def test_without_a_sketch_an_exact_time_is_proof_and_a_coarse_one_is_refused(source, encode):
    os.utime(source / "001.tar", ns=(10**18 + 1, 10**18 + 1))
    forget_sketches(out := encode(source, NO_VAE))
    (source / "001.tar").rename(source / "exact.tar")
    assert kit.captions(encode(source, NO_VAE, out)) == kit.numbered(range(4))
    (source / "000.tar").rename(source / "coarse.tar")
    with pytest.raises(UsageError, match="coarse.tar has the size and the time of .*000.tar"):
        encode(source, NO_VAE, out)
    assert sorted(kit.captions(encode(source, NO_VAE, out, update=True))) == kit.numbered(range(4))


def test_a_tar_that_has_moved_to_a_server_is_refused_with_both_names(source, site, encode):
    out = encode(source, NO_VAE)
    url = site.add("001.tar", (source / "001.tar").read_bytes())
    (source / "001.tar").unlink()
    with pytest.raises(UsageError, match=f"in/001.tar.*{url}"):
        encode([source, url], NO_VAE, out)
