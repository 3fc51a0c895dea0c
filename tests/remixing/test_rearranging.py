import json
import shutil
from collections import Counter

import kit
import numpy as np
import pytest
import scipy.stats
import webdataset
from grouped import move_into_group

import wdsprep


def by_caption(*outs):
    return sorted((x for out in outs for x in kit.stored_members(out)), key=lambda members: members["txt"])


def shard_sizes(out):
    return [shard["samples"] for shard in kit.manifest(out)["shards"]]


def test_classes_in_order_come_out_mixed_in_even_shards_and_split(sorted_set, tmp_path, cli):
    before, out = kit.snapshot(sorted_set), tmp_path / "out"
    assert list(kit.stack(sorted_set, "cls")) == sorted(list(range(20)) * 5)
    run = cli("remix", sorted_set, "--out", out, "--shuffle", 1, "--shard-samples", 25, "--split", "val=10")
    assert "Read 100 samples: 100 kept, 0 dropped." in run.out
    assert (shard_sizes(out / "train"), shard_sizes(out / "val")) == ([25, 25, 25, 15], [10])
    assert by_caption(out / "train", out / "val") == by_caption(sorted_set)
    labels = kit.stack(out / "train", "cls")
    assert min(len(set(labels[start : start + 25])) for start in (0, 25, 50)) >= 12
    assert kit.snapshot(sorted_set) == before
    for side in ("train", "val"):
        assert "Compared" in cli("verify", out / side, "--deep").out


def test_a_shuffle_puts_any_sample_in_any_place(web_set, remix):
    orders = np.array([kit.caption_numbers(remix(web_set, shuffle=seed, shard_samples=20)) for seed in range(40)])
    assert len(set(map(tuple, orders))) == 40
    places = np.broadcast_to(np.arange(40), orders.shape)
    quarters = np.histogram2d(orders.ravel(), places.ravel(), 4)[0]
    assert scipy.stats.chi2_contingency(quarters).pvalue > 0.001


def test_without_a_shuffle_the_order_stays(sorted_set, remix):
    assert kit.stored_members(remix(sorted_set, shard_samples=7)) == kit.stored_members(sorted_set)


def test_groups_of_columns_are_joined_into_plain_shards(sorted_set, tmp_path, remix):
    copy = shutil.copytree(sorted_set, tmp_path / "copy")
    move_into_group(copy, "later", ["latent", "txt"])
    options = {"shuffle": 2, "shard_samples": 30, "where": "txt != 'caption 4'"}
    assert kit.digests(remix(copy, **options)) == kit.digests(remix(sorted_set, **options))


def test_the_manifest_describes_each_side(sorted_set, remix):
    out = remix(sorted_set, shuffle=3, split={"val": 0.3}, where="cls < 15")
    for side in ("train", "val"):
        manifest, latents = kit.manifest(out / side), kit.stack(out / side).astype(float)
        assert manifest["samples"] == len(latents) == remix.result.sides[side]
        assert manifest["latent_statistics"]["mean"] == pytest.approx(latents.mean((0, 2, 3)), abs=1e-5)
        assert manifest["latent_statistics"]["std"] == pytest.approx(latents.std((0, 2, 3)), abs=1e-5)
        assert (manifest["remix"]["side"], manifest["remix"]["datasets"][0]["path"]) == (side, str(sorted_set))
        for field in ("classes", "models"):
            assert manifest[field] == kit.manifest(sorted_set)[field]
    assert sum(kit.manifest(out / side)["read"] for side in ("train", "val")) == 100


def test_stock_webdataset_and_the_loader_read_the_result(sorted_set, remix):
    out = remix(sorted_set, shuffle=0, shard_samples=30)
    stock = list(webdataset.WebDataset(remix.result.shards, shardshuffle=False).decode())
    assert [sample["txt"] for sample in stock] == kit.captions(out)
    latents = {sample["txt"]: sample["latent"] for sample in kit.samples(sorted_set)}
    for batch in wdsprep.Loader(out, batch_size=10):
        for caption, latent in zip(batch["txt"], batch["latent"], strict=True):
            np.testing.assert_array_equal(latent, latents.pop(caption))
    assert not latents


def test_the_result_can_be_exported_and_remixed_again(sorted_set, remix, cli, tmp_path):
    first = remix(sorted_set, shuffle=0, split={"val": 0.2})
    cli("export", first, "--format", "hub", "--out", tmp_path / "hub")
    cli("export", first / "val", "--format", "pt", "--out", tmp_path / "pt")
    assert by_caption(remix([first / "train", first / "val"], shuffle=1)) == by_caption(sorted_set)


