"""What `encode OLD --out NEW` makes of merged, split, changed and unfinished datasets. No model is needed."""

import json
import os
import shutil

import kit
import numpy as np
import pytest

import wdsprep
from wdsprep import UsageError
from wdsprep.run.writing.unit_output import UnitOutput

PIXELS = {"vae": "none", "image.size": 8, "image.keep": "png", "source.unit_size": 3}
VIEW = {"views.v": {"size": 8, "store": "pixels"}}  # the main view's pixels again
CONTROL = {"views.c": {"file": "control.png", "store": "pixels"}}


@pytest.fixture
def derive(encode):
    return lambda parents, fields=None, **options: encode(parents, fields, recipe=None, **options)


def photos(folder, numbers, first=None):
    names = numbers if first is None else range(first, first + len(numbers))
    for name, number in zip(names, numbers, strict=True):
        kit.write_files(folder, {f"{name}.jpg": kit.jpeg(number), f"{name}.txt": f"caption {number}"})
    return folder


def flat(grey):
    return kit.saved(kit.picture(0).point(lambda _: grey), "PNG", compress_level=0)


def keys(out):
    return [sample["key"] for sample in kit.samples(out)]


def assert_own_pictures(out, count):
    samples = kit.samples(out)
    assert len(samples) == count
    for sample in samples:
        np.testing.assert_array_equal(sample["v.png"], sample["png"])


def test_two_deliveries_from_one_path_each_get_their_own_pictures(tmp_path, encode, derive, cli):
    parts = []
    for month, numbers in (("jan", range(10, 14)), ("feb", range(20, 24))):
        parts.append(encode(photos(tmp_path / "incoming", numbers, first=0), PIXELS))
        os.rename(tmp_path / "incoming", tmp_path / month)
    wdsprep.remix(parts, both := tmp_path / "both", shuffle=0, shard_samples=3, quiet=True)
    new = derive(both, VIEW, source=[tmp_path / "jan", tmp_path / "feb"])
    assert_own_pictures(new, 8)
    assert keys(new) == keys(both)
    cli("verify", new, "--deep", "--source", tmp_path / "jan", "--source", tmp_path / "feb")


def test_one_picture_in_two_sources_gets_the_view_file_beside_its_own(tmp_path, encode, derive):
    sources = [photos(tmp_path / side / "photos", [0]) for side in "ab"]
    old = encode(sources, PIXELS)
    for source, grey in zip(sources, (10, 200), strict=True):
        kit.write(source / "0.control.png", flat(grey))
    assert [x["c.png"][0, 0, 0] for x in kit.samples(derive(old, CONTROL))] == [10, 200]
    moved = [shutil.move(source, tmp_path / name) for source, name in zip(sources, "xy", strict=True)]
    derive(old, CONTROL, source=moved, complete=False)
    assert "two images are named 0" in json.dumps(encode.result.failures)


def test_parents_that_remix_would_not_merge_are_refused(tmp_path, encode, derive):
    source = photos(tmp_path / "photos", range(2))
    for other in ({"image.size": 16}, {"image.crop": "random"}):
        with pytest.raises(UsageError, match="cannot be merged"):
            derive([encode(source, PIXELS), encode(source, PIXELS | other)])
    pets = [photos(tmp_path / "pets" / name, [number]) for number, name in enumerate(("cat", "dog"))]
    cars = kit.write_tar(tmp_path / "cars.tar", kit.pairs([5]) | {"00005.cls": "0"})
    with pytest.raises(UsageError, match="their classes differ"):
        derive([encode(pets[0].parent, PIXELS), encode(cars, PIXELS)])


def test_a_key_that_two_parents_have_is_given_once(tmp_path, encode, derive):
    source = photos(tmp_path / "photos", range(4))
    parents = [encode(source, PIXELS), encode(source, PIXELS | {"source.caption_template": "again {caption}"})]
    new = derive(parents, VIEW, part=(1, 2))
    derive(parents, VIEW, out=new, part=(0, 2))
    assert_own_pictures(new, 8)
    assert keys(new)[:4] == keys(parents[0]) == [sample["json"]["first_key"] for sample in kit.samples(new)[4:]]
    assert kit.digests(new) == kit.digests(derive(parents, VIEW))


