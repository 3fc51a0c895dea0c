"""`add` gives the columns that `encode` would have made at once, and leaves the stored ones alone."""

import csv
import json
import shutil

import in_place
import kit
import models
import numpy as np
import pytest
from in_place import add

import wdsprep
from wdsprep import UsageError
from wdsprep.encoders.vae.encoder import VaeEncoder

CUT = {"image.crop": "random", "image.buckets.step": 8, "image.flip": True, "source.unit_size": 4}
SIZES = [(96, 64), (64, 120), (80, 80)]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return models.encoder_fields("dino", tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return models.encoder_fields("t5 text", tmp_path_factory.mktemp("t5"))


@pytest.fixture
def photos(tmp_path):
    files = {f"{n}.jpg": kit.jpeg(n, SIZES[n % 3]) for n in range(9)} | {f"{n}.txt": f"caption {n}" for n in range(9)}
    return kit.write_files(tmp_path / "photos", files)


def name_of(fields):
    return next(iter(fields)).split(".")[1]


def test_new_columns_after_a_shuffle(tmp_path, encode, photos, vision, text, monkeypatch, cli):
    dataset, at_once = tmp_path / "shuffled", encode(photos, CUT | vision | text)
    wdsprep.remix(encode(photos, CUT), dataset, shuffle=1, shard_samples=4, quiet=True)
    before, order = in_place.visible_files(dataset), [x["key"] for x in kit.samples(dataset)]
    with monkeypatch.context() as patches:
        patches.setattr(VaeEncoder, "load_encoder_half", lambda *_: pytest.fail("the VAE was loaded"))
        add(dataset, vision | text)

    after = in_place.visible_files(dataset)
    assert {name for name in before if after[name] != before[name]} == {"manifest.json"}
    assert all(name.startswith(("columns/", "index/columns/", "empty-")) for name in after.keys() - before.keys())
    assert [x["key"] for x in in_place.samples(dataset)] == order
    in_place.assert_same(in_place.samples(dataset), kit.samples(at_once))
    assert after["empty-caption.npz"] == (at_once / "empty-caption.npz").read_bytes()
    assert not list(dataset.glob(".wdsprep/aside/*")) + list(dataset.glob(".wdsprep/revising/*"))
    cli("verify", dataset, "--deep", "--device", "cpu")

    add(dataset, vision | text)
    assert in_place.visible_files(dataset) == after


@slow
def test_views_masks_measures_and_kept_images_one_after_another(encode, photos, cli):
    dataset, fields = encode(photos, CUT), dict(CUT)
    shards = kit.digests(dataset)
    masks = {f"{n}-masklabel.png": kit.saved(kit.picture(n, SIZES[n % 3]).convert("L"), "PNG") for n in range(9)}
    mask = {"views.mask": {"file": "-masklabel.png", "store": "weights"}}
    kit.write_files(photos, masks)
    for more in (mask, {"views.hi.size": 64}, {"measure": True, "image.keep": True}):
        fields |= more
        add(dataset, more)
        at_once = encode(photos, fields)
        in_place.assert_same(in_place.samples(dataset), kit.samples(at_once), but=["json"])
        cli("verify", dataset)
    assert kit.digests(dataset) == shards


@slow
def test_a_dataset_that_is_only_measured_can_choose_its_size(encode, photos, vae_path, cli):
    dataset = encode(photos, {"vae": "none", "measure": True, "image.size": 256, "source.unit_size": 4})
    add(dataset, {"vae.model": vae_path, "image.size": 32, "image.buckets.step": 8})
    at_once = encode(photos, {"measure": True, "image.buckets.step": 8})
    in_place.assert_same(in_place.samples(dataset), kit.samples(at_once))
    ours, theirs = kit.manifest(dataset), kit.manifest(at_once)
    assert ours["buckets"] == theirs["buckets"]
    assert np.allclose(ours["latent_statistics"]["std"], theirs["latent_statistics"]["std"], rtol=1e-3)
    cli("verify", dataset)


@slow
def test_a_sample_whose_picture_is_gone_keeps_its_row_until_it_is_back(tmp_path, encode, photos, vision, cli):
    dataset, at_once = encode(photos, CUT), encode(photos, CUT | vision | {"measure": True})
    shutil.move(photos / "2.jpg", tmp_path)
    (photos / "5.jpg").rename(tmp_path / "5.jpg")
    (photos / "5.jpg").write_bytes(kit.jpeg(50))
    add(dataset, vision | {"measure": True})

    column = f"{name_of(vision)}_patches"
    assert sorted(x["txt"] for x in in_place.samples(dataset) if column not in x) == kit.numbered([2, 5])
    assert sum(x.get("missing", {}).get(column, 0) for x in kit.manifest(dataset)["shards"]) == 2
    cli("verify", dataset)

    earlier = {x["key"]: x[column].tobytes() for x in in_place.samples(dataset) if column in x}
    for name in ("2.jpg", "5.jpg"):
        (tmp_path / name).replace(photos / name)
    add(dataset)
    in_place.assert_same(in_place.samples(dataset), kit.samples(at_once))
    assert earlier.items() <= {x["key"]: x[column].tobytes() for x in in_place.samples(dataset)}.items()


@slow
def test_corrected_captions_change_only_their_own_samples(tmp_path, encode, photos, text, cli):
    dataset = encode(photos, {"source.unit_size": 3})
    add(dataset, text)
    before, files = in_place.samples(dataset), in_place.visible_files(dataset)
    with (tmp_path / "edited.csv").open("w", newline="") as file:
        rows = [(x["key"], "a dog" if x["txt"] == "caption 4" else x["txt"]) for x in before[:-1]]
        csv.writer(file).writerows([("key", "txt"), *rows])
    add(dataset, {"join.table": tmp_path / "edited.csv", "join.on": "key", "join.caption": "txt"})

    (photos / "4.txt").write_text("a dog")
    in_place.assert_same(in_place.samples(dataset), kit.samples(encode(photos, text)), but=["json"])
    changed = {name for name, data in in_place.visible_files(dataset).items() if files[name] != data}
    assert all("shard-000001" in name for name in changed - {"manifest.json", "wids.json"})
    cli("verify", dataset)


@slow
def test_a_correction_stands_until_the_sources_own_caption_changes(tmp_path, encode, photos, text, cli):
    dataset = encode(photos, text | {"source.caption_template": "sks, {caption}"})
    (tmp_path / "edited.csv").write_text("key,txt\n1,one\n2,two\n")
    add(dataset, {"join.table": tmp_path / "edited.csv", "join.on": "key", "join.caption": "txt"})
    kit.write_files(photos, {"2.txt": "edited"})
    assert wdsprep.prepare([], dataset, update=True, **in_place.QUICK).changes["changed"] == 1
    assert kit.captions(dataset)[:4] == ["sks, caption 0", "one", "sks, edited", "sks, caption 3"]
    assert kit.manifest(dataset)["notes"]["corrected_captions"] == 1

    (dataset / "shard-000000.tar").write_bytes(b"damaged")
    assert "restore that from a copy" in cli("verify", dataset, "--repair", status=1).out
    assert (dataset / ".wdsprep/receipts/000000.json").exists()


@slow
def test_the_first_command_still_runs_and_makes_all_columns(tmp_path, encode, text, cli):
    tars = kit.write_tars(tmp_path / "tars", 2, 3)
    first, second = sorted(tars.glob("*.tar"))
    dataset = encode(first)
    add(dataset, text)
    files = in_place.visible_files(dataset)
    assert in_place.visible_files(encode(first, out=dataset)) == files
    encode([first, second], out=dataset)
    (dataset / f"columns/{name_of(text)}/shard-000000.tar").write_bytes(b"damaged")
    cli("verify", dataset, "--repair", status=1)
    encode([first, second], out=dataset)
    in_place.assert_same(in_place.samples(dataset), kit.samples(encode(tars, text)))


@slow
def test_an_update_makes_the_added_columns_too(encode, photos, vision, text, cli):
    dataset = encode(photos, CUT)
    add(dataset, vision | text | {"source.caption_template": "a photo, {caption}"})
    kit.write_files(photos, {"9.jpg": kit.jpeg(9), "9.txt": "new", "0.txt": "edited"})
    fields = CUT | vision | text | {"source.caption_template": "a photo, {caption}"}
    encode(photos, fields, out=dataset, update=True)
    in_place.assert_same(in_place.samples(dataset), kit.samples(encode(photos, fields)))
    cli("verify", dataset, "--deep", "--device", "cpu")


@slow
def test_a_copy_without_its_state_folder(encode, photos, text, cli):
    dataset = encode(photos, CUT)
    before = kit.manifest(dataset)
    shutil.rmtree(dataset / ".wdsprep")
    add(dataset, text)
    in_place.assert_same(in_place.samples(dataset), kit.samples(encode(photos, CUT | text)))
    after = kit.manifest(dataset)
    assert np.allclose(after["latent_statistics"]["std"], before["latent_statistics"]["std"])
    assert (after["read"], after["buckets"]) == (before["read"], before["buckets"])
    wdsprep.drop(dataset, column=name_of(text), quiet=True)
    cli("verify", dataset)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limit": 3}, "takes no limit"),
        ({"filter.min_side": 3}, "takes no filter.min_side"),
        ({"source.label": "x"}, "takes no source.label"),
        ({"image.size": 64}, "add a view"),
        ({"vae.latent": "mean"}, "drop --column latent"),
        ({"vae": "none"}, "drop --column latent"),
    ],
)
def test_what_would_change_the_stored_samples_is_refused(encode, photos, fields, message):
    dataset = encode(photos)
    before = kit.snapshot(dataset)
    with pytest.raises(UsageError, match=message):
        add(dataset, fields)
    assert kit.snapshot(dataset) == before


