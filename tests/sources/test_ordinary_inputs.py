"""Layouts that people really have. Each gives its right result, or a stop that names the setting for it."""

import base64
import json
import shlex
import unicodedata

import kit
import numpy as np
import pytest

from wdsprep import UsageError

TWO = {"a.jpg": kit.jpeg(0), "b.jpg": kit.jpeg(1)}
ROWS = [{"file_name": "a.jpg", "text": "a cat"}, {"file_name": "b.jpg", "text": "a dog"}]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
PACKINGS = ["folder", "zip", "tar", "tar.gz"]


@pytest.fixture
def run(encode, capfd):
    """Gives the samples. `run.warnings` has what was printed, and `run.out` the dataset."""

    def with_no_vae(source, fields=None, **options):
        capfd.readouterr()
        with_no_vae.out = encode(source, {"vae": "none"} | (fields or {}), **options)
        with_no_vae.warnings = capfd.readouterr().err
        return kit.samples(with_no_vae.out)

    return with_no_vae


def column(samples, name):
    return [sample.get(name) for sample in samples]


def keys(samples):
    return [sample["json"]["source_key"] for sample in samples]


@pytest.mark.parametrize("packing", ["folder", "zip"])
def test_splits_are_not_classes(tmp_path, run, packing):
    names = ["train/cat/0.jpg", "train/dog/0.jpg", "val/dog/0.jpg", "test/0.jpg"]
    samples = run(kit.packed(tmp_path / "1", packing, dict.fromkeys(names, kit.jpeg(0))), {"source.splits": "all"})
    assert (column(samples, "cls"), kit.manifest(run.out)["classes"]) == ([-1, 0, 1, 1], ["cat", "dog"])
    flat = dict.fromkeys(["train/0.jpg", "val/0.jpg"], kit.jpeg(0))
    assert column(run(kit.packed(tmp_path / "2", packing, flat), {"source.splits": "all"}), "cls") == [None, None]


TABLES = {
    "metadata.jsonl": JSON_LINES,
    "metadata.json": json.dumps(ROWS, indent=1),
    "captions.json": json.dumps({"a.jpg": ["a cat"], "b": {"caption": "a dog"}}, indent=1),
    "captions.csv": "image_file,caption\na.jpg,a cat\nb.jpg,a dog\n",
    "metadata.csv": "Image File,caption\na.jpg,a cat\nb.jpg,a dog\n",
}


@pytest.mark.parametrize(("table", "packing"), [*zip(TABLES, PACKINGS * 2, strict=False), ("metadata.jsonl", "tar.gz")])
def test_a_table_among_the_images(tmp_path, run, packing, table):
    assert column(run(kit.packed(tmp_path, packing, TWO | {table: TABLES[table]})), "txt") == ["a cat", "a dog"]
    assert (run.warnings, kit.skips(run.out)) == ("", [])


@pytest.mark.parametrize("folder", ["", "images/"])
def test_a_table_beside_a_zip(tmp_path, run, folder):
    archive = kit.zip_bytes({folder + name: data for name, data in TWO.items()})
    source = kit.write_files(tmp_path / "in", {"images.zip": archive, "metadata.jsonl": JSON_LINES})
    assert column(run(source), "txt") == column(run(source / "images.zip"), "txt") == ["a cat", "a dog"]


@pytest.mark.parametrize(
    "files",
    [
        TWO | {"labels.csv": "a,b\n"},
        TWO | {"boxes.csv": "image,x\na.jpg,1\na.jpg,2\n"},
        TWO | {"annotations.json": "{}"},
        TWO | {"a.txt": "own", "b.txt": "own", "captions.csv": TABLES["captions.csv"]},
        TWO | {"dataset.json": '{"name": "liver", "labels": {"0": "background"}}'},
        {"0.tar": kit.tar_bytes(TWO | {"notes.csv": "a,b\n"})},
    ],
)
def test_a_table_that_has_no_missing_captions_is_left_over(tmp_path, run, files):
    assert keys(run(kit.write_files(tmp_path / "in", files))) == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TWO | {"captions.json": '{"z.jpg": "a fox"}'}, "names none of its images"),
        (TWO | {"captions.json": "{"}, "not valid JSON"),
        (TWO | {"captions.xlsx": b"PK\x03\x04"}, "save it as CSV"),
        (TWO | {"list.csv": "a.jpg,a cat\nb.jpg,a dog\n"}, "no header"),
        (TWO | {"a.tags": "x, y", "b.tags": "z"}, "--caption-col tags"),
        (TWO | {"long/a.txt": "a cat", "long/b.txt": "a dog"}, r"source.caption=long/\{name\}.txt"),
        (TWO | {"a.txt": "own", "captions.csv": TABLES["captions.csv"]}, "source.table=captions.csv"),
        ({"0.tar": kit.tar_bytes(TWO), "metadata.jsonl": JSON_LINES}, "--join .*metadata.jsonl"),
    ],
)
def test_captions_that_would_go_unread_stop_the_run(tmp_path, run, files, message):
    with pytest.raises(UsageError, match=message):
        run(kit.write_files(tmp_path / "in", files))