def test_changed_and_supplied_files_of_a_later_view_are_noticed(tmp_path, encode, derive):
    old = encode(source := photos(tmp_path / "photos", range(4)), PIXELS)
    kit.write_files(source, {f"{n}.control.png": flat(n) for n in range(3)})
    new = derive(old, CONTROL)
    assert encode.result.skipped == {"no_view": 1}
    kit.write(source / "3.control.png", flat(3))
    with pytest.raises(UsageError, match="--update"):
        derive(old, CONTROL, out=new)
    derive(old, CONTROL, out=new, update=True)
    before = os.stat(edited := source / "1.control.png")
    os.utime(kit.write(edited, flat(77)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert edited.stat().st_size == before.st_size
    derive(old, CONTROL, out=new, update=True)
    assert [sample["c.png"][0, 0, 0] for sample in kit.samples(new)] == [0, 77, 2, 3]


@pytest.mark.parametrize("fields", [VIEW, {"source.caption_template": "x {caption}"}])
def test_a_parent_that_has_shrunk_needs_an_update_which_leaves_other_shards_alone(tmp_path, encode, derive, fields):
    tars = kit.write_tars(tmp_path / "in", 3, 2)
    new = derive(old := encode(tars, PIXELS), fields)
    (tars / "001.tar").unlink()
    encode(tars, PIXELS, out=old, update=True, missing="drop")
    with pytest.raises(UsageError, match="--update"):
        derive(old, fields, out=new)
    before = kit.receipt_times(new)
    assert keys(derive(old, fields, out=new, update=True)) == keys(old)
    assert [name for name, time in kit.receipt_times(new).items() if time != before[name]] == ["000001.json"]


def test_a_split_gives_a_split_and_an_unfinished_dataset_is_refused(tmp_path, encode, derive):
    source = photos(tmp_path / "photos", range(6))
    wdsprep.remix(encode(source, PIXELS), final := tmp_path / "final", split={"val": 2}, quiet=True)
    new = derive(final, VIEW)
    assert encode.result.sides == {"train": 4, "val": 2}
    for side, count in encode.result.sides.items():
        assert_own_pictures(new / side, count)
        assert keys(new / side) == keys(final / side)
    with pytest.raises(UsageError, match="is not complete"):
        derive(encode(source, PIXELS, part=(0, 2)), VIEW)


def test_a_new_caption_is_made_from_the_sources_own(tmp_path, encode, derive):
    members = {"0.jpg": kit.jpeg(0), "0.json": json.dumps({"caption": "short", "alt": "long"})}
    old = encode(kit.write_tar(tmp_path / "a.tar", members), PIXELS | {"source.caption_template": "ohwx, {caption}"})
    between = derive(old, VIEW)
    assert kit.captions(between) == ["ohwx, short"]
    assert kit.captions(derive(between, {"source.caption_template": "zwx, {caption}"})) == ["zwx, short"]
    other = derive(old, {"source.caption": "alt"})
    assert kit.captions(other) == ["long"]
    assert kit.captions(derive(other, {"source.caption_template": "zwx, {caption}"})) == ["zwx, long"]
    with pytest.raises(UsageError, match="found no captions in misspelt"):
        derive(old, {"source.caption": "misspelt"})


def test_a_takedown_from_the_source_too_and_a_move_leave_no_dead_end(tmp_path, encode, derive, cli):
    old = encode(source := photos(tmp_path / "photos", range(5)), PIXELS)
    wdsprep.remix(old, clean := tmp_path / "clean", drop=[kit.write(tmp_path / "t.txt", "1\n")], shuffle=0, quiet=True)
    for name in ("1.jpg", "1.txt"):
        (source / name).unlink()
    assert_own_pictures(new := derive(clean, VIEW), 4)
    archive = source.rename(tmp_path / "archive")
    shutil.rmtree(clean)
    assert "--source" in cli("verify", new, "--deep", status=2).err
    assert "Encoded 2 samples again" in cli("verify", new, "--deep", "--source", archive).out


@pytest.mark.parametrize("column", ["png", "v.png"])
def test_a_deep_check_finds_a_column_of_another_sample(tmp_path, encode, derive, cli, monkeypatch, column):
    from wdsprep.deriving import copying

    old, pack = encode(photos(tmp_path / "photos", range(2)), PIXELS), copying.pack
    wrong = kit.stored_members(old)[1]["png"]
    monkeypatch.setattr(copying, "pack", lambda key, members: pack(key, members | {column: wrong}))
    new = derive(old, VIEW)
    cli("verify", new)
    assert f"Bad: shard-000000.tar: {keys(new)[0]}" in cli("verify", new, "--deep", status=1).out


def test_a_kill_at_any_step_is_resumed_to_the_same_shards(tmp_path, encode, derive, steps):
    old = encode(photos(tmp_path / "photos", range(4)), PIXELS)
    expected = kit.digests(derive(old, VIEW))
    for step in steps:
        out = tmp_path / f"killed{step}"
        was_killed = kit.die_at(step, lambda out=out: derive(old, VIEW, out=out))
        assert kit.digests(derive(old, VIEW, out=out)) == expected
        assert not (out / ".wdsprep/new-columns").exists()
        if not was_killed:
            break
    assert step > 14


def test_a_limit_can_be_raised_and_a_dry_run_writes_nothing(tmp_path, encode, derive, cli):
    old, new = encode(photos(tmp_path / "photos", range(7)), PIXELS), tmp_path / "new"
    assert "v.png" in cli("encode", old, "--set", "views.v={size: 8, store: pixels}", "--out", new, "--dry-run").out
    assert not new.exists()
    for limit in (2, 5):
        assert keys(derive(old, VIEW | {"limit": limit}, out=new)) == keys(old)[:limit]


def test_conditions_see_the_stored_fields_and_measures_that_must_be_taken_first(tmp_path, encode, derive):
    source = photos(tmp_path / "photos", range(3))
    kit.write(source / "3.png", flat(9))
    old = encode(source, PIXELS)
    assert keys(derive(old, {"filter.where": "contrast > 0"})) == keys(old)[:3]
    assert keys(derive(old, {"filter.where": f"key == '{keys(old)[1]}'"})) == keys(old)[1:2]


@pytest.mark.slow
def test_two_ranks_make_the_shards_of_one(tmp_path, encode, derive, vae_path):
    old = encode(photos(tmp_path / "photos", range(12)), {"source.unit_size": 3}, batch_size=1)
    wdsprep.remix(old, mixed := tmp_path / "mixed", shuffle=0, shard_samples=4, quiet=True)
    not_the_first = f"key != '{keys(mixed)[0]}'"  # so the limit needs a second round
    flags = ["--limit", 5, "--set", f"filter.where={not_the_first}", "--set", "views.hi.size=64"]
    flags += ["--device", "cpu", "--precision", "fp32", "--threads", 1, "--batch-size", 1]
    kit.finish(kit.start(mixed, "--out", tmp_path / "new", *flags, launcher=kit.ranks(2)))
    fields = {"views.hi.size": 64, "limit": 5, "filter.where": not_the_first}
    assert kit.digests(tmp_path / "new") == kit.digests(derive(mixed, fields, batch_size=1))


def test_a_datasets_shards_are_not_taken_for_photos_unless_told(tmp_path, encode):
    old = encode(photos(tmp_path / "photos", range(4)), PIXELS)
    with pytest.raises(UsageError, match="is a dataset of wdsprep's.*--kind tar"):
        encode(f"{old}/shard-*.tar", PIXELS)
    assert len(kit.samples(encode(f"{old}/shard-*.tar", PIXELS | {"source.kind": "tar"}))) == 4


def test_encode_and_remix_give_a_repeated_key_the_same_successor(tmp_path, encode, derive):
    source = photos(tmp_path / "photos", range(3))
    parents = [encode(source, PIXELS), encode(source, PIXELS)]
    wdsprep.remix(parents, tmp_path / "merged", quiet=True)
    assert keys(derive(parents)) == keys(tmp_path / "merged")


def test_the_past_goes_on_through_new_columns_and_an_update_that_names_one_parent(tmp_path, encode, derive):
    first, second = photos(tmp_path / "a", range(3)), photos(tmp_path / "b", [3, 4, 3], first=3)
    wdsprep.remix(encode(second, PIXELS), unique := tmp_path / "unique", dedup="exact", quiet=True)
    fewer = {"filter.where": "source_key != '0'"}
    new = derive([old := encode(first, PIXELS), unique], fewer)
    filtered = keys(old)[0]
    encode(photos(first, [7]), PIXELS, out=old, update=True)
    derive(old, fewer, out=new, update=True)
    takedown = kit.write(tmp_path / "list.txt", f"5\n{filtered}\n")  # 5 gave way to 3
    result = wdsprep.remix(new, tmp_path / "clean", drop=[takedown], quiet=True)
    assert (kit.caption_numbers(tmp_path / "clean"), result.unmatched) == ([1, 2, 4, 7], {})


def test_a_sample_without_a_view_file_does_not_get_that_of_its_twin(tmp_path, encode, derive):
    sources = [photos(tmp_path / side / "photos", [0]) for side in "ab"]
    old = encode(sources, PIXELS)
    kit.write(sources[0] / "0.control.png", flat(10))
    assert keys(derive(old, CONTROL)) == keys(old)[:1]
    assert encode.result.skipped == {"no_view": 1}


@pytest.mark.parametrize("fields", [VIEW, {}])
def test_a_limit_takes_the_first_kept_samples_of_a_shuffled_parent(tmp_path, encode, derive, fields):
    sources = [photos(tmp_path / "a", range(9)), photos(tmp_path / "b", range(3))]
    wdsprep.remix(encode(sources, PIXELS), old := tmp_path / "old", shuffle=1, shard_samples=5, quiet=True)
    assert keys(derive(old, fields | {"limit": 7})) == keys(old)[:7]
    late = [sample["key"] for sample in kit.samples(old) if sample["txt"] == "caption 2"]
    assert keys(derive(old, fields | {"limit": 1, "filter.where": "txt == 'caption 2'"})) == late[:1]
    assert keys(derive(old, fields | {"limit": 5, "filter.where": "txt == 'caption 2'"})) == late


def test_a_missing_picture_is_reported_under_a_limit_and_found_when_it_is_back(tmp_path, encode, derive):
    photos(tmp_path, range(4))
    rows = {"image": [{"bytes": None, "path": f"{n}.jpg"} for n in range(4)]}
    old = encode(kit.write(tmp_path / "table.parquet", kit.parquet_bytes(rows)), PIXELS)
    away = (tmp_path / "1.jpg").rename(tmp_path / "away")
    derive(old, VIEW | {"limit": 3}, complete=False)
    waiting, accepted = derive(old, VIEW, complete=False), derive(old, VIEW, accept_damaged=True)
    assert len(keys(accepted)) == 3
    away.rename(tmp_path / "1.jpg")
    assert keys(derive(old, VIEW, out=waiting)) == keys(derive(old, VIEW, out=accepted, update=True)) == keys(old)


def test_parents_that_limits_cut_from_one_source_all_get_their_pictures(tmp_path, encode, derive):
    source = kit.write_tar(tmp_path / "in.tar", kit.pairs(range(9)))
    odd = {"filter.where": ["source_key != '00000'", "source_key != '00002'"]}
    assert_own_pictures(derive([encode(source, PIXELS | more | {"limit": 4}) for more in ({}, odd)], VIEW), 8)


def test_a_users_filter_sees_the_samples_name_in_its_source(tmp_path, encode, derive):
    plugin = kit.write(tmp_path / "own.py", "def keep(sample):\n    return sample.key != '1'\n")
    old = encode(photos(tmp_path / "photos", range(3)), PIXELS)
    assert kit.caption_numbers(derive(old, {"filter.use": f"{plugin}:keep"})) == [0, 2]


def test_inspect_shows_how_far_the_new_columns_have_come(tmp_path, encode, derive, cli, monkeypatch):
    old = encode(photos(tmp_path / "photos", range(9)), PIXELS)

    def fail_the_last_unit(output, end, runtime, seal=UnitOutput.seal):
        if end.unit == 2:
            raise RuntimeError("out of luck")
        return seal(output, end, runtime)

    with monkeypatch.context() as patch:
        patch.setattr(UnitOutput, "seal", fail_the_last_unit)
        new = derive(old, VIEW, complete=False)
    report = json.loads(cli("inspect", new, "--json").out)
    assert (report["samples"], report["new_columns"]) == (0, {"samples": 6, "planned": 3, "finished": 2})
    assert ["out of luck" in failure["error"] for failure in report["failures"]] == [True]
    assert "computed before any shard is written: 6 samples, 2 of 3 units." in cli("inspect", new).out
    assert json.loads(cli("inspect", derive(old, VIEW, out=new), "--json").out)["new_columns"] is None