@slow
def test_parts_and_ranks_on_a_split(tmp_path, encode, photos, vision, cli):
    split, expected = tmp_path / "split", kit.samples(encode(photos, CUT | vision))
    wdsprep.remix(encode(photos, CUT), split, shuffle=0, shard_samples=2, split={"val": 3}, quiet=True)
    before = kit.manifest(split / "train")
    add(split, vision, part=(1, 2))
    assert kit.manifest(split / "train") == before

    flags = [word for path, value in vision.items() for word in ("--set", f"{path}={json.dumps(value, default=str)}")]
    command = "add", split, *flags, "--part", "0/2", "--device", "cpu", "--precision", "fp32"
    kit.finish(kit.start(*command, launcher=kit.ranks(2), module="wdsprep"))
    in_place.assert_same(in_place.samples(split / "train") + in_place.samples(split / "val"), expected)
    cli("verify", split)


@slow
def test_in_an_object_store(encode, photos, vision, text, bucket, fetch, cli):
    encode(photos, CUT | text, out=bucket.url)
    add(bucket.url, vision)
    wdsprep.drop(bucket.url, column=name_of(text), quiet=True)
    in_place.assert_same(in_place.samples(fetch()), kit.samples(encode(photos, CUT | vision)))
    cli("verify", bucket.url)


@slow
def test_a_hundred_shards_get_only_new_files(tmp_path, encode, text):
    dataset = encode(kit.write_tars(tmp_path / "tars", 100, 2))
    times = {path: path.stat().st_mtime_ns for path in [*dataset.glob("*.tar"), *dataset.glob("index/*")]}
    before = in_place.visible_files(dataset)
    add(dataset, text)
    assert len(times) == 200
    assert all(path.stat().st_mtime_ns == time for path, time in times.items() if path.is_file())
    after, group = in_place.visible_files(dataset), name_of(text)
    tars = {f"columns/{group}/shard-{n:06d}.tar" for n in range(100)}
    indexes = {f"index/columns/{group}/shard-{n:06d}.parquet" for n in range(100)}
    assert {x for x in after if after[x] != before.get(x)} == tars | indexes | {"manifest.json", "empty-caption.npz"}


def test_a_dry_run_writes_nothing(encode, photos, text, cli):
    dataset = encode(photos)
    before = kit.snapshot(dataset)
    flags = [word for path, value in text.items() for word in ("--set", f"{path}={json.dumps(value, default=str)}")]
    assert "Nothing was written" in cli("add", dataset, *flags, "--dry-run", "--device", "cpu").out
    assert kit.snapshot(dataset) == before