def class_tars():
    return {f"{name}.tar": kit.tar_bytes({f"{name}_{n}.JPEG": kit.jpeg(n) for n in (0, 1)}) for name in ("dog", "cat")}


def test_a_tar_of_tars_has_classes_unless_they_are_shards(tmp_path, run):
    samples = run(kit.write_tar(tmp_path / "nested.tar", {"README": "x"} | class_tars()))
    assert dict(zip(keys(samples), column(samples, "cls"), strict=True)) == {
        "dog/dog_0": 1, "dog/dog_1": 1, "cat/cat_0": 0, "cat/cat_1": 0
    }  # fmt: skip
    shards = {f"shard-{n}.tar": kit.tar_bytes(kit.pairs([n])) for n in (0, 1)}
    samples = run(kit.write_tar(tmp_path / "shards.tar", shards))
    assert (column(samples, "txt"), column(samples, "cls")) == (kit.numbered([0, 1]), [None, None])
    with pytest.raises(UsageError, match=r"nested_archive.*unpack the outer"):
        run(kit.write_tar(tmp_path / "nested.tar.gz", class_tars(), "w:gz"))


def test_an_inner_tar_that_is_cut_off_does_not_run_into_the_next(tmp_path, run):
    inner = class_tars()
    inner["dog.tar"] = inner["dog.tar"][:1024]
    assert keys(run(kit.write_tar(tmp_path / "nested.tar", inner), complete=False)) == ["cat/cat_0", "cat/cat_1"]


@pytest.mark.parametrize("packing", [*PACKINGS, "a tar for each"])
def test_class_folders_always(tmp_path, run, packing):
    source = kit.write_files(tmp_path / "in", class_tars())
    if packing in PACKINGS:
        files = {f"all/set/{name}/{n}.jpg": kit.jpeg(n) for name in ("cat", "dog") for n in (0, 1)}
        source = kit.packed(tmp_path / "packed", packing, files)
    assert column(run(source, {"source.class_folders": "always"}), "cls") == [0, 0, 1, 1]
    assert kit.manifest(run.out)["classes"] == ["cat", "dog"]
    if "tar" in packing:
        with pytest.raises(UsageError, match="source.class_folders=always"):
            run(source, recipe="dit")


def test_numbered_folders(tmp_path, run):
    source = kit.write_files(tmp_path / "in", {f"{n}/a.jpg": kit.jpeg(n) for n in (0, 10, 2)})
    assert column(run(source, {"source.class_folders": "sorted"}), "cls") == [0, 1, 2]
    assert column(run(source), "cls") == column(run(source, {"source.class_folders": "numbers"}), "cls") == [0, 10, 2]
    assert kit.manifest(run.out)["classes"][10] == "10"


def test_img2datasets_folders_are_no_classes(tmp_path, run):
    files = {
        f"0000{n}/0000{n}0001.{suffix}": data for n in (0, 1) for suffix, data in (("jpg", kit.jpeg(n)), ("txt", "x"))
    }
    files |= {f"0000{n}{suffix}": "{}" for n in (0, 1) for suffix in (".parquet", "_stats.json")}
    assert column(run(kit.write_files(tmp_path / "in", files)), "cls") == [None, None]
    assert not run.warnings


