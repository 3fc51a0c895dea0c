"""What earlier steps left out, and the takedowns that follow it."""

import hashlib
import json
from pathlib import Path

import kit
import pytest


def past(out):
    files = [out / entry["name"] for entry in kit.manifest(out)["past"]]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def source_keys(*outs):
    return {sample["json"]["source_key"] for out in outs for sample in kit.samples(out)}


@pytest.fixture
def copies(tmp_path, encode, photos):
    """Three sizes of one photo, the largest of them twice, two other photos and a broken file."""
    sizes = {"small": 2, "medium": 1.5, "large": 1, "large2": 1}
    files = {
        f"{name}.jpg": kit.saved(photos[0].resize((int(photos[0].width / by), int(photos[0].height / by))))
        for name, by in sizes.items()
    }
    files |= {"other.jpg": kit.saved(photos[1]), "third.jpg": kit.saved(photos[2]), "broken.jpg": b"no picture"}
    return encode(kit.write_files(tmp_path / "in", files), {"vae": None, "measure": True})


def test_the_past_survives_a_chain_of_splits_and_merges_once(copies, remix):
    split = remix(remix(copies, where="source_key != medium"), dedup="exact", split={"val": 1})
    for out in (split / "train", split / "val", remix([split / "train", split / "val"])):
        told = [(x["step"], x["source_key"], x.get("kept", {}).get("source_key")) for x in past(out)]
        assert told == [("encode", "broken", None), ("remix", "medium", None), ("remix", "large2", "large")]
        assert [line["reason"] for line in past(out)][1:] == ["filtered", "duplicate"]


def test_the_past_is_handed_on_from_a_web_server(copies, remix, site):
    for name, dataset in {"encoded": copies, "remixed": remix(copies, dedup="exact")}.items():
        for path in filter(Path.is_file, dataset.rglob("*")):
            site.add(f"{name}/{path.relative_to(dataset)}", path.read_bytes())
        assert past(remix(f"{site.url}/{name}")) == past(remix(dataset)) != []


def test_a_takedown_follows_a_duplicate_to_the_copy_of_its_copy(copies, remix, tmp_path, cli):
    smaller = remix(copies, where=["source_key != large", "source_key != large2"], dedup="near")
    larger = remix(copies, keep=kit.write(tmp_path / "large.txt", "large"))
    cleaned = remix([smaller, larger], dedup="near")
    assert source_keys(cleaned) == {"large", "other", "third"}
    run = cli("remix", cleaned, "--out", tmp_path / "out", "--drop", kit.write(tmp_path / "list.txt", "small.jpg"))
    assert source_keys(tmp_path / "out") == {"other", "third"}
    assert "match no sample" not in run.err
    assert "copies of what --drop names: 1." in run.out


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_takedown_by_hash_reaches_the_copy_on_any_side(copies, remix, tmp_path, anonymous):
    split = remix(copies, dedup="near", split={"val": 1}, anonymous=anonymous, columns="json")
    listed = kit.write(tmp_path / "list.txt", hashlib.sha256((tmp_path / "in/small.jpg").read_bytes()).hexdigest())
    (large,) = (x["key"] for x in kit.samples(copies) if x["json"]["source_key"] == "large")
    others = remix(copies, where="source_key == other", anonymous=anonymous, columns="json", shuffle=0)
    for side in (split / "train", split / "val"):
        before = {sample["key"] for sample in kit.samples(side)}
        after = {sample["key"] for sample in kit.samples(remix([side, others], drop=listed))}
        assert before - after == before & {large}
        assert remix.result.unmatched == {}


def test_a_takedown_takes_the_same_file_under_another_url(web_set, remix, tmp_path):
    listed = kit.write(tmp_path / "list.txt", "https://photos.example/32.jpg")
    for dataset in (web_set, remix(web_set, dedup="exact"), remix(web_set, where="owner != secret32")):
        assert not {2, 32} & set(kit.caption_numbers(remix(dataset, drop=listed)))
        assert remix.result.unmatched == {}


def test_with_a_search_a_takedown_takes_near_copies_too(copies, remix, tmp_path):
    listed = kit.write(tmp_path / "list.txt", "small.jpg")
    assert source_keys(remix(copies, drop=listed, dedup="near")) == {"other", "third"}
    assert remix.result.skipped == {"in_drop_list": 4}


def test_a_takedown_follows_a_duplicate_that_the_last_release_dropped(release, remix, tmp_path):
    out = remix(release / "remixed", drop=kit.write(tmp_path / "list.txt", "7.jpg\n000000_00000007"))
    assert source_keys(out / "train", out / "val") == set("123456")
    assert remix.result.unmatched == {str(tmp_path / "list.txt"): 1}  # that KEY was not this dataset's


def test_a_damaged_or_lost_past_stops_a_takedown(web_set, remix, tmp_path, cli):
    cleaned = remix(web_set, dedup="exact")
    file = cleaned / kit.manifest(cleaned)["past"][0]["name"]
    call = "remix", cleaned, "--out", tmp_path / "out", "--drop", kit.write(tmp_path / "list.txt", "p32")
    file.write_text(file.read_text().replace("p32", "p23"))
    assert f"{file.name} is damaged" in cli(*call, status=1).err
    file.unlink()
    assert "a takedown cannot follow" in cli(*call, status=2).err
    assert "a takedown cannot follow" in cli(*call, "--trust-names").err
