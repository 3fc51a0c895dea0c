import itertools
import json
import os
import shutil

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep import UsageError

FIELDS = {"vae": "none", "source.unit_size": 4}


@pytest.fixture
def photos(tmp_path):
    """Four units, of the numbers 10, 12, ... 40."""
    return kit.write_files(tmp_path / "photos", kit.pairs(range(10, 42, 2)))


def captions_in(folder):
    return sorted(path.read_text() for path in folder.glob("*.txt"))


def untouched(out, before):
    return sorted(int(name[:-5]) for name, _ in before.items() & kit.receipt_times(out).items())


def fix_a_caption(folder):
    kit.write(folder / "00020.txt", "a better caption")


def delete(*numbers):
    return lambda folder: [(folder / name).unlink() for name in kit.pairs(numbers)]


def add(*numbers):
    return lambda folder: kit.write_files(folder, kit.pairs(numbers))


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (fix_a_caption, [0, 2, 3]),
        (add(1, 2), [0, 1, 2, 3]),
        (add(21), [0, 2, 3]),
        (delete(10), [1, 2, 3]),
        (delete(18, 20, 22, 24), [0, 2, 3]),
    ],
    ids=["fixed caption", "added before all", "added inside", "first deleted", "a whole unit deleted"],
)
def test_only_the_units_that_changed_are_encoded_again(photos, encode, cli, change, kept):
    out = encode(photos, FIELDS)
    times, stored = kit.receipt_times(out), kit.snapshot(out)
    change(photos)
    with pytest.raises(UsageError, match="add --update"):
        encode(photos, FIELDS, out)
    assert kit.snapshot(out) == stored
    cli("encode", photos, "--out", out, "--vae", "none", "--size", 32, "--set", "source.unit_size=4", "--update")
    assert (sorted(kit.captions(out)), untouched(out, times)) == (captions_in(photos), kept)
    cli("verify", out)
    stored = kit.snapshot(out)
    assert kit.snapshot(encode(photos, FIELDS, out)) == stored


def test_an_updated_folder_can_still_be_moved(tmp_path, photos, encode):
    out = encode(photos, FIELDS)
    add(1, 13, 50)(photos)
    stored = kit.snapshot(encode(photos, FIELDS, out, update=True))
    assert kit.snapshot(encode(shutil.move(photos, tmp_path / "moved"), FIELDS, out)) == stored


def test_a_plan_of_the_first_release_is_left_alone_until_an_update(photos, encode):
    out = encode(photos, FIELDS)
    kit.edit_json(out / ".wdsprep/plans/000000.json", lambda x: x | {"units": [unit[:6] for unit in x["units"]]})
    stored, times = kit.snapshot(out), kit.receipt_times(out)
    assert kit.snapshot(encode(photos, FIELDS, out, update=True)) == stored
    fix_a_caption(photos)
    encode(photos, FIELDS, out, update=True)
    add(1)(photos)
    encode(photos, FIELDS, out, update=True)
    assert (sorted(kit.captions(out)), untouched(out, times)) == (captions_in(photos), [0, 2, 3])


def test_tars_are_replaced_added_and_dropped(tmp_path, encode, cli, capfd):
    source = kit.write_tars(tmp_path / "in", 3, 2)
    out = encode(source)
    times = kit.receipt_times(out)
    kit.write_tar(source / "001.tar", kit.pairs([7, 8, 9]))
    gone = (source / "002.tar").rename(tmp_path / "002.away")
    kit.write_tar(source / "003.tar", kit.pairs([20]))
    assert kit.captions(encode(source, out=out, update=True)) == kit.numbered([0, 1, 7, 8, 9, 20])
    assert untouched(out, times) == [0]
    assert "what is gone: " + str(source / "002.tar") in capfd.readouterr().err
    cli("verify", out, "--deep")
    gone.rename(source / "002.tar")
    assert kit.captions(encode(source, out=out)) == kit.numbered([0, 1, 7, 8, 9, 20, 4, 5])


