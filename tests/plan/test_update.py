import hashlib
import json
import os
import pty
import shutil
import sys

import kit
import models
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


def edit_unseen(path, old, new):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("packing", ["folder", "tar"])
def test_an_edit_that_keeps_the_size_and_the_time_is_seen(tmp_path, photos, encode, packing):
    source = photos if packing == "folder" else kit.write_tars(tmp_path / "in", 4, 6)
    times = kit.receipt_times(out := encode(source, FIELDS))
    edit_unseen(source / ("00020.txt" if packing == "folder" else "003.tar"), b"caption 20", b"CAPTION 20")
    assert "CAPTION 20" in kit.captions(encode(source, FIELDS, out, update=True))
    assert untouched(out, times) == ([0, 2, 3] if packing == "folder" else [0, 1, 2])


def test_files_that_a_filter_or_a_limit_left_unread_do_not_count_as_changed(photos, encode):
    (photos / "00012.txt").unlink()
    fields = FIELDS | {"filter.need_caption": True, "limit": 5}
    times = kit.receipt_times(out := encode(photos, fields))
    kit.write(photos / "00012.jpg", kit.jpeg(99))
    assert kit.receipt_times(encode(photos, fields, out, update=True)) == times


def table_of_paths(folder, kind):
    names = [f"{number}.jpg" for number in range(3)]
    kit.write_files(folder / "images", {name: kit.jpeg(number) for number, name in enumerate(names)})
    if kind == "parquet":
        return kit.write(folder / "a.parquet", kit.parquet_bytes({"image": [f"images/{name}" for name in names]}))
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    captions = [{"image_id": number, "caption": "a photo"} for number in range(3)]
    return kit.write(folder / "captions.json", json.dumps({"images": images, "annotations": captions}))


@pytest.mark.parametrize("kind", ["parquet", "coco"])
def test_a_picture_that_a_table_names_by_path_is_replaced(tmp_path, encode, kind):
    table = table_of_paths(tmp_path / "in", kind)
    out = encode(table, FIELDS)
    kit.write(tmp_path / "in/images/1.jpg", kit.jpeg(99))
    digests = [sample["json"]["sha256"] for sample in kit.samples(encode(table, FIELDS, out, update=True))]
    assert digests == [hashlib.sha256(kit.jpeg(number)).hexdigest() for number in (0, 99, 2)]


def test_a_table_whose_pictures_are_all_out_of_reach_counts_as_gone(tmp_path, encode):
    table = table_of_paths(tmp_path / "in", "parquet")
    stored = kit.snapshot(out := encode(table, FIELDS))
    shutil.rmtree(tmp_path / "in/images")
    with pytest.raises(UsageError, match="3 samples of .*a.parquet.*--missing drop"):
        encode(table, FIELDS, out, update=True)
    assert kit.snapshot(encode(table, FIELDS, out, update=True, missing="keep")) == stored


@pytest.mark.parametrize("packing", ["folder", "tar"])
def test_captions_that_are_added_to_a_set_without_any_are_stored(tmp_path, encode, packing):
    write, files = kit.write_tar if packing == "tar" else kit.write_files, kit.pairs(range(6))
    source = write(tmp_path / f"a.{packing}", {name: data for name, data in files.items() if name.endswith("jpg")})
    out = encode(source, FIELDS)
    write(source, files)
    assert kit.digests(encode(source, FIELDS, out, update=True)) == kit.digests(encode(source, FIELDS))
    assert kit.captions(out) == kit.numbered(range(6))


@pytest.mark.parametrize("packing", ["folder", "zip"])
def test_the_last_class_that_is_left_keeps_its_label(tmp_path, encode, packing):
    def write(*classes):
        files = {f"{name}/{number}.jpg": kit.jpeg(number) for name in classes for number in range(2)}
        if packing == "zip":
            return kit.write(tmp_path / "pets.zip", kit.zip_bytes(files))
        shutil.rmtree(tmp_path / "pets", ignore_errors=True)
        return kit.write_files(tmp_path / "pets", files)

    out = encode(write("cat", "dog"), FIELDS)
    encode(write("dog"), FIELDS, out, update=True)
    assert ([sample["cls"] for sample in kit.samples(out)], kit.manifest(out)["classes"]) == ([1, 1], ["cat", "dog"])