def test_text_is_never_compared_with_a_number_in_silence(tmp_path, run):
    scores = ["5", "6,5", "4,5", "1,234", "high", ""]
    table = "file_name;SCORE\n" + "".join(f"{n}.jpg;{score}\n" for n, score in enumerate(scores))
    source = kit.write_files(tmp_path / "in", {f"{n}.jpg": kit.jpeg(n) for n in range(6)} | {"metadata.csv": table})
    assert keys(run(source, {"filter.where": "score >= 5"})) == ["0", "1"]
    assert kit.manifest(run.out)["skipped"] == {"filtered": 2, "not_a_number": 2}
    assert "text with a number in 2 samples" in run.warnings
    with pytest.raises(UsageError, match="leave the quotes out"):
        run(kit.write_files(tmp_path / "2", {"a.jpg": kit.jpeg(0), "a.json": '{"n": 5}'}), {"filter.where": "n == '5'"})


@pytest.mark.parametrize("packing", PACKINGS)
def test_masks_are_no_samples(tmp_path, run, packing):
    names = ["a.jpg", "a-masklabel.png", "b.jpg", "b.mask.png", "c.jpg", "ski_mask.jpg", "masks/c.png"]
    source = kit.packed(tmp_path, packing, dict.fromkeys(names, kit.jpeg(0)))
    assert keys(run(source)) == ["a", "b", "c", "ski_mask"]
    assert "3 masks such as a-masklabel.png" in run.warnings
    assert len(run(source, {"source.masks_are_samples": True})) == 7


def test_masks_may_be_a_class(tmp_path, run):
    assert column(
        run(kit.write_files(tmp_path / "in", {"hats/0.jpg": kit.jpeg(0), "masks/0.jpg": kit.jpeg(1)})), "cls"
    ) == [0, 1]


@pytest.mark.parametrize("packing", PACKINGS)
def test_captions_under_another_name(tmp_path, run, packing):
    files = {unicodedata.normalize("NFD", "images/café.jpg"): kit.jpeg(0), "images/café.txt": "accents"}
    files |= {"images/sub/x.jpg": kit.jpeg(1), "captions/sub/x.txt": "apart"}
    assert column(run(kit.packed(tmp_path, packing, files)), "txt") == ["accents", "apart"]
    assert kit.skips(run.out) == []


def test_a_caption_that_two_images_could_own_goes_to_neither(tmp_path, run):
    files = {"cat/0.jpg": kit.jpeg(0), "dog/0.jpg": kit.jpeg(1), "dog/1.jpg": kit.jpeg(2), "captions/0.txt": "whose?"}
    assert keys(run(kit.write_files(tmp_path / "in", files))) == ["dog/1"]
    assert kit.manifest(run.out)["skipped"] == {"ambiguous_members": 2}


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_repeated_names_are_all_kept(tmp_path, run, mode):
    members = [("a.jpg", kit.jpeg(0)), ("b.jpg", kit.jpeg(1)), ("a.jpg", kit.jpeg(2))]
    assert len(run(kit.write_tar(tmp_path / "a.tar", members, mode))) == 3


@pytest.mark.parametrize("packing", ["folder", "tar.gz"])
def test_a_join_on_file_names(tmp_path, run, packing):
    names = ["x/a.jpg", "x/b.jpg", "x/c.jpg", "x/d.jpg", "x/e.jpg", "y/e.jpg", "x/f.jpg"]
    listed = ["a.jpg", ".\\x\\b.JPG", "in/x/c", "other/x/d.jpg", "e.jpg", "f.jpg", "f.png"]
    table = kit.write(tmp_path / "t.csv", "image,caption\n" + "".join(f"{name},{n}\n" for n, name in enumerate(listed)))
    source = kit.packed(tmp_path, packing, dict.fromkeys(names, kit.jpeg(0)))
    samples = run(source, {"join.table": table, "join.on": "key", "join.caption": "caption"})
    assert (keys(samples), column(samples, "txt")) == (["x/a", "x/b", "x/c"], ["0", "1", "2"])
    assert kit.manifest(run.out)["skipped"] == {"ambiguous_join": 3, "not_in_join": 1}
    with pytest.raises(UsageError, match=r"x/a, where the table has keys such as 0"):
        run(source, {"join.table": table, "join.on": "key", "join.column": "caption"})


FORMS = {
    "list": lambda data, path: [{"bytes": data, "path": None}],
    "base64": lambda data, path: base64.b64encode(data).decode(),
    "data URL": lambda data, path: "data:image/jpeg;base64," + base64.b64encode(data).decode(),
    "path": lambda data, path: path,
    "struct with a path": lambda data, path: {"bytes": None, "path": path},
}


