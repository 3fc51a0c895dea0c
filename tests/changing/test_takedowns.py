"""`drop --list`. What is left of a sample is searched for in every byte of the folder, and inside its tables."""

import hashlib
import itertools
import json
import os
import shutil
import tarfile

import kit
import pyarrow.parquet
import pytest
from PIL import Image

import wdsprep
from wdsprep import UsageError
from wdsprep.changing.takedown import job

PIXELS = {"vae": None, "image.size": 8, "image.keep": "png"}
ON_THE_CPU = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}
LOOPBACK = PIXELS | {"source.download.private_hosts": True}


def name(number):
    return f"holiday{number:03d}x"


def caption(number):
    return f"Person number {number:03d} at home"


def url(number):
    return f"https://photos.example/{name(number)}.jpg"


def files(numbers):
    found = {}
    for n in numbers:
        found |= {f"{name(n)}.jpg": kit.jpeg(n), f"{name(n)}.txt": caption(n)}
        found[f"{name(n)}.json"] = json.dumps({"url": url(n), "owner": f"owner{n:03d}x"})
    return found


def traces(folder, *numbers):
    """The files that still hold something of these samples."""
    signs = [x for n in numbers for x in (name(n).encode(), caption(n).encode(), b"owner%03dx" % n, kit.jpeg(n))]
    signs += [hashlib.sha256(kit.jpeg(n)).hexdigest().encode() for n in numbers]
    found = []
    for path, data in kit.snapshot(folder).items():
        if path.suffix == ".parquet":
            data += str(pyarrow.parquet.read_table(folder / path).to_pydict()).encode()
        found += [str(path)] * any(sign in data or sign in str(path).encode() for sign in signs)
    return found


def numbers_in(*outs):
    return sorted(int(text.split()[2]) for out in outs for text in kit.captions(out))


@pytest.fixture
def drop(tmp_path):
    def run(dataset, *entries, **options):
        listed = kit.write(tmp_path / "takedown.txt", "".join(f"{entry}\n" for entry in entries))
        result = wdsprep.drop(dataset, list=listed, quiet=True, **options)
        assert result.complete != options.get("dry_run", False), result
        return result

    return run


@pytest.fixture
def album(tmp_path, encode):
    """Nine photos of a folder, in three units."""
    return encode(kit.write_files(tmp_path / "in", files(range(9))), PIXELS | {"source.unit_size": 3})


def update(encode, source, out, fields=PIXELS | {"source.unit_size": 3}, **options):
    return encode(source, fields, out, **{"update": True} | options)


