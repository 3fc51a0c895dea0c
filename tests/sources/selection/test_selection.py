import json

import kit
import pytest

from wdsprep import UsageError
from wdsprep.dataset.conditions import parse_condition


@pytest.fixture
def source(tmp_path):
    for number in range(3):
        files = {}
        for i in range(number * 3, number * 3 + 3):
            files |= kit.pairs([i]) | {f"{i:05d}.json": json.dumps({"url": f"u{i}", "ids": {"n": i}})}
        kit.write_tar(tmp_path / "in" / f"{number}.tar", files)
    return tmp_path / "in"


ROWS = {
    "url": ["u8", "u0", "U1", "u2", "u8", "u7", None],
    "key": ["00008", "00000", "1", "00002", "00008", "00007", None],
    "n": [8, 0, 100, 2, 8, 7, None],
    "short": ["eight ", "", "no", None, "again", " ", "no"],
    "long": ["no", "zero", "no", "two", "no", None, "no"],
}


@pytest.mark.parametrize("on", ["url", "key", "ids.n"])
def test_the_join_is_exact_in_any_order(tmp_path, source, cli, small, on):
    table = kit.write(tmp_path / "t.parquet", kit.parquet_bytes(ROWS))
    flags = ["--join", table, "--join-on", on, "--join-caption", "short,long"]
    assert "matched 4 of 9" in cli("encode", source, "--out", tmp_path / "out", *small, *flags).out
    assert kit.captions(tmp_path / "out") == ["zero", "two", "eight"]
    assert kit.manifest(tmp_path / "out")["skipped"] == {"no_caption": 1, "not_in_join": 5}
    assert sorted(kit.digests(tmp_path / "out")) == ["shard-000000.tar", "shard-000002.tar"]


def test_a_hub_table_in_several_files_and_a_changed_one(source, hub, encode):
    files = {"a.parquet": kit.parquet_bytes({"url": ["u4"]}), "b.parquet": kit.parquet_bytes({"url": ["u1"]})}
    hub.commit(files)
    out = encode(source, {"join.table": "hf://datasets/own/name"})
    assert kit.captions(out) == kit.numbered([1, 4])
    hub.commit(files | {"b.parquet": files["a.parquet"]})
    with pytest.raises(UsageError, match="another joined table"):
        encode(source, {"join.table": "hf://datasets/own/name"}, out)


def test_a_join_that_matches_nothing_stops_early(tmp_path, encode):
    source, table = kit.write_tars(tmp_path / "in", 6, 40), kit.write(tmp_path / "t.csv", "key\nother\n")
    with pytest.raises(UsageError, match="120 of the first 120 samples are skipped as not_in_join.*--join-on"):
        encode(source, {"join.table": table, "join.on": "key"})


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        *[("score >= 5", True), ("score>5.5", False), ("text_number < 10", True), ("a.b == -1e0", True)],
        *[("lang == 'en'", True), ("lang != en", False), ("nsfw == false", True), ("lang > 3", False)],
        *[("absent < 1", False), ("absent != 1", False), ("absent == null", True), ("nan != 1", False)],
        *[("big == 9007199254740993", True), ("big == 9007199254740992", False)],
        *[("lang contains n", True), ("lang contains N", False), ("lang NOT contains 'a == b'", True)],
        *[("tags contains 'red f'", True), ("tags contains 7", True), ("tags not contains 70", True)],
        *[("absent not contains x", False), ("score contains 5", False), ("lang != 'a contains b'", True)],
    ],
)
def test_comparisons(text, holds):
    fields = {"score": 5, "text_number": "9", "a": {"b": -1}, "lang": "en", "nsfw": "False", "nan": float("nan")}
    assert parse_condition(text).holds(fields | {"big": 9007199254740993, "tags": ["red fox", 7]}) == holds


def test_filters_decide_from_the_header(tmp_path, encode):
    sizes = {"small": (60, 39), "long": (65, 40), "edge": (64, 40), "blank": (40, 40)}
    files = {f"{k}.jpg": kit.jpeg(0, size)[: None if k == "edge" else 650] for k, size in sizes.items()}
    files |= {f"{key}.txt": " " if key == "blank" else key for key in sizes}
    fields = {"filter": {"min_side": 40, "max_aspect": 1.6, "need_caption": True}}
    out = encode(kit.write_tar(tmp_path / "a.tar", files), fields)
    assert kit.captions(out) == ["edge"]
    assert [skip["reason"] for skip in kit.skips(out)] == ["too_small", "aspect_ratio", "no_caption"]