@pytest.mark.parametrize("form", FORMS)
def test_images_in_parquet(tmp_path, run, form):
    expected = column(run(kit.write_files(tmp_path / "in", TWO), {"image.keep": True}), "png")
    cells = [FORMS[form](data, f"in/{name}") for name, data in TWO.items()]
    table = kit.write(tmp_path / "t.parquet", kit.parquet_bytes({"image": cells, "caption": ["x", "y"]}))
    samples = run(table, {"image.keep": True})
    assert np.array_equal(column(samples, "png"), expected)
    assert samples[0]["json"]["meta"] == '{"caption": "x"}'


def test_paths_that_the_datasets_library_leaves_in_parquet(tmp_path, run, site):
    import datasets

    paths = [str(kit.write(tmp_path / "in" / name, data)) for name, data in TWO.items()]
    datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image()).to_parquet(
        tmp_path / "t.parquet"
    )
    assert len(run(tmp_path / "t.parquet")) == 2
    with pytest.raises(UsageError, match=r"not_embedded.*save_to_disk"):  # a server must not name this machine's files
        run(site.add("t.parquet", (tmp_path / "t.parquet").read_bytes()))


def test_a_dataset_that_was_saved_to_disk(tmp_path, run, site):
    import datasets

    features = {
        "image": datasets.Image(),
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["z", "y"]),
    }
    rows = {
        "image": [{"bytes": kit.jpeg(n)} for n in range(5)],
        "text": kit.numbered(range(5)),
        "label": [1, 0, 1, 0, 1],
    }
    datasets.Dataset.from_dict(rows, datasets.Features(features)).save_to_disk(tmp_path / "in", num_shards=2)
    first = tmp_path / "in/data-00000-of-00002.arrow"
    kit.write(tmp_path / "in/cache-1234.arrow", first.read_bytes())
    samples = run(tmp_path / "in")
    assert (column(samples, "txt"), column(samples, "cls")) == (rows["text"], rows["label"])
    assert kit.manifest(run.out)["classes"] == ["z", "y"]
    assert len(run(site.add("a.arrow", first.read_bytes()))) == 3
    assert run(kit.write(tmp_path / "cut.arrow", first.read_bytes()[:-8]), complete=False) == []


@pytest.mark.parametrize(("mode", "names"), [("w:gz", ["tar.gz.aa", "tar.gz.ab"]), ("w", ["tar.part9", "tar.part10"])])
def test_a_split_archive_gets_the_command_that_joins_it(tmp_path, run, mode, names):
    data = kit.tar_bytes(kit.pairs(range(6)), mode)
    kit.write_files(tmp_path / "it's", {f"data.{names[0]}": data[:2560], f"data.{names[1]}": data[2560:]})
    for source in (tmp_path / "it's/data.*", tmp_path / "it's"):
        with pytest.raises(UsageError, match="only a part") as refusal:
            run(source)
    (command,) = shlex.split(str(refusal.value).partition("as the source: ")[2])
    assert column(run(command), "txt") == kit.numbered(range(6))


def test_whole_tars_with_numbered_suffixes_are_read(tmp_path, run):
    assert len(run([kit.write_tar(tmp_path / f"a.tar.{n}", kit.pairs([n])) for n in (0, 1)])) == 2


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_the_first_lines_say_what_the_input_was_taken_for(tmp_path, cli, flags):
    files = {"cat/a.jpg": kit.jpeg(0), "cat/a.txt": "a \x1b[31m cat", "dog/b.jpg": kit.jpeg(1)}
    result = cli("encode", kit.write_files(tmp_path / "in", files), "--out", tmp_path / "out", "--vae", "none", *flags)
    told = result.out + result.err
    assert "1 source of the kind folder. Captions: from .txt files. Labels: from the folders' names (cat, dog)." in told
    assert r"First sample: cat/a, 48x40, caption 'a \x1b[31m cat', label 0 (cat)" in told


@pytest.mark.parametrize(("text", "stops"), [("A tabby cat sleeps on a sofa.", True), ("CC BY 2.0", False)])
def test_sentences_under_an_unknown_header_stop_the_run(tmp_path, cli, text, stops):
    source = kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0), "metadata.csv": f"file_name,long\na.jpg,{text}"})
    err = cli("encode", source, "--out", tmp_path / "plain", "--vae", "none", status=2 * stops).err
    assert ("--caption-col long" in err) == stops
    cli("encode", source, "--out", tmp_path / "out", "--vae", "none", "--caption-col", "long")
    assert kit.captions(tmp_path / "out") == [text]