def versions(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.tar")}


@pytest.mark.slow
def test_three_samples_of_a_hundred_shards_cost_three_shards_of_each_group(tmp_path, encode, drop, cli):
    out = encode(kit.write_files(tmp_path / "in", files(range(200))), {"source.unit_size": 2})
    wdsprep.add(out, set={"views.hi.size": 64}, **ON_THE_CPU)
    (group,) = (out / "columns").iterdir()
    before, old = versions(out), list(wdsprep.Dataset(out))
    assert len(before) == 200
    result = drop(out, old[10]["key"], url(77), hashlib.sha256(kit.jpeg(198)).hexdigest())

    assert (result.samples, result.skipped) == (197, {"in_drop_list": 3})
    rewritten = {path for path, version in versions(out).items() if version != before[path]}
    assert rewritten == {folder / f"shard-{n:06d}.tar" for folder in (out, group) for n in (5, 38, 99)}
    assert traces(out, 10, 77, 198) == [] != traces(out, 11)
    everything = kit.everything_in(out)
    for number, sample in enumerate(old):
        for column in ("latent", "hi_latent"):
            assert (sample[column].numpy().tobytes() in everything) == (number not in (10, 77, 198))
    assert "Good: 197 samples" in cli("verify", out, "--deep").out


def test_no_update_repair_or_new_source_brings_one_back(album, encode, drop, tmp_path, cli):
    drop(album, f"{name(0)}.jpg", name(3), url(7))
    source, kept, shards = tmp_path / "in", [1, 2, 4, 5, 6, 8], kit.digests(album)
    assert traces(album, 0, 3, 7) == []
    assert [skip["reason"] for skip in kit.skips(album)] == ["in_drop_list"] * 3
    assert "Skipped as in_drop_list: 3" in cli("inspect", album).out

    times = kit.receipt_times(album)
    for is_an_update in (False, True):  # the units that began with a dropped sample are still recognised
        assert kit.receipt_times(update(encode, source, album, update=is_an_update)) == times
    (album / "shard-000001.tar").unlink()
    assert kit.digests(update(encode, source, album, update=False)) == shards

    (source / f"{name(3)}.jpg").rename(source / "renamed.jpg")  # which leaves its caption without a picture
    kit.write(source / f"{name(0)}.txt", f"{caption(0)}, edited")
    resaved = {"other.png": kit.saved(kit.picture(7), "PNG"), "other.json": json.dumps({"url": url(7)})}
    more = kit.write_tar(tmp_path / "more.tar", {"again.jpg": kit.jpeg(0)} | resaved | files([20]))
    assert numbers_in(update(encode, [source, more], album)) == [*kept, 20]
    assert traces(album, 0, 3, 7) == []


@pytest.mark.slow
def test_a_dry_run_of_an_update_does_not_count_them_and_an_unfinished_one_must_end_first(album, drop, cli, tmp_path):
    drop(album, name(1))
    kit.write_files(tmp_path / "in", {f"{name(n)}.txt": caption(10 + n) for n in (0, 1, 4)})
    said = cli("encode", "--out", album, "--update", "--dry-run").out
    assert (name(0) in said, name(1) in said) == (True, False)
    cli("encode", "--out", album, "--update", "--part", "0/2")
    listed, before = kit.write(tmp_path / "next.txt", name(2)), kit.snapshot(album)
    assert "again" in cli("drop", album, "--list", listed, status=2).err
    assert kit.snapshot(album) == before
    cli("encode", "--out", album, "--update")
    cli("drop", album, "--list", listed)
    assert (numbers_in(album), traces(album, 1, 2)) == ([3, 5, 6, 7, 8, 10, 14], [])


@pytest.mark.slow
def test_another_picture_may_take_the_name_and_deleting_the_file_changes_one_unit(album, encode, drop, tmp_path):
    drop(album, name(3), name(7))
    before = kit.receipt_times(album)
    for suffix in ("jpg", "txt", "json"):
        (tmp_path / f"in/{name(3)}.{suffix}").unlink()
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    after = kit.receipt_times(update(encode, moved, album))
    assert [unit for unit in after if after[unit] != before[unit]] == ["000001.json"]
    kit.write_files(moved, {f"{name(7)}.jpg": kit.jpeg(30), f"{name(7)}.txt": caption(30), f"{name(7)}.json": "{}"})
    assert numbers_in(update(encode, moved, album)) == [0, 1, 2, 4, 5, 6, 8, 30]


@pytest.mark.slow
def test_new_columns_for_a_merge_leave_them_out_of_every_dataset(album, encode, drop, tmp_path):
    drop(album, name(1))
    other = encode(kit.write_files(tmp_path / "other", files([20]) | {"again.jpg": kit.jpeg(1)}), PIXELS)
    result = wdsprep.prepare([other, album], out := tmp_path / "merged", **ON_THE_CPU)
    assert (numbers_in(out), result.skipped) == ([0, *range(2, 9), 20], {"in_drop_list": 1})
    assert traces(out, 1) == []


def test_a_field_that_other_samples_share_bars_none_of_them(tmp_path, encode, drop):
    page = {f"{name(n)}.json": '{"url": "https://photos.example/gallery"}' for n in range(3)}
    out = encode(source := kit.write_files(tmp_path / "in", files(range(3)) | page), PIXELS)
    drop(out, name(1))
    kit.write(source / f"{name(0)}.txt", f"{caption(0)}, edited")
    assert numbers_in(update(encode, source, out, PIXELS)) == [0, 2]


def test_a_control_takes_its_pairs_with_it_and_leaves_their_targets_free(tmp_path, encode, drop):
    fields = PIXELS | {"views.control": {"file": "source.jpg", "store": "pixels"}}
    controls = {f"{name(n)}.source.jpg": kit.jpeg(control) for n, control in enumerate([50, 50, 51, 0])}
    out = encode(source := kit.write_files(tmp_path / "in", files(range(4)) | controls), fields)
    drop(out, hashlib.sha256(kit.jpeg(50)).hexdigest())
    assert (numbers_in(out), traces(out, 1, 50)) == ([2, 3], [])
    kit.write_files(source, files([9]) | {f"{name(9)}.source.jpg": kit.jpeg(50), f"{name(3)}.txt": caption(13)})
    assert numbers_in(update(encode, source, out, fields)) == [2, 13]


@pytest.mark.slow
def test_a_control_that_is_added_later_is_kept_out_and_found(tmp_path, encode, drop):
    out = encode(source := kit.write_files(tmp_path / "in", files(range(4))), PIXELS)
    drop(out, name(0))
    kit.write_files(source, {f"{name(n)}.source.jpg": kit.jpeg(x) for n, x in enumerate([50, 0, 51, 52])})
    wdsprep.add(out, set={"views.control": {"file": "source.jpg", "store": "pixels"}}, **ON_THE_CPU)
    assert ["control.png" in sample for sample in kit.samples(next(out.glob("columns/*")))] == [False, True, True]
    control = hashlib.sha256(kit.jpeg(51)).hexdigest()
    with pytest.raises(UsageError, match="views.control.*`wdsprep add .* --set measure=true`"):
        drop(out, control)
    wdsprep.add(out, set={"measure": True}, **ON_THE_CPU)
    drop(out, control)
    assert numbers_in(out) == [1, 3]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["nobody.jpg"], "matches a sample of .*nobody.jpg"),
        ([], "has no entries"),
        (list(map(name, range(9))), "every"),
    ],
)
def test_a_list_that_matches_nothing_or_all_changes_nothing(album, drop, entries, message):
    before = kit.snapshot(album)
    with pytest.raises(UsageError, match=message):
        drop(album, *entries)
    assert kit.snapshot(album) == before