def test_a_source_is_dropped_only_if_it_is_gone_and_not_if_it_is_left_out(tmp_path, site, encode):
    source = kit.write_tars(tmp_path / "in", 2, 1)
    urls = [site.add(f"{number}.tar", kit.tar_bytes(kit.pairs([number]))) for number in (2, 3)]
    out = encode([source, *urls])
    del site.files["3.tar"]
    assert kit.captions(encode(source / "000.tar", out=out, update=True)) == kit.numbered([0, 1, 2])


def test_an_update_keeps_to_the_limit(photos, encode):
    fields = FIELDS | {"limit": 10}
    out = encode(photos, fields)
    delete(12, 14)(photos)
    assert kit.captions(encode(photos, fields, out, update=True)) == captions_in(photos)[:10]
    add(11, 12, 13)(photos)
    assert kit.captions(encode(photos, fields, out, update=True)) == captions_in(photos)[:10]


def test_an_update_in_a_bucket(photos, encode, bucket, fetch):
    encode(photos, FIELDS, bucket.url)
    fix_a_caption(photos)
    delete(34, 36, 38, 40)(photos)
    encode(photos, FIELDS, bucket.url, update=True)
    copy = fetch()
    assert sorted(kit.captions(copy)) == captions_in(photos)
    assert {shard["name"]: shard["sha256"] for shard in kit.manifest(copy)["shards"]} == kit.digests(copy)


def test_a_kill_at_each_step_of_an_update_loses_nothing(tmp_path, photos, encode):
    before = encode(photos, FIELDS)
    fix_a_caption(photos)
    delete(34, 36, 38, 40)(photos)
    calm = encode(photos, FIELDS, shutil.copytree(before, tmp_path / "calm"), update=True)
    for step in itertools.count():
        out = shutil.copytree(before, tmp_path / f"killed-{step}")
        times = kit.receipt_times(out)
        if not kit.die_at(step, lambda out=out: encode(photos, FIELDS, out, update=True, workers=1)):
            break
        assert kit.manifest(out) in (kit.manifest(before), kit.manifest(calm))
        if not (out / ".wdsprep/changing").exists():
            assert {shard["name"]: shard["sha256"] for shard in kit.manifest(out)["shards"]} == kit.digests(out)
        encode(photos, FIELDS, out, update=True)
        assert (kit.digests(out), kit.manifest(out)) == (kit.digests(calm), kit.manifest(calm))
        assert (untouched(out, times), os.listdir(out / ".wdsprep/tmp")) == ([0, 2], [])
    assert step >= 15


@given(st.lists(st.sets(st.integers(0, 60), min_size=1), min_size=2, max_size=4), st.integers(1, 6), st.booleans())
def test_each_sample_is_in_one_unit_and_one_change_touches_one_unit(states, size, updating):
    from wdsprep.limits import Limits
    from wdsprep.sources.base import Context, Listing
    from wdsprep.sources.packing import packed_units, unpack
    from wdsprep.sources.spec import SourceSpec
    from wdsprep.sources.trees.cutting import Cutter

    def cut(numbers, planned):
        names = [f"{number:02d}" for number in sorted(numbers)]
        row, context = lambda n: (names[n], None), Context(SourceSpec(unit_size=size), Limits(), updating=updating)
        pieces = Cutter(names, row, context).pieces("tree", Listing(print, {"tree": planned}))
        units = packed_units("folder", "tree", pieces, row, str)
        assert sorted(name for unit in units for name, _ in unpack(unit.access)) == names
        assert len({unit.span for unit in units}) == len(units)
        return units

    units = []
    for numbers in states:
        units = cut(numbers, units)
        assert set(cut(numbers, units)) == set(units)
        for toggled in filter(None, (numbers ^ {0}, numbers ^ {30}, numbers ^ {min(numbers)})):
            assert len(set(units) - set(cut(toggled, units))) <= 1, json.dumps(sorted(toggled))