def test_a_pictures_side_follows_from_its_content_alone(tmp_path, encode, remix):
    def held_out(dataset, **options):
        return set(kit.caption_numbers(remix(dataset, split={"val": 0.3}, **options) / "val"))

    small = encode(kit.write_tars(tmp_path / "then", 2, 15), {"vae": None})
    renamed = {f"other-{name}": data for name, data in kit.pairs(range(60)).items()}
    large = encode(kit.write_files(tmp_path / "now", renamed), {"vae": None, "measure": True})
    expected = held_out(small)
    assert expected == held_out(large) & set(range(30)) != held_out(large)
    assert expected == held_out(small, shuffle=6) == held_out(remix(small, anonymous=True))


def test_a_split_is_one_input_that_keeps_its_sides(web_set, remix, cli, tmp_path):
    split = remix(web_set, split={"val": 10, "test": 6})
    out = remix(split, shuffle=1, where="aesthetic > 0")
    for side in ("train", "val", "test"):
        assert sorted(kit.caption_numbers(out / side)) == [n for n in kit.caption_numbers(split / side) if n % 10]
    anew = remix(split, split={"val": 4})
    assert (remix.result.sides, by_caption(anew / "train", anew / "val")) == (
        {"train": 36, "val": 4},
        by_caption(web_set),
    )
    assert "Add --split" in cli("remix", split, web_set, "--out", tmp_path / "x", status=2).err
    cli("verify", out / "test", "--deep")


@pytest.mark.parametrize("size", [0.4, 12])
def test_the_samples_of_one_image_go_to_one_side(tmp_path, encode, remix, size):
    kit.write_files(tmp_path / "images", {f"{n}.jpg": kit.jpeg(n) for n in range(12)})
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(12)],
        "annotations": [{"id": n, "image_id": n // 3, "caption": f"caption {n}"} for n in range(36)],
    }
    source = kit.write(tmp_path / "captions.json", json.dumps(coco))
    dataset = encode(source, {"source.coco": {"folder": str(tmp_path / "images"), "captions": "all"}})
    images = Counter(n // 3 for n in kit.caption_numbers(remix(dataset, split={"val": size}) / "val"))
    assert set(images.values()) == {3}
    assert len(images) < 12


def classes_of(folder, names, first):
    return kit.write_files(folder, {f"{name}/{n}.jpg": kit.jpeg(first + n) for n, name in enumerate(names)})


def test_merging_unites_the_classes_and_maps_the_labels(tmp_path, encode, remix):
    pets = encode(classes_of(tmp_path / "pets", ["cat", "dog"], 0))
    wild = encode(classes_of(tmp_path / "wild", ["bear", "dog", "elk"], 10))
    out = remix([pets, wild], shuffle=0)
    classes = kit.manifest(out)["classes"]
    assert classes == ["cat", "dog", "bear", "elk"]
    found = [(classes[x["cls"]], x["json"]["source_key"].partition("/")[0]) for x in kit.samples(out)]
    assert sorted(found) == [(name, name) for name in ("bear", "cat", "dog", "dog", "elk")]


@pytest.mark.parametrize(
    ("fields", "difference"),
    [
        ({"vae.latent": "mean"}, '"sample" in the first and "mean" in the second'),
        ({"image.size": 64}, "4 in the first and 8 in the second"),
        ({"image.crop": "random"}, '"random" in the second'),
        ({"measure": True}, "only one has measures.json. To keep the rest, use `wdsprep remix --columns"),
    ],
)
def test_columns_that_mean_different_things_do_not_merge(tmp_path, encode, cli, fields, difference):
    source = kit.write_tars(tmp_path / "in", 1, 2)
    run = cli("remix", encode(source), encode(source, fields), "--out", tmp_path / "out", status=2)
    assert difference in run.err.replace("[4, 4, 4]", "4").replace("[4, 8, 8]", "8")
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_latents_of_other_weights_do_not_merge(tmp_path, encode, cli):
    other = kit.small_vae()
    other.encoder.conv_in.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    source = kit.write_tars(tmp_path / "in", 1, 2)
    sets = encode(source), encode(source, {"vae.model": tmp_path / "other"})
    assert "revision" in cli("remix", *sets, "--out", tmp_path / "out", status=2).err


def test_columns_keeps_what_a_column_needs(tmp_path, encode, remix, cli):
    dataset = encode(kit.write_tars(tmp_path / "in", 1, 4), {"vae.store": "uint8", "image.keep": True, "measure": True})
    out = remix(dataset, columns="latent")
    names = {"latent.npy", "latent_range.npy", "json"}
    assert kit.stored_members(out) == [{name: x[name] for name in names} for x in kit.stored_members(dataset)]
    assert wdsprep.Dataset(out)[2]["latent"].equal(wdsprep.Dataset(dataset)[2]["latent"])
    cli("verify", out, "--deep")
    assert "has no column latnet" in cli("remix", dataset, "--out", tmp_path / "x", "--columns", "latnet", status=2).err


def test_anonymous_leaves_no_path_url_or_metadata_in_any_file(web_set, tmp_path, remix, cli):
    takedown = kit.write(tmp_path / "takedown.txt", "https://photos.example/3.jpg\nhttps://photos.example/none.jpg")
    out = remix(web_set, anonymous=True, drop=takedown, where="owner != secret5", dedup="exact", split={"val": 3})
    telling = b"secret", b"photos.example", b"private1.tar", b"aesthetic", str(web_set.parent).encode()
    assert all(word in kit.everything_in(web_set) for word in telling)
    assert [word for word in (*telling, b"takedown", bytes(tmp_path)) if word in kit.everything_in(out)] == []
    assert wdsprep.Dataset(out / "val")[0]["json"]["size"] == [32, 32]
    assert "--source" in cli("verify", out / "val", "--deep", status=2).err
    cli("verify", out / "val", "--deep", "--source", web_set)


def test_what_is_left_out_for_publishing_stays_in_no_record_and_no_past(tmp_path, encode, remix):
    files = kit.pairs(range(3)) | {"again.jpg": kit.jpeg(0), "again.txt": "caption 0", "mislaid.jpg": b"x"}
    dataset = encode(kit.write_files(tmp_path / "in", files), {"source.caption_template": "a photo"})
    hashes = [sample["json"]["sha256"].encode() for sample in kit.samples(dataset)]
    assert b"caption 1" in kit.everything_in(dataset)
    assert b"caption 1" not in kit.everything_in(remix(dataset, columns="latent"))
    public = kit.everything_in(remix(remix(dataset, dedup="exact"), anonymous=True))
    assert [word for word in (b"caption 1", b"again", b"mislaid", *hashes) if word in public] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--split", "val"], "write it as val=0.01"),
        (["--split", "val=1.5"], "a share between 0 and 1, or a whole number"),
        (["--split", "val=nan"], "a share between 0 and 1, or a whole number"),
        (["--split", "train=0.9"], "train gets what the others leave"),
        (["--split", "../val=0.1"], "lower-case letters"),
        (["--split", "val=0.6,test=0.4"], "nothing for train"),
        (["--split", "val=40"], "none of the 40 samples would go to train"),
        (["--split", "val=0.000001"], "give a larger share, or a count"),
        (["--shard-samples", "0"], "from 1 to"),
        (["--shuffle", "-1"], "a whole number from 0 up"),
        (["--where", "sharpness"], "write one comparison"),
        (["--where", "sharpnes > 3"], "no sharpnes among"),
        (["--join-on", "url"], "needs a table"),
        (["--dedup", "similar"], "choose exact, near, or COLUMN:COSINE"),
        (["--dedup", "light:0.9"], "needs a column with one vector"),
        (["--drop", "no-such-list.txt"], "no-such-list.txt"),
    ],
)
def test_a_wrong_call_says_how_to_mend_it(web_set, tmp_path, cli, flags, message):
    assert message in cli("remix", web_set, "--out", tmp_path / "out", *flags, status=2).err
    cli("remix", web_set, "--out", tmp_path / "out")  # the failed call has not claimed the folder