def test_tars_are_replaced_added_and_dropped(tmp_path, encode, cli):
    source = kit.write_tars(tmp_path / "in", 3, 2)
    out = encode(source)
    times = kit.receipt_times(out)
    kit.write_tar(source / "001.tar", kit.pairs([7, 8, 9]))
    gone = (source / "002.tar").rename(tmp_path / "002.away")
    kit.write_tar(source / "003.tar", kit.pairs([20]))
    assert kit.captions(encode(source, out=out, update=True, missing="drop")) == kit.numbered([0, 1, 7, 8, 9, 20])
    assert untouched(out, times) == [0]
    cli("verify", out, "--deep")
    gone.rename(source / "002.tar")
    assert kit.captions(encode(source, out=out)) == kit.numbered([0, 1, 7, 8, 9, 20, 4, 5])


def test_a_source_is_dropped_only_if_it_is_gone_and_not_if_it_is_left_out(tmp_path, site, encode):
    source = kit.write_tars(tmp_path / "in", 2, 1)
    urls = [site.add(f"{number}.tar", kit.tar_bytes(kit.pairs([number]))) for number in (2, 3)]
    out = encode([source, *urls])
    del site.files["3.tar"]
    assert kit.captions(encode(source / "000.tar", out=out, update=True, missing="drop")) == kit.numbered([0, 1, 2])


def test_a_tar_that_a_pattern_has_lost_is_refused_listed_and_dropped_only_by_the_flag(tmp_path, cli):
    source, out = kit.write_tars(tmp_path / "in", 3, 2), tmp_path / "out"
    command = ["encode", source / "*.tar", "--out", out, "--vae", "none", "--size", 32]
    cli(*command)
    stored = kit.snapshot(out)
    (source / "001.tar").unlink()
    for flags in ([], ["--update"], ["--missing", "drop"]):
        assert "--update --missing drop" in cli(*command, *flags, status=2).err
    assert f"Gone: 2 samples of {source}/001.tar." in cli(*command, "--update", "--dry-run").out
    cli(*command, "--update", "--missing", "keep")
    assert kit.snapshot(out) == stored
    cli(*command, "--update", "--missing", "drop")
    cli(*command)
    assert kit.captions(out) == kit.numbered([0, 1, 4, 5])


@pytest.mark.parametrize(("answer", "left"), [("drop", [0]), ("keep", [0, 1])])
def test_at_a_terminal_the_user_is_asked_before_a_sources_samples_go(tmp_path, encode, monkeypatch, answer, left):
    out = encode(source := kit.write_tars(tmp_path / "in", 2, 1), FIELDS)
    (source / "001.tar").unlink()
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as user, open(terminal) as stdin, open(os.dup(terminal), "w") as stderr:
        user.write(f"{answer}\n".encode())
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "stderr", stderr)
            encode(source, FIELDS, out, update=True)
    assert kit.captions(out) == kit.numbered(left)


def test_a_url_that_is_not_found_without_its_signature_loses_no_sample(tmp_path, site, encode):
    url, extra = site.add("a.tar", kit.tar_bytes(kit.pairs([0]))), kit.write_tar(tmp_path / "b.tar", kit.pairs([1]))
    stored = kit.snapshot(out := encode(f"{url}?sig=ok", FIELDS))
    del site.files["a.tar"]  # as a private server answers a request with no signature
    with pytest.raises(UsageError, match="--missing keep"):
        encode(extra, FIELDS, out, update=True)
    assert kit.snapshot(out) == stored
    assert kit.captions(encode(extra, FIELDS, out, update=True, missing="keep")) == kit.numbered([0, 1])


def test_a_path_that_is_not_utf8_is_not_taken_for_gone(tmp_path, encode):
    out = encode(kit.write_tar(tmp_path / os.fsdecode(b"caf\xe9/a.tar"), kit.pairs([0])), FIELDS)
    extra = kit.write_tar(tmp_path / "b.tar", kit.pairs([1]))
    assert kit.captions(encode(extra, FIELDS, out, update=True, missing="drop")) == kit.numbered([0, 1])


