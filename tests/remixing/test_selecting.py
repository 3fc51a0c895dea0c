import hashlib
import itertools
import json
from collections import Counter

import kit
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

ALL = set(range(40))


def url(number):
    return f"https://photos.example/{number}.jpg"


def sha256(number):
    return hashlib.sha256(kit.jpeg(number)).hexdigest()


def gone(out):
    return ALL - set(kit.caption_numbers(out))


LISTS = {
    "source keys.txt": "p11\np12.jpg",
    "urls.txt": f"# takedown of 2 March\n\n{url(11)}\n  {url(12)}  \n",
    "windows.txt": f"{url(11)}\r\n{url(12)}\r\n".encode("utf-16"),
    "marked.txt": f"{url(11)}\r\n{url(12)}".encode("utf-8-sig"),
    "hashes.txt": f"{sha256(11).upper()}\n{sha256(12)}  p12.jpg\n",
    "one column.csv": f"URL\n{url(11)}\n{url(12)}\n",
    "table.csv": f'reason;url\n"asked; twice";{url(11)}\nlaw;{url(12)}\n',
    "rows.jsonl": f'{{"url": "{url(11)}"}}\n{{"url": null, "key": "p12"}}\n',
    "table.parquet": kit.parquet_bytes({"sha256": [sha256(11), sha256(12)], "why": ["a", "b"]}),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_names_samples_in_any_usual_way(web_set, tmp_path, remix, name):
    listed = kit.write(tmp_path / name, LISTS[name])
    assert gone(remix(web_set, drop=listed)) == {11, 12}
    assert (remix.result.skipped, remix.result.unmatched) == ({"in_drop_list": 2}, {})
    assert kit.caption_numbers(remix(web_set, keep=listed)) == [11, 12]


def test_a_takedown_that_misses_is_shown_even_when_quiet(web_set, tmp_path, cli):
    listed = kit.write(tmp_path / "takedown.txt", "\n".join(map(url, range(38, 55))))
    for _ in ("the first run", "a rerun"):
        run = cli("remix", web_set, "--out", tmp_path / "out", "--drop", listed, "--quiet")
        assert f"15 of 17 entries match no sample: {url(40)}, " in run.err
    unmatched = (tmp_path / "out/.wdsprep/unmatched.txt").read_text().splitlines()
    assert [line.split()[-1] for line in unmatched] == list(map(url, range(40, 55)))
    assert [(x["source_key"], x["detail"]) for x in kit.skips(tmp_path / "out")] == [
        *((f"p{n}", "a copy of a listed picture") for n in (8, 9)),
        *((f"p{n}", f"listed as {url(n)}") for n in (38, 39)),
    ]


def test_a_hash_drops_every_copy_of_its_file(web_set, tmp_path, cli):
    run = cli("remix", web_set, "--out", tmp_path / "out", "--drop", kit.write(tmp_path / "list.txt", sha256(2)))
    assert gone(tmp_path / "out") == {2, 32}
    assert "warning" not in run.err


def test_where_sees_measures_sizes_metadata_classes_and_scores(web_set, sorted_set, remix):
    samples = kit.samples(web_set)
    values = {
        "sharpness": [x["measures.json"]["sharpness"] for x in samples],
        "contrast": [x["measures.json"]["contrast"] for x in samples],
        "aesthetic": [n % 10 for n in range(40)],
        "light": [float(str(x["light"])) for x in samples],
    }
    for field, numbers in values.items():
        least = sorted(numbers)[20]
        kept = kit.caption_numbers(remix(web_set, where=f"{field} >= {least}"))
        assert kept == [n for n in range(40) if numbers[n] >= least], field
    assert kit.caption_numbers(remix(sorted_set, where=["width >= 60", "aspect < 1.6"])) == [12, 13, 14, 15]
    assert kit.caption_numbers(remix(sorted_set, where="class == class03")) == [15, 16, 17, 18, 19]


def test_a_join_selects_and_lends_its_columns_to_where(web_set, tmp_path, remix):
    table = kit.write(tmp_path / "scores.csv", "url,nsfw\n" + "".join(f"{url(n)},0.{n}\n" for n in range(1, 10)))
    assert kit.caption_numbers(remix(web_set, join=table, where="nsfw < 0.45")) == [1, 2, 3, 4]
    assert remix.result.skipped == {"not_in_join": 31, "filtered": 5}
    table = kit.write(tmp_path / "hashes.parquet", kit.parquet_bytes({"sha256": [sha256(4), sha256(20)]}))
    assert kit.caption_numbers(remix(web_set, join=table, join_on="sha256")) == [4, 20, 34]
    table = kit.write(tmp_path / "keys.csv", f"key,note\np3,a\n{kit.samples(web_set)[25]['key']},b\n")
    assert kit.caption_numbers(remix(web_set, join=table, join_on="key")) == [3, 25]


def test_a_dry_run_gives_the_real_counts_and_writes_nothing(web_set, tmp_path, cli):
    call = "remix", web_set, "--out", tmp_path / "out", "--where", "aesthetic > 1", "--dedup", "exact"
    dry = cli(*call, "--dry-run").out
    assert "Read 40 samples: 24 kept, 16 dropped.\nDropped: 8 filtered, 8 duplicate." in dry
    assert not (tmp_path / "out").exists()
    cli(*call)
    assert kit.manifest(tmp_path / "out")["skipped"] == {"duplicate": 8, "filtered": 8}


def test_kept_and_dropped_are_what_was_read_with_any_flags(web_set, tmp_path, remix):
    names = itertools.count()
    some = st.sets(st.integers(0, 44), max_size=12)

    def listed(numbers):
        return kit.write(tmp_path / f"{next(names)}.csv", "\n".join(["url", *map(url, numbers)]))

    @settings(max_examples=40)
    @given(
        flags=st.fixed_dictionaries(
            {},
            optional={
                "shuffle": st.integers(0, 2**64 - 1),
                "shard_samples": st.integers(3, 50),
                "split": st.sampled_from([{"val": 2}, {"val": 2, "test": 2}]),
                "dedup": st.sampled_from(["exact", "near"]),
                "columns": st.just("txt"),
                "anonymous": st.just(True),
            },
        ),
        sets=st.fixed_dictionaries({}, optional={"drop": some, "keep": some, "join": some}),
        least=st.integers(0, 2),
    )
    def check(flags, sets, least):
        sets = {name: numbers - {12, 13, 14, 15, 16, 17, 18} for name, numbers in sets.items()}
        lists = {name: listed(numbers if name == "drop" else ALL - numbers) for name, numbers in sets.items()}
        out = remix(web_set, where=f"aesthetic >= {least}", **flags, **lists)
        same_file = {n for n in ALL for listed in sets.get("drop", ()) if listed in ALL and n % 30 == listed % 30}
        selected = sorted(n for n in ALL.difference(*sets.values(), same_file) if n % 10 >= least)
        if "dedup" in flags:
            selected = [n for n in selected if n - 30 not in selected]
        sides = [out / side for side in ("train", *flags["split"])] if "split" in flags else [out]
        assert sorted(n for side in sides for n in kit.caption_numbers(side)) == selected
        keys = [sample["key"] for sample in kit.samples(web_set)]
        dropped = kit.skips(sides[0])
        assert sorted([keys.index(line["key"]) for line in dropped] + selected) == sorted(ALL)
        assert remix.result.skipped == Counter(line["reason"] for line in dropped)
        assert sum(json.loads((side / "manifest.json").read_text())["read"] for side in sides) == 40
        for side in sides:
            *full, _ = (shard["samples"] for shard in kit.manifest(side)["shards"])
            assert set(full) <= {flags.get("shard_samples")}

    check()


def test_a_url_is_the_same_however_it_is_signed(web_set, tmp_path, remix, cli):
    signed = f"{url(11)}?X-Amz-Signature=5ecre7&X-Amz-Expires=60"
    listed = kit.write(tmp_path / "list.csv", f"url\n{signed}\n{signed.replace('11', '77')}")
    run = cli("remix", web_set, "--out", tmp_path / "out", "--drop", listed)
    assert gone(tmp_path / "out") == {11}
    assert b"5ecre7" not in kit.everything_in(tmp_path / "out") + run.err.encode()
    assert kit.caption_numbers(remix(web_set, join=listed)) == [11]
