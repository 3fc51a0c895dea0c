"""Videos in every kind of source. No frame is decoded here."""

import contextlib
import functools
import gc
import hashlib
import io
import json
import os
import random
import tracemalloc
import zipfile

import kit
import pyarrow
import pytest
import videos
from read_sources import captioned, content, context_of, listing_of, read

from wdsprep.errors import NotDamage, Rejected, UsageError
from wdsprep.records import MAIN, picture_name
from wdsprep.sources import read_unit
from wdsprep.sources.content import ContentMeter
from wdsprep.sources.looking import gives

PACKINGS = ["folder", "zip", "tar", "tar.gz"]


@functools.cache
def mp4(seed):
    return videos.mp4(seed, 3, (16, 16))


def padded(size, seed=0):
    return mp4(seed) + random.Random(seed).randbytes(size)


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


A, B, JPEG = mp4("a"), mp4("b"), kit.jpeg(0)
AB = {"a.mp4": A, "b.MOV": B}
IN_FOLDER = {f"videos/{name}": data for name, data in AB.items()}
BOTH = sorted([(A, "one"), (B, "two")])
LAYOUTS = {
    "beside text files": AB | {"a.txt": "one", "b.txt": "two"},
    "thumbnails": {"a.jpg": JPEG, "a.mp4": A, "a.txt": "one", "b.MOV": B, "b.MOV.png": JPEG, "b.txt": "two"},
    "video2dataset": {
        **{"0.json": '{"caption": "one", "clips": [[3, 9]]}', "0.m4a": b"sound", "0.mp4": A},
        **{"1.json": '{"caption": "x"}', "1.m4a": b"sound", "1.mp4": B, "1.txt": "two"},
    },
    "captions apart": IN_FOLDER | {"captions/a.txt": "one", "captions/b.txt": "two"},
    "musubi": IN_FOLDER
    | {
        "train.jsonl": jsonl(
            {"video_path": "videos/a.mp4", "caption": "one"}, {"video_path": "videos/b.MOV", "caption": "two"}
        )
    },
    "LTX": IN_FOLDER
    | {
        "dataset.json": json.dumps(
            [{"caption": "one", "media_path": "videos/a.mp4"}, {"caption": "two", "media_path": "videos/b.MOV"}]
        )
    },
    "DiffSynth": AB | {"x.jpg": JPEG, "metadata.csv": "image,video,prompt\nx.jpg,a.mp4,one\nx.jpg,b.MOV,two"},
    "the Hub": AB | {"metadata.csv": "file_name,text\na.mp4,one\nb.MOV,two"},
    "ids": IN_FOLDER | {"videos/a.jpg": JPEG, "train.csv": "videoID,url,caption\na,https://youtu.be/a,one\nb,,two"},
    "names to captions": AB | {"captions.json": '{"a.mp4": "one", "b.MOV": "two"}'},
    "CogVideoX": IN_FOLDER
    | {"images/x.png": JPEG, "images/y.png": JPEG, "images.txt": "images/y.png\nimages/x.png"}
    | {"videos.txt": "videos/b.MOV\r\nvideos/a.mp4\r\n", "prompts.txt": "two\n\none\n"},
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_video_gets_its_own_caption(tmp_path, layout, packing):
    assert captioned(kit.packed(tmp_path, packing, LAYOUTS[layout]), context_of()) == (BOTH, [])


@pytest.mark.parametrize(("layout", "table"), [("musubi", "train.jsonl"), ("CogVideoX", "videos.txt")])
def test_a_table_is_named_as_the_source(tmp_path, layout, table):
    assert captioned(kit.write_files(tmp_path, LAYOUTS[layout]) / table, context_of()) == (BOTH, [])


def test_one_table_lies_beside_zips(tmp_path):
    table = "video,caption,fps\na.mp4,one,30\nb.MOV,two,30\nc.mp4,in a part that is not here,30"
    parts = {f"part{n}.zip": kit.zip_bytes({f"part{n}/{name}": AB[name]}) for n, name in enumerate(AB)}
    assert captioned(kit.write_files(tmp_path, parts | {"OpenVid-1M.csv": table}), context_of()) == (BOTH, [])


def test_lists_of_different_lengths_are_refused(tmp_path):
    with pytest.raises(UsageError, match="has 2 lines and prompts.txt has 1"):
        listing_of(kit.write_files(tmp_path, LAYOUTS["CogVideoX"] | {"prompts.txt": "two"}), context_of())


@pytest.mark.parametrize("packing", PACKINGS)
def test_first_frames_in_another_folder_are_counted_and_captioned_pictures_are_samples(tmp_path, packing):
    files = IN_FOLDER | {"frames/a.jpg": JPEG, "frames/b.jpg": JPEG}
    found, skips = captioned(kit.packed(tmp_path / "bare", packing, files), context_of())
    assert (len(found), skips) == (2, [("frames/a", "thumbnail"), ("frames/b", "thumbnail")])
    files |= {f"{folder}/{name}.txt": "own" for folder in ("frames", "videos") for name in "ab"}
    found, skips = captioned(kit.packed(tmp_path / "own", packing, files), context_of())
    assert (len(found), skips) == (4, [])


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_control_may_be_a_video_or_the_thumbnail(tmp_path, packing):
    source = kit.packed(tmp_path, packing, {"control/a.mkv": B, "target/a.jpg": JPEG, "target/a.mp4": A})
    with pytest.raises(UsageError, match="views.control.file=control/"):
        read(source, context_of())
    context = context_of({"views.control.file": "control/{name}.*", "views.first.file": "jpg"})
    found, _ = read(source, context, lambda x: {name: content(file) for name, file in x.images.items()})
    assert found == [{MAIN: A, picture_name("control/{name}.*"): B, picture_name("jpg"): JPEG}]


def test_classes_repeats_and_cards(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files: 'img/**'\n---"
    files = {"img/5_cat/a.mp4": A, "img/2_dog/b.mp4": B, "other/c.mp4": B, "README.md": card}
    context = context_of({"source.class_folders": "always"})
    found, _ = read(kit.write_files(tmp_path, files), context, lambda x: (x.label, x.repeats, x.caption()))
    assert found == [("2_dog", 2, "dog"), ("5_cat", 5, "cat")]


def arrow_bytes(columns):
    table, buffer = pyarrow.table(columns), io.BytesIO()
    with pyarrow.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


CELLS = {
    "bytes": [A, B],
    "feature": [{"bytes": A, "path": "a.mp4"}, {"bytes": B, "path": None}],
    "feature with paths": pyarrow.array(
        [{"path": name} for name in AB], pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    ),
    "paths": list(AB),
}


@pytest.mark.parametrize(("suffix", "as_bytes"), [("parquet", kit.parquet_bytes), ("arrow", arrow_bytes)])
@pytest.mark.parametrize("cells", CELLS)
def test_rows_hold_or_name_videos(tmp_path, cells, suffix, as_bytes):
    columns = {"video": CELLS[cells], "text": ["one", "two"]}
    table = kit.write(kit.write_files(tmp_path, AB) / f"t.{suffix}", as_bytes(columns))
    assert captioned(table, context_of()) == (BOTH, [])
    with pytest.raises(UsageError, match="holds videos and no pictures.*--model"):
        listing_of(table, context_of(video=False))
    with_thumbnails = kit.write(table, as_bytes({"image": [JPEG, JPEG]} | columns))
    assert captioned(with_thumbnails, context_of()) == (BOTH, [])


@pytest.mark.parametrize("packing", ["folder", "zip"])
@pytest.mark.parametrize("layout", ["beside text files", "musubi", "LTX"])
def test_without_video_a_source_of_videos_asks_for_a_video_model(tmp_path, layout, packing):
    with pytest.raises(UsageError, match="holds videos and no pictures.*--model"):
        listing_of(kit.packed(tmp_path, packing, LAYOUTS[layout]), context_of(video=False))


@pytest.mark.parametrize("packing", PACKINGS)
def test_without_video_the_pictures_are_the_samples(tmp_path, packing):
    source = kit.packed(tmp_path, packing, {"a.jpg": JPEG, "a.mp4": A, "a.txt": "one"})
    assert captioned(source, context_of(video=False)) == ([(JPEG, "one")], [])


def test_videos_that_are_not_read_are_told_of(tmp_path):
    def warnings(context):
        return " ".join(listing_of(source, context).account.warnings)

    source = kit.packed(tmp_path, "folder", {"a.mp4": A, "b.jpg": JPEG, "c.MTS": b"video"})
    assert "1 video such as a.mp4 will not be read. To encode videos, name" in warnings(context_of(video=False))
    assert not warnings(context_of({"source.ignore": "a.mp4"}, video=False))
    assert "c.MTS will not be read; convert" in warnings(context_of())
    with pytest.raises(UsageError, match="c.MTS will not be read; convert"):
        listing_of(kit.packed(tmp_path / "only", "folder", {"c.MTS": b"video"}), context_of())


def test_pictures_that_say_which_video_they_are_from_stay_stills(tmp_path):
    folder = kit.packed(tmp_path, "folder", {"a.jpg": JPEG, "metadata.csv": "file_name,video,text\na.jpg,film.mp4,one"})
    table = kit.write(
        tmp_path / "t.parquet", kit.parquet_bytes({"image": [JPEG], "video": ["film.mp4"], "text": ["one"]})
    )
    for source in folder, table:
        assert captioned(source, context_of(video=False, expects_no_videos=True)) == ([(JPEG, "one")], [])


@pytest.mark.parametrize("url", ["https://host.invalid/a.mp4?w=1", "https://www.youtube.com/watch?v=a"])
def test_a_list_of_the_urls_of_videos_is_refused(tmp_path, url):
    table = kit.write(tmp_path / "list.csv", f"url,caption\n{url},one")
    with pytest.raises(UsageError, match="video2dataset"):
        listing_of(table, context_of(raw=str(tmp_path / "raw")))


def stored_zip(files):
    return kit.zip_bytes(files, zipfile.ZIP_STORED)


ARCHIVES = {"in.zip": kit.zip_bytes, "stored.zip": stored_zip, "in.tar": kit.tar_bytes}


def open_files():
    gc.collect()
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{number}"))
    return {name for name in found if name.startswith("/")}


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize("name", ["in", *ARCHIVES, "in.tar.gz"])
def test_a_large_video_is_sought_and_hashed_in_little_memory_and_leaves_nothing(tmp_path, name):
    data = padded(1000) + bytes(24 * 2**20) + b"the end"
    as_bytes = ARCHIVES.get(name, functools.partial(kit.tar_bytes, mode="w:gz", compresslevel=1))
    files = {"in/a.mp4": data} if name == "in" else {name: as_bytes({"a.mp4": data})}
    source, context = kit.write_files(tmp_path, files) / name, context_of({"limits.member_bytes": 1000})
    listing_of(source, context)  # its imports take memory too
    before = open_files()
    tracemalloc.start()
    (sample,), _ = read(source, context)
    with sample.images[MAIN].open() as file, sample.images[MAIN].open() as other:
        file.seek(-7, os.SEEK_END)
        found = other.read(12), file.read(), sample.images[MAIN].sha256()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == (data[:12], b"the end", hashlib.sha256(data).hexdigest())
    assert peak < 10 * 2**20
    with pytest.raises(Rejected, match="member_bytes"):
        sample.images[MAIN].read()
    del sample
    assert open_files() <= before
    assert captioned(source, context_of({"limits.video_bytes": 2**20})) == ([], [("a", "too_large")])


ROWS = "video,caption\n" + "\n".join(f"{name}.mp4,{name}{number}" for number in range(3) for name in "ab")


def used_twice(sample):
    return sample.images[MAIN].sha256(), hashlib.sha256(content(sample.images[MAIN])).hexdigest()


def test_a_remote_video_is_fetched_once_for_all_its_rows(hub):
    hub.commit({"a.mp4": A, "b.mp4": B, "metadata.csv": ROWS.encode()})
    found, _ = read("hf://datasets/own/name", context_of(), used_twice)
    assert found == [(hashlib.sha256(data).hexdigest(),) * 2 for data in (A, A, A, B, B, B)]
    assert [len([x for x in hub.hits(name) if "resolve" in x.path]) for name in ("a.mp4", "b.mp4")] == [1, 1]


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("size", [1000, 5 * 2**20])
def test_remote_archives(site, name, size):
    first = mp4("a") + bytes(size)
    url = site.add(name, ARCHIVES[name]({"a.mp4": first, "a.txt": "one", "b.mp4": B, "b.txt": "two"}))
    assert captioned(url, context_of()) == (sorted([(first, "one"), (B, "two")]), [])
    assert name != "in.tar" or len(site.hits(name)) == 1


@pytest.mark.slow
def test_a_folder_in_a_bucket(bucket):
    for name, data in LAYOUTS["beside text files"].items():
        bucket.client.pipe(f"{bucket.url}/in/{name}", data.encode() if isinstance(data, str) else data)
    assert captioned(f"{bucket.url}/in", context_of()) == (BOTH, [])


def test_a_flipped_bit_in_a_stored_zip_costs_that_video(tmp_path):
    whole = bytearray(stored_zip(AB))
    whole[whole.index(A) + 100] ^= 1
    assert captioned(kit.write(tmp_path / "in.zip", whole), context_of()) == ([(B, "")], [("a", "damaged")])


def test_a_video_that_changes_while_it_is_read_is_not_taken_for_damaged(tmp_path):
    (sample,), _ = read(kit.write_files(tmp_path, {"a.mp4": A}), context_of())
    with pytest.raises(NotDamage, match="changed while"), sample.images[MAIN].open():
        kit.write(tmp_path / "a.mp4", A[:100])
        raise Rejected("damaged")
    (tmp_path / "a.mp4").unlink()
    with pytest.raises(NotDamage, match="moved or deleted"):
        sample.images[MAIN].sha256()


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_digest_of_a_unit_covers_all_of_a_video_that_was_only_opened(tmp_path, packing):
    data, context, meter = padded(5000), context_of(), ContentMeter()

    def unit_with(data, place):
        return listing_of(kit.packed(tmp_path / place, packing, {"a.mp4": data}), context).units[0]

    for sample in meter.watch(read_unit(unit_with(data, "first"), context)):
        sample.images[MAIN].open().close()
    assert gives(unit_with(data, "moved"), meter.result(), False, context)
    assert not gives(unit_with(data[:-1] + b"x", "edited"), meter.result(), False, context)


def test_units_of_videos_are_small_and_those_of_pictures_are_not(tmp_path):
    def sizes(source):
        return [unit.estimate for unit in listing_of(source, context_of()).units]

    def named(count, pattern):
        return {pattern.format(number): b"x" for number in range(count)}

    assert sizes(kit.packed(tmp_path / "few", "folder", named(40, "{}.mp4"))) == [1] * 40
    assert sizes(kit.packed(tmp_path / "many", "zip", named(1600, "{}.mp4"))) == [16] * 100
    assert sizes(kit.packed(tmp_path / "mix", "zip", named(500, "a{}.jpg") | named(3, "b{}.mp4"))) == [
        250,
        250,
        1,
        1,
        1,
    ]
    assert sizes(kit.packed(tmp_path / "rows", "zip", {"a.mp4": A, "b.mp4": B, "metadata.csv": ROWS})) == [3, 3]
    assert len(sizes(kit.write(tmp_path / "t.parquet", kit.parquet_bytes({"video": [A] * 40})))) == 40
    pairs = {f"{number}.{suffix}": str(number) for number in range(40) for suffix in ("mp4", "txt")}
    assert len(sizes(tar := kit.packed(tmp_path, "tar", pairs))) == 40
    assert captioned(tar, context_of()) == (sorted((str(n).encode(), str(n)) for n in range(40)), [])