@pytest.mark.slow
def test_views_that_were_added_in_another_order_merge_and_tell_pairs_apart(encode, remix, tmp_path):
    views = {"control": {"file": "source.jpg", "store": "pixels"}, "hi": {"size": 16, "store": "pixels"}}
    outs = []
    for number, order in enumerate([["control", "hi"], ["hi", "control"]]):
        files = {f"{n}.jpg": kit.jpeg(0) for n in range(2)}
        outs.append(
            out := encode(
                source := kit.write_files(tmp_path / f"in{number}", files), {"vae": None, "image.keep": "png"}
            )
        )
        kit.write_files(source, {f"{n}.source.jpg": kit.jpeg(1 + number + n) for n in range(2)})
        for view in order:
            wdsprep.add(out, set={f"views.{view}": views[view]}, device="cpu", threads=1, quiet=True)
    assert list(kit.manifest(outs[0])["columns"]) != list(kit.manifest(outs[1])["columns"])
    stored = [sample for out in outs for sample in wdsprep.Dataset(out)]
    wdsprep.prepare(outs, tmp_path / "derived", device="cpu", threads=1, quiet=True)
    for merged, kept in ((tmp_path / "derived", [0, 1, 2, 3]), (remix(outs, dedup="exact"), [0, 1, 3])):
        for sample, number in zip(kit.samples(merged), kept, strict=True):
            for name in ("control.png", "hi.png"):
                assert (sample[name] == stored[number][name].numpy().transpose(1, 2, 0)).all()