def test_a_dry_run_lists_all_and_a_second_run_does_nothing(album, cli, tmp_path):
    listed, before = (
        kit.write(tmp_path / "list.csv", f"url,why\n{url(4)},asked\nhttps://a.example/b,asked\n"),
        kit.snapshot(album),
    )
    said = cli("drop", album, "--list", listed, "--dry-run")
    assert f"({name(4)}) in shard-000001.tar\nNo match: --list {listed}: https://a.example/b\n" in said.out
    assert "no column nothing" in cli("drop", album, "--list", listed, "--column", "nothing", status=2).err
    assert "--part" in cli("drop", album, "--list", listed, "--part", "0/2", status=2).err
    assert "holds no downloads" in cli("drop", album, "--list", listed, "--raw", tmp_path / "in", status=2).err
    assert kit.snapshot(album) == before

    kit.write(album / "sheet.png", "mine")
    cli("export", album, "--format", "energon", "--out", album)
    said = cli("drop", album, "--list", listed)
    assert "Dropped: 1 sample from 1 shard.\n" in said.out
    for warning in (
        "1 of 2 entries match no sample",
        "Energon index",
        f"may still show the samples: {album}/sheet.png",
    ):
        assert warning in said.err
    after = kit.snapshot(album)
    assert "Listed, and left out by an earlier step: 1." in cli("drop", album, "--list", listed).out
    assert kit.snapshot(album) == after


@pytest.fixture
def remix_again(tmp_path, encode):
    """Photo 0 has given way to its larger copy 1, and 2 is filtered out. The file of 9 is broken."""
    detailed = kit.picture(0).effect_spread(9).resize((160, 120), Image.BICUBIC)
    copies = {f"{name(0)}.jpg": kit.saved(detailed.resize((80, 60))), f"{name(1)}.jpg": kit.saved(detailed)}
    source = kit.write_files(tmp_path / "in", files(range(10)) | copies | {f"{name(9)}.jpg": b"no picture"})
    measured = encode(source, PIXELS | {"measure": True, "source.unit_size": 1})
    keep = kit.write(tmp_path / "keep.txt", "\n".join(name(n) for n in range(10) if n != 2))
    return lambda: wdsprep.remix(
        measured, tmp_path / "split", keep=keep, dedup="near", split={"val": 3}, shuffle=0, quiet=True
    )


@pytest.fixture
def split(tmp_path, remix_again):
    remix_again()
    assert numbers_in(tmp_path / "split/train", tmp_path / "split/val") == [1, 3, 4, 5, 6, 7, 8]
    return tmp_path / "split"


