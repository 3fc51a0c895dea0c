"""A column that is added to a prepared dataset is the one that it would have had from the start."""

import json
import os
import re
import shutil

import kit
import models
import numpy as np
import pytest

from wdsprep import UsageError
from wdsprep.encoders.vae.encoder import VaeEncoder

CUT = {"image.crop": "random", "image.buckets.step": 8, "image.flip": True, "source.unit_size": 4}
SIZES = [(96, 64), (64, 120), (80, 80)]


def files(count=9):
    images = {f"{n}.jpg": kit.jpeg(n, SIZES[n % 3]) for n in range(count)}
    return dict(sorted((images | {f"{n}.txt": f"caption {n}" for n in range(count)} | {"3.jpg": b"broken"}).items()))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return models.encoder_fields("dino", tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return models.encoder_fields("t5 text", tmp_path_factory.mktemp("t5"))


def assert_same(out, expected):
    ours, theirs = ({x["json"]["source_key"]: x for x in kit.samples(each)} for each in (out, expected))
    assert ours.keys() == theirs.keys()
    for key, sample in ours.items():
        assert sample.keys() == theirs[key].keys()
        for name in sample:
            if isinstance(sample[name], np.ndarray):
                assert kit.distance(sample[name], theirs[key][name]) < 1e-3, (key, name)
            else:
                assert sample[name] == theirs[key][name]


@pytest.mark.parametrize("packing", ["folder", "zip", "tar", "tar.gz"])
def test_features_from_the_sources(tmp_path, encode, vision, monkeypatch, packing, cli):
    source = kit.packed(tmp_path, packing, files())
    old, at_once = encode(source, CUT), encode(source, CUT | vision)
    monkeypatch.setattr(VaeEncoder, "load_encoder_half", lambda *_: pytest.fail("the VAE was loaded"))
    new = encode(old, vision, recipe=None)
    assert_same(new, at_once)
    assert [x["latent"].tobytes() for x in kit.samples(new)] == [x["latent"].tobytes() for x in kit.samples(old)]
    cli("verify", new, "--deep", "--device", "cpu")


def test_a_new_vae_views_and_measures_one_after_another(tmp_path, encode):
    source, other = kit.write_files(tmp_path / "in", files()), tmp_path / "vae"
    kit.small_vae((8, 8, 8)).save_pretrained(other)
    out, fields = encode(source, CUT), dict(CUT)
    kit.write_files(
        source, {f"{n}-masklabel.png": kit.saved(kit.picture(n, SIZES[n % 3]).convert("L"), "PNG") for n in range(9)}
    )
    mask = {"views.mask": {"file": "-masklabel.png", "store": "weights"}}
    for more in ({"views.hi.size": 64}, mask, {"vae.model": other, "measure": True, "image.keep": True}):
        fields |= more
        earlier, out = out, encode(out, more, recipe=None)
        assert_same(out, encode(source, fields))
        shutil.rmtree(earlier)


def test_a_kept_png_suffices(tmp_path, encode, vision):
    source = kit.write_files(tmp_path / "in", files())
    kept = CUT | {"image.keep": True}
    old, at_once = encode(source, kept), encode(source, kept | vision | {"vae.latent": "moments"})
    lossy = encode(source, CUT | {"image.keep": "jpg"})
    shutil.rmtree(source)
    assert_same(encode(old, vision | {"vae.latent": "moments"}, recipe=None), at_once)
    for dataset, fields in ((old, {"views.hi.size": 64}), (lossy, vision)):
        with pytest.raises(UsageError, match="Say where they are now with --source"):
            encode(dataset, fields, recipe=None)


@pytest.mark.parametrize("packing", ["folder", "tar"])
def test_sources_that_have_moved_or_changed(tmp_path, encode, vision, cli, packing):
    source = kit.packed(tmp_path, packing, files())
    old, at_once = encode(source, CUT), encode(source, CUT | vision)
    moved = source.rename(tmp_path / f"moved.{packing}")
    assert_same(encode(old, vision, recipe=None, source=moved), at_once)
    with pytest.raises(UsageError, match="none of the prepared dataset's pictures.*--source"):
        encode(old, vision, recipe=None, source=kit.write_tars(tmp_path / "other", 1, 2))
    moved.rename(source)
    kit.packed(tmp_path, packing, files() | {"1.jpg": kit.jpeg(99, SIZES[1])})
    new = encode(old, vision, recipe=None, complete=False)
    assert re.search("the picture 1 of .* has changed.*--accept-damaged", *encode.result.failures.values())
    encode(old, vision, out=new, recipe=None, accept_damaged=True)
    assert [(skip["source_key"], skip["reason"]) for skip in kit.skips(new)] == [("1", "no_original")]
    assert kit.captions(new) == [caption for caption in kit.captions(old) if caption != "caption 1"]


def test_after_a_pass_that_dropped_samples(tmp_path, encode, vision, text):
    source = kit.write_files(tmp_path / "in", files())
    old, fewer = encode(source, CUT), {"filter.min_side": 70}
    between = encode(old, text | fewer, recipe=None)
    shutil.rmtree(old)
    new = encode(between, vision | {"views.hi.size": 64}, recipe=None)
    assert_same(new, encode(source, CUT | text | vision | fewer | {"views.hi.size": 64}))
    assert not (new / ".wdsprep/new-columns").exists()


def test_two_images_of_one_name(tmp_path, encode, vision, text):
    source = kit.write_tar(
        tmp_path / "a.tar", [x for n in (0, 1) for x in (("a.jpg", kit.jpeg(n)), ("a.json", f'{{"n": {n}}}'))]
    )
    second = {"filter.where": "n == 1", "source.store_captions": True}
    old = encode(source, second)
    assert_same(encode(old, vision, recipe=None), encode(source, second | vision))
    assert_same(encode(encode(old, text, recipe=None), vision, recipe=None), encode(source, second | text | vision))


def test_a_dataset_that_was_only_measured_chooses_its_size_later(tmp_path, encode, vae_path):
    source = kit.write_files(tmp_path / "in", files())
    old = encode(source, {"vae": "none", "measure": True, "source.unit_size": 4})
    cut = {name: value for name, value in CUT.items() if name.startswith("image")} | {"image.size": 48}
    assert_same(encode(old, cut | {"vae.model": vae_path}, recipe=None), encode(source, CUT | cut | {"measure": True}))


def test_a_limit_and_an_object_store(tmp_path, encode, vision, bucket):
    source, fields = kit.write_tars(tmp_path / "in", 3, 4), {"limit": 6, "shard_bytes": 12_000}
    expected = encode(source, fields | vision)
    encode(source, fields, f"{bucket.url}/old")
    (source / "002.tar").unlink()  # it gave no sample
    assert_same(encode(f"{bucket.url}/old", vision, recipe=None), expected)


@pytest.mark.slow
def test_a_list_of_urls_is_not_fetched_again(tmp_path, encode, vision, site):
    rows = "".join(f"{site.add(f'{n}.jpg', kit.jpeg(n))},{n}\n" for n in range(4))
    source, fields = kit.write(tmp_path / "list.csv", "url,n\n" + rows), {"filter.where": "n > 0"}
    fields["source.download.private_hosts"] = True
    old, at_once = encode(source, fields), encode(source, fields | vision)
    site.log.clear()
    assert_same(encode(old, vision, recipe=None), at_once)
    os.rename(old / ".wdsprep/raw", tmp_path / "raw")
    new = encode(old, vision, recipe=None, complete=False)
    assert "Say where the downloads are with --raw" in json.dumps(encode.result.failures)
    assert_same(encode(old, vision, out=new, recipe=None, raw=tmp_path / "raw"), at_once)
    assert site.log == []


def test_a_damaged_shard_is_not_copied(tmp_path, encode, vision):
    old = encode(kit.write_tars(tmp_path / "in", 2, 2))
    data = bytearray((old / "shard-000001.tar").read_bytes())
    data[700] ^= 1
    (old / "shard-000001.tar").write_bytes(data)
    encode(old, vision, recipe=None, complete=False)
    assert "shard-000001.tar" in json.dumps(encode.result.failures)


def test_a_view_needs_the_vae_of_the_copied_latents(tmp_path, encode, vae_path):
    vae = shutil.copytree(vae_path, tmp_path / "vae")
    old = encode(kit.write_tars(tmp_path / "in", 1, 2), {"vae.model": vae})
    kit.small_vae(scaling_factor=2.0).save_pretrained(vae)
    with pytest.raises(UsageError, match="has changed since the prepared dataset's latents"):
        encode(old, {"views.hi.size": 64}, recipe=None)