def test_an_update_keeps_to_the_limit(photos, encode):
    fields = FIELDS | {"limit": 10}
    out = encode(photos, fields)
    delete(12, 14)(photos)
    assert kit.captions(encode(photos, fields, out, update=True)) == captions_in(photos)[:10]
    add(11, 12, 13)(photos)
    assert kit.captions(encode(photos, fields, out, update=True)) == captions_in(photos)[:10]


@pytest.mark.parametrize("change", ["a source is added", "the limit is raised", "a repair"])
def test_a_change_that_fails_leaves_the_old_manifest_and_says_that_it_is_not_complete(tmp_path, encode, cli, change):
    tars = sorted(kit.write_tars(tmp_path / "in", 2, 2).iterdir())
    failing = f"pipe:[ -e {tmp_path}/down ] && exit 1; cat {tars[1]}"
    sources = [tars[0]] if change == "a source is added" else [tars[0], failing]
    manifest = kit.manifest(out := encode(sources, FIELDS | {"limit": 1 if change == "the limit is raised" else None}))
    if change == "a repair":
        edit_unseen(out / "shard-000001.tar", b"caption 2", b"CAPTION 2")
        cli("verify", out, "--repair", status=1)
    (tmp_path / "down").touch()
    encode([tars[0], failing], FIELDS, out, complete=False)
    assert kit.manifest(out) == manifest
    assert json.loads(cli("inspect", out, "--json").out)["complete"] is False
    (tmp_path / "down").unlink()
    assert kit.captions(encode([tars[0], failing], FIELDS, out)) == kit.numbered(range(4))
    cli("verify", out)


def test_an_update_in_a_bucket(photos, encode, bucket, fetch):
    encode(photos, FIELDS, bucket.url)
    fix_a_caption(photos)
    delete(34, 36, 38, 40)(photos)
    encode(photos, FIELDS, bucket.url, update=True)
    copy = fetch()
    assert sorted(kit.captions(copy)) == captions_in(photos)
    assert {shard["name"]: shard["sha256"] for shard in kit.manifest(copy)["shards"]} == kit.digests(copy)


def test_a_kill_at_each_step_of_an_update_loses_nothing(tmp_path, photos, encode, steps):
    before = encode(photos, FIELDS)
    fix_a_caption(photos)
    delete(34, 36, 38, 40)(photos)
    calm = encode(photos, FIELDS, shutil.copytree(before, tmp_path / "calm"), update=True)
    for step in steps:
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


def test_an_update_does_not_vouch_for_a_damaged_empty_caption(tmp_path, encode, cli):
    source, fields = kit.write_tars(tmp_path / "in", 1, 2), models.encoder_fields("t5 text", tmp_path) | {"vae": "none"}
    data = bytearray((file := encode(source, fields) / "empty-caption.npz").read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    encode(kit.write_tars(source, 2, 2), fields, out=file.parent, update=True)
    assert "Bad: empty-caption.npz" in cli("verify", file.parent, status=1).out


def test_an_edited_table_whose_pictures_are_out_of_reach_loses_no_sample(tmp_path, encode):
    def write_table(**columns):
        rows = {"image": [{"bytes": None, "path": f"img/{n}.jpg"} for n in range(3)], **columns}
        return kit.write(tmp_path / "table.parquet", kit.parquet_bytes(rows))

    pictures = kit.write_files(tmp_path / "img", {f"{n}.jpg": kit.jpeg(n) for n in range(3)})
    sources = [write_table(), kit.write_tar(tmp_path / "a.tar", {"7.jpg": kit.jpeg(7)})]
    out = encode(sources, {"vae": "none"})
    pictures.rename(tmp_path / "unmounted")
    write_table(score=[1, 2, 3])
    kit.write_tar(sources[1], kit.pairs([7]))  # captions would have every unit encoded again
    with pytest.raises(UsageError, match="3 samples of .*table.parquet"):
        encode(sources, {"vae": "none"}, out=out, update=True)
    with pytest.raises(UsageError, match=r"source\.store_captions=false"):
        encode(sources, {"vae": "none"}, out=out, update=True, missing="keep")
    fields = {"vae": "none", "source.store_captions": False}
    assert len(kit.samples(encode(sources, fields, out=out, update=True, missing="keep"))) == 4