@pytest.mark.slow
def test_it_follows_the_past_on_all_sides_and_is_handed_on(split, remix_again, drop, tmp_path, cli, encode):
    sides = split / "train", split / "val"
    others = [max(numbers_in(side)) for side in sides]
    wdsprep.add(split / "val", set={"views.hi": {"size": 16, "store": "pixels"}}, **ON_THE_CPU)
    result = drop(split, url(0), name(2), name(9), *map(name, others))
    left = sorted({3, 4, 5, 6, 7, 8} - set(others))
    assert (numbers_in(*sides), sum(result.sides.values()), traces(split, 0, 1, 2, 9, *others)) == (left, 4, [])
    cli("verify", split, "--deep")
    before = kit.snapshot(split)
    assert remix_again().sides == result.sides
    assert kit.snapshot(split) == before

    wdsprep.remix(split / "train", later := tmp_path / "later", quiet=True)
    assert drop(later, name(0), name(others[1])).unmatched == {}
    again = encode(kit.write_files(tmp_path / "again", files([2, 30])), PIXELS | {"measure": True})
    merged = wdsprep.remix([later, again], tmp_path / "merged", quiet=True)
    assert (numbers_in(tmp_path / "merged"), merged.skipped) == ([*numbers_in(later), 30], {"in_drop_list": 1})
    assert traces(tmp_path / "merged", 0, 1, 2, 9, *others) == []


@pytest.mark.parametrize("anonymous", [False, True])
def test_it_finds_in_the_indexes_what_a_remix_finds_in_the_shards(album, encode, drop, tmp_path, anonymous):
    odd = {f"{name(20)}.json": json.dumps({"md5": "ab" * 16} | {f"tag{n}": n for n in range(400)})}
    other = encode(kit.write_files(tmp_path / "other/in", files([0, 20, 21]) | odd), PIXELS)
    wdsprep.remix([album, other], merged := tmp_path / "merged", shard_samples=2, anonymous=anonymous, quiet=True)
    entries = [kit.samples(album)[0]["key"], hashlib.sha256(kit.jpeg(1)).hexdigest(), url(2), "ab" * 16]
    wdsprep.remix(merged, tmp_path / "copy", drop=kit.write(tmp_path / "list.txt", "\n".join(entries)), quiet=True)
    untouched = (merged / "shard-000002.tar").rename(tmp_path / "untouched.tar")
    kit.write(merged / "shard-000002.tar", bytes(untouched.stat().st_size))  # so reading it would fail
    assert drop(merged, *entries).samples == (9 if anonymous else 7)
    untouched.replace(merged / "shard-000002.tar")
    assert kit.captions(merged) == kit.captions(tmp_path / "copy")


@pytest.mark.slow
def test_a_dataset_with_new_columns_and_a_copy_without_its_state_work_with_every_command(album, drop, cli, tmp_path):
    wdsprep.prepare(album, derived := tmp_path / "derived", set={"measure": True}, **ON_THE_CPU)
    bare = shutil.copytree(album, tmp_path / "bare", ignore=shutil.ignore_patterns(".wdsprep"))
    for out in (derived, bare):
        drop(out, *map(name, [0, 1, 2, 4]))  # all of the first shard
        cli("export", out, "--format", "table", "--out", out.with_suffix(".tables") / "samples.csv")
        cli("preview", out, "--out", tmp_path / "sheet.png")
        assert "Skipped as in_drop_list: 4" in cli("inspect", out).out
        assert "Good: 5 samples" in cli("verify", out).out
        assert numbers_in(out) == [3, 5, 6, 7, 8]
        assert traces(out, 0, 1, 2, 4) == traces(out.with_suffix(".tables"), 0, 1, 2, 4) == []


def test_of_two_takedowns_at_once_the_later_one_is_told_to_run_again(album, drop, tmp_path, monkeypatch, cli):
    real = job.take_out

    def overtaken(*arguments):
        monkeypatch.setattr(job, "take_out", real)
        drop(album, name(1))
        return real(*arguments)

    monkeypatch.setattr(job, "take_out", overtaken)
    listed = kit.write(tmp_path / "later.txt", name(2))
    assert "another job has changed" in cli("drop", album, "--list", listed, status=1).err
    assert (numbers_in(album), traces(album, 1)) == ([0, *range(2, 9)], [])
    cli("drop", album, "--list", listed)
    assert (numbers_in(album), traces(album, 1, 2)) == ([0, *range(3, 9)], [])


@pytest.mark.slow
def test_under_torchrun_with_a_column(album, tmp_path):
    listed = kit.write(tmp_path / "takedown.txt", name(1))
    process = kit.start("drop", album, "--list", listed, "--column", "png", launcher=kit.ranks(2), module="wdsprep")
    assert kit.finish(process).count("Dropped: 1 sample from 1 shard.") == 1
    assert (kit.manifest(album)["samples"], "png" in kit.manifest(album)["columns"], traces(album, 1)) == (8, False, [])


