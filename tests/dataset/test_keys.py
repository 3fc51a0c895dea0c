"""A KEY is made from what its sample is, and the sample's crop and noise follow from it."""

import hashlib
import json
import shutil

import kit
import numpy as np
import pytest

RANDOM = {"image.crop": "random", "vae.latent": "sample", "image.keep": "png"}


def by_caption(out):
    return {sample["txt"]: sample for sample in kit.samples(out)}


def test_a_key_is_the_hash_that_the_format_describes(tmp_path, encode):
    (sample,) = kit.samples(encode(kit.write_tar(tmp_path / "in.tar", kit.pairs([7]))))
    digest = hashlib.sha256(kit.jpeg(7)).hexdigest()
    assert sample["json"]["sha256"] == digest
    assert sample["key"] == hashlib.sha256(f'["in.tar", "00007", 0, "{digest}"]'.encode()).hexdigest()[:24]


def test_an_update_leaves_other_samples_their_keys_crops_and_noise(tmp_path, encode):
    photos = kit.write_files(tmp_path / "photos", kit.pairs(range(1, 7)))
    before = by_caption(out := encode(photos, RANDOM, batch_size=1))
    kit.write_files(photos, kit.pairs([0]) | {"00003.jpg": kit.jpeg(33), "00004.txt": "edited"})
    (photos / "00002.jpg").unlink()
    (photos / "00002.txt").unlink()
    after = by_caption(encode(photos, RANDOM, out=out, update=True, batch_size=1))
    after["caption 4"] = after.pop("edited")
    for caption in kit.numbered([1, 4, 5, 6]):
        assert after[caption]["key"] == before[caption]["key"]
        np.testing.assert_array_equal(after[caption]["png"], before[caption]["png"])
        np.testing.assert_array_equal(after[caption]["latent"], before[caption]["latent"])
    assert {after[caption]["key"] for caption in kit.numbered([0, 3])}.isdisjoint(x["key"] for x in before.values())


def test_keys_do_not_depend_on_where_a_source_lies_or_how_it_is_cut(tmp_path, encode):
    here = kit.write_files(tmp_path / "a/photos", kit.pairs(range(6)))
    there = shutil.copytree(here, tmp_path / "b/photos")
    one, other = (
        kit.samples(encode(source, RANDOM | {"source.unit_size": size}, batch_size=1))
        for source, size in ((here, 6), (there, 2))
    )
    assert [x["key"] for x in one] == [x["key"] for x in other]
    np.testing.assert_array_equal([x["latent"] for x in one], [x["latent"] for x in other])


def _two_sources(folder):
    return [kit.write_tar(folder / side / "in.tar", kit.pairs([0, 1])) for side in "ab"]


def _rows(folder, **columns):
    return kit.write(folder / "in.parquet", kit.parquet_bytes(columns, row_group_size=1))


def _coco(folder):
    kit.write(folder / "images/a.jpg", kit.jpeg(0))
    images = [{"id": number, "file_name": "a.jpg"} for number in range(4)]
    notes = [{"id": number, "image_id": number, "caption": "a"} for number in range(4)]
    return kit.write(folder / "captions.json", json.dumps({"images": images, "annotations": notes}))


FILE = {"bytes": kit.jpeg(0), "path": "a.jpg"}
REPEATS = {
    "two sources of one name": _two_sources,
    "rows with one id": lambda folder: _rows(folder, id=["a"] * 4, image=[kit.jpeg(0)] * 4),
    "rows with one path": lambda folder: _rows(folder, image=[FILE] * 4),
    "rows with one path in a list": lambda folder: _rows(folder, images=[[FILE]] * 4),
    "a COCO image that is listed again": _coco,
}


@pytest.mark.parametrize("make", REPEATS.values(), ids=REPEATS)
def test_one_file_under_one_name_gets_a_key_for_each_sample(tmp_path, encode, make):
    sources = make(tmp_path)
    whole, cut = (
        [x["key"] for x in kit.samples(encode(sources, {"source.unit_size": n, "vae": None}))] for n in (4, 1)
    )
    assert len(set(whole)) == 4
    assert cut == whole
