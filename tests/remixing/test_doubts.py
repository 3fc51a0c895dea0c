"""Where the inputs do not prove that a result would be right, a remix stops, and its advice works."""

import json
import re
import shlex

import kit
import pytest

from wdsprep.pipeline.stages import decode, prepare

MEASURE = {"vae": None, "measure": True}


def follow_advice(cli, message, out, *more):
    (command,) = re.findall(r"`wdsprep (encode .*?)`", message)
    cli(*(out if word == "DIR" else word for word in shlex.split(command)), *more)
    return out


def as_in_format_1(monkeypatch):
    """What is encoded meanwhile has no colours, and tells nothing of its views' files."""
    measure = decode.measure
    monkeypatch.setattr(prepare, "_view_hashes", lambda *_: {})
    monkeypatch.setattr(decode, "VIEW_MEASURES", "unread")
    monkeypatch.setattr(decode, "measure", lambda x: {k: v for k, v in measure(x).items() if k != "colors"})


def test_a_merge_with_an_old_dataset_is_not_split_by_names(release, encode, cli, tmp_path):
    old, sources = release / "finished", ("a.tar", "folder", "b.zip", "c.parquet", "coco/annotations/captions.json")
    photos = kit.write_files(
        tmp_path / "same-photos", {f"renamed-{name}": x for name, x in kit.pairs(range(7)).items()}
    )
    new = encode(photos, {"vae": None, "image.size": 8, "image.buckets": ["8x8", "16x4"], "image.flip": True})
    moved = [word for name in sources for word in ("--source", release / name)]
    call = "--out", tmp_path / "sets", "--split", "val=0.5", "--columns", "txt"
    message = cli("remix", old, new, *call, status=2).err
    assert "--split could put one picture on two sides" in message
    assert not list(tmp_path.glob("sets/*/*.tar"))

    cli("remix", follow_advice(cli, message, tmp_path / "hashed", *moved), new, *call)
    train, val = (set(kit.captions(tmp_path / "sets" / side)) for side in ("train", "val"))
    assert train and val and train.isdisjoint(val)


def test_a_takedown_that_might_miss_a_file_of_an_old_dataset_stops(release, cli, tmp_path):
    old = release / "finished"
    listed = kit.write(tmp_path / "list.txt", kit.samples(old)[0]["key"])
    call = "remix", old, "--out", tmp_path / "out", "--drop", listed
    assert "could leave a listed picture under another name" in cli(*call, status=2).err
    cli(*call, "--trust-names")
    assert kit.manifest(tmp_path / "out")["skipped"] == {"in_drop_list": 1}


def test_near_goes_by_the_stored_hashes_of_the_last_release(release, encode, remix, cli, tmp_path):
    old = remix(release / "views", columns="measures.json")
    hashes = {sample["json"]["source_key"]: sample["measures.json"]["phash"] for sample in kit.samples(old)}
    detailed = [n for n in "0123456" if int(hashes[n], 16).bit_count() >= 104]  # the others are too plain to compare
    copies = {f"copy{n}.jpg": (release / f"masked/{n}.jpg").read_bytes() + b"another file" for n in detailed}
    new = encode(kit.write_files(tmp_path / "in", copies), {"vae": None, "measure": True, "image.size": 8})
    run = cli("remix", old, new, "--out", tmp_path / "out", "--dedup", "near", "--columns", "measures.json")
    assert sorted(sample["json"]["source_key"] for sample in kit.samples(tmp_path / "out")) == list("0123456")
    assert f"drops {len(detailed)} samples by measures of format 1" in run.err


def test_measuring_again_adds_the_colours_and_keeps_the_rest(release, encode, cli, tmp_path):
    cli(
        "encode",
        release / "views",
        "--out",
        again := tmp_path / "again",
        "--set",
        "measure=again",
        "--source",
        release / "masked",
    )
    for old, new in zip(kit.samples(release / "views"), kit.samples(again), strict=True):
        assert old["measures.json"].items() < new["measures.json"].items()
        assert (old["key"], old["latent"].tolist()) == (new["key"], new["latent"].tolist())
    (release / "masked").rename(release / "gone")
    cli("encode", again, "--out", tmp_path / "with-no-originals", "--set", "source.strip=true")


def test_controls_with_no_hashes_stop_a_split_and_lose_no_pair(encode, remix, cli, tmp_path, monkeypatch):
    files = {f"{n}.jpg": kit.jpeg(n % 6) for n in range(8)} | {
        f"{n}.source.jpg": kit.jpeg(10 + n // 2) for n in range(8)
    }
    with monkeypatch.context() as patch:
        as_in_format_1(patch)
        fields = MEASURE | {"views.control": {"file": "source.jpg", "store": "pixels"}}
        old = encode(kit.write_files(tmp_path / "in", files), fields)
    assert kit.manifest(remix(old, dedup="exact"))["samples"] == 8
    call = "--out", tmp_path / "sets", "--split", "val=2"
    message = cli("remix", old, *call, status=2).err
    assert "the hashes of the files of views.control" in message
    cli("remix", follow_advice(cli, message, tmp_path / "hashed"), *call)
    assert {x["json"]["source_key"] for x in kit.samples(tmp_path / "sets/val")} in ({"2", "3"}, {"4", "5"})


def two_sets(encode, tmp_path, fields):
    """Each has a sample called `a`, with another picture and with its own metadata."""
    files = (
        {"a.jpg": kit.jpeg(n), "a.json": json.dumps(own), f"b{n}.jpg": kit.jpeg(5 + n)} for n, own in enumerate(fields)
    )
    return [encode(kit.write_files(tmp_path / f"in{n}", own), MEASURE) for n, own in enumerate(files)]


def test_a_name_of_two_pictures_stops_a_list(encode, cli, tmp_path):
    call = "remix", *two_sets(encode, tmp_path, [{}, {}]), "--out", tmp_path / "result", "--drop", tmp_path / "list.txt"
    kit.write(tmp_path / "list.txt", "a")
    assert "different pictures are called a" in cli(*call, status=2).err
    kit.write(tmp_path / "list.txt", f"{tmp_path}/in1/a")
    cli(*call)
    assert sorted(sample["json"]["source_key"] for sample in kit.samples(tmp_path / "result")) == ["a", "b0", "b1"]


def test_a_condition_does_not_drop_a_dataset_that_spells_its_field_otherwise(encode, cli, tmp_path):
    sets = two_sets(encode, tmp_path, [{"score": 7}, {"rating": 7}])
    message = cli("remix", *sets, "--out", tmp_path / "result", "--where", "score > 5", status=2).err
    assert f"--where would drop all 2 samples of {sets[1]}" in message


@pytest.mark.parametrize("on", ["key", "sha256", "source_key"])
def test_encode_and_remix_find_the_same_rows(web_set, encode, remix, tmp_path, on):
    samples = kit.samples(web_set)
    values = [sample["key"] if on == "key" else sample["json"][on] for sample in samples[12:15]]
    table = kit.write(tmp_path / "table.csv", f"{on},note\n" + "".join(f"{value},x\n" for value in values))
    derived = encode(web_set, {"vae": None, "join": {"table": str(table), "on": on}})
    assert kit.caption_numbers(derived) == kit.caption_numbers(remix(web_set, join=table, join_on=on)) == [12, 13, 14]