@pytest.mark.slow
def test_a_side_is_never_emptied_and_one_side_alone_gets_a_warning(split, drop, cli, tmp_path):
    with pytest.raises(UsageError, match="every sample of val"):
        drop(split, *map(name, numbers_in(split / "val")))
    listed = kit.write(tmp_path / "one.txt", name(numbers_in(split / "val")[0]))
    assert "one side of a split" in cli("drop", split / "val", "--list", listed).err


@pytest.mark.slow
def test_a_kill_leaves_each_side_whole_and_the_rest_to_the_next_run(split, drop, tmp_path):
    old = [numbers_in(split / side) for side in ("train", "val")]
    gone = [0, 1, 9, max(old[0]), max(old[1])]
    entries, new = [name(n) for n in gone if n != 1], [[n for n in side if n not in gone] for side in old]
    for step in itertools.count():
        out = shutil.copytree(split, tmp_path / str(step))
        was_killed = kit.die_at(step, lambda out=out: drop(out, *entries))
        for side, *whole in zip(("train", "val"), old, new, strict=True):
            assert sorted(int(sample["txt"].split()[2]) for sample in wdsprep.Dataset(out / side)) in whole
        drop(out, *entries)
        assert ([numbers_in(out / side) for side in ("train", "val")], traces(out, *gone)) == (new, []), step
        if not was_killed:
            break


@pytest.mark.slow
def test_the_work_of_an_unfinished_add_is_erased(album, drop):
    options = {"set": {"views.hi": {"size": 16, "store": "pixels"}}} | ON_THE_CPU
    assert wdsprep.add(album, part=(0, 2), **options).complete
    kit.write(album / ".wdsprep/tmp/anotherhost-1.tmp", caption(1))
    drop(album, name(1))
    assert traces(album, 1) == []
    assert wdsprep.add(album, **options).samples == 8
    assert traces(album, 1) == []


def write_list(path, site, numbers, copies=()):
    rows = [(site.add(f"{name(n)}.jpg", kit.jpeg(n)), caption(n), n) for n in numbers]
    rows += [(site.add(f"mirror{n}.jpg", kit.jpeg(n)), "A mirror", n) for n in copies]
    return kit.write(path, "url,caption,score\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))


@pytest.mark.slow
@pytest.mark.parametrize("where", [[], ["score != 5"]])
def test_downloads_are_erased_and_the_others_still_serve(site, tmp_path, encode, drop, cli, where):
    source, fields = write_list(tmp_path / "list.csv", site, range(7)), LOOPBACK | {"filter.where": where}
    del site.files[f"{name(6)}.jpg"]
    out, left = encode(source, fields), [0, 2, 4] + ([] if where else [5])
    assert any(path.startswith(".wdsprep/raw") for path in traces(out, 1))
    listed = kit.write(tmp_path / "takedown.txt", "\n".join(f"{site.url}/{name(n)}.jpg" for n in (1, 3, 6)))
    assert "Removed from the downloads: 2 pictures." in cli("drop", out, "--list", listed).out
    assert (numbers_in(out), traces(out, 1, 3, 6)) == (left, [])

    shards = kit.digests(out)
    site.log.clear()
    (out / "shard-000000.tar").unlink()
    assert kit.digests(encode(source, fields, out)) == shards
    assert site.log == []
    assert traces(out, 1, 3, 6) == []

    write_list(source, site, [8, *range(7)], copies=[3])
    assert numbers_in(encode(source, fields, out, update=True)) == [*left, 8]
    assert sorted(entry.path.strip("/") for entry in site.hits("jpg")) == [f"{name(8)}.jpg", "mirror3.jpg"]
    assert traces(out, 1, 3, 6) == []

    site.files.clear()
    wdsprep.add(out, set={"views.hi": {"size": 16, "store": "pixels"}}, **ON_THE_CPU)
    assert all(sample["hi.png"].shape == (3, 16, 16) for sample in wdsprep.Dataset(out))
    assert traces(out, 1, 3, 6) == []


@pytest.mark.slow
def test_a_kill_while_downloads_are_erased_loses_no_other(site, tmp_path, encode, drop):
    source, listed = write_list(tmp_path / "list.csv", site, range(3)), f"{site.url}/{name(1)}.jpg"
    first = encode(source, LOOPBACK)
    untouched = shutil.copytree(first / ".wdsprep/raw", tmp_path / "raw")
    drop(first, listed)
    erased = kit.snapshot(first / ".wdsprep/raw")
    for step in itertools.count():
        out = shutil.copytree(first, tmp_path / str(step), ignore=shutil.ignore_patterns("raw"))
        raw = shutil.copytree(untouched, out / ".wdsprep/raw")
        was_killed = kit.die_at(step, lambda out=out: drop(out, listed))
        drop(out, listed)
        assert (kit.snapshot(raw), traces(out, 1)) == (erased, []), step
        if not was_killed:
            break
    assert step > 2


@pytest.mark.slow
def test_a_shared_raw_folder_is_changed_only_if_it_is_named(site, tmp_path, encode, cli):
    source, raw = write_list(tmp_path / "list.csv", site, range(3)), tmp_path / "raw"
    out = encode(source, LOOPBACK, raw=raw)
    (receipt,), (tar,) = (list(raw.glob(pattern)) for pattern in ("*.json", "*.tar"))
    receipt.write_text('{"images": 3, "failures": {}, "outage": false}')  # as 0.2.0 wrote it
    tar.rename(receipt.with_suffix(".tar"))
    own = kit.write_tar(raw / "mine.tar", files([1])).read_bytes()
    listed, before = kit.write(tmp_path / "takedown.txt", f"{site.url}/{name(1)}.jpg"), kit.snapshot(raw)
    assert f"add --raw {raw}" in cli("drop", out, "--list", listed).err
    assert (kit.snapshot(raw), traces(out, 1)) == (before, [])

    assert "--raw" not in cli("drop", out, "--list", listed, "--raw", raw).err
    site.log.clear()
    assert numbers_in(encode(source, LOOPBACK, raw=raw)) == [0, 2]
    assert (traces(raw, 1), (raw / "mine.tar").read_bytes(), site.log) == (["mine.tar"], own, [])


@pytest.mark.slow
def test_in_a_bucket(bucket, fetch, site, tmp_path, encode, drop):
    source = write_list(tmp_path / "list.csv", site, range(4))
    encode(source, LOOPBACK, bucket.url)
    drop(bucket.url, f"{site.url}/{name(2)}.jpg")
    assert traces(copy := fetch(), 2) == [] != traces(copy, 1)
    site.log.clear()
    encode(write_list(source, site, range(5)), LOOPBACK, bucket.url, update=True)
    assert (numbers_in(copy := fetch()), traces(copy, 2), len(site.hits("jpg"))) == ([0, 1, 3, 4], [], 1)


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request, tmp_path, hub):
    from releases import record

    with tarfile.open(record.HERE / f"{request.param}.tar.xz") as tar:
        tar.extractall(root := tmp_path / "old", filter="data")
    record.serve_models(hub, root)
    for plan in root.glob("finished/.wdsprep/plans/*"):  # the sources lie where it has planned them
        plan.write_text(plan.read_text().replace("/tmp/release/", f"{root}/"))

    def go_on(*more, **options):
        sources = [*(root / source for source in record.SOURCES), *more]
        return wdsprep.prepare(sources, root / "finished", recipe=record.RECIPE, **record.OPTIONS, **options)

    return root / "finished", go_on


@pytest.mark.slow
def test_a_dataset_of_an_earlier_release(release, drop, cli, tmp_path):
    out, go_on = release
    with pytest.raises(UsageError, match="`wdsprep add .* --set measure=true`.*--trust-names"):
        drop(out, "00001")
    drop(out, "wide", "broken")  # no other picture has its size
    drop(out, "00001", trust_names=True)
    for sign in (b"caption 1", b"wide", b"broken"):
        assert sign not in kit.everything_in(out)
    assert "Good: 8 samples" in cli("verify", out).out

    captions = kit.captions(out)
    os.unlink(out / "shard-000000.tar")
    assert go_on().complete
    assert kit.captions(out) == captions
    assert go_on(kit.write_tar(tmp_path / "new.tar", {"renamed.jpg": kit.jpeg(1)} | kit.pairs([40]))).complete
    assert kit.captions(out) == [*captions, "caption 40"]
    assert go_on(kit.write_tar(tmp_path / "tall.tar", {"tall.jpg": kit.jpeg(41, (20, 60))})).complete
    for _ in range(2):  # the second run no longer knows its size, and must not ask
        assert drop(out, "tall").samples == 9


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_a_remix_of_an_earlier_release_is_followed_to_the_copy_that_stayed(release, drop, cli):
    split = release[0].with_name("remixed")
    assert drop(split, "7").samples == 6
    assert b"short 0" not in kit.everything_in(split)
    assert b'"source_key": "7"' not in kit.everything_in(split)
    cli("verify", split)
