"""Other tools' layouts. Each gives its right samples, or a stop whose command gives them."""

import gzip
import json
import re
import shlex

import kit
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import wdsprep
from wdsprep import UsageError
from wdsprep.limits import Limits
from wdsprep.sources.arranging import arrange
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.base import Context
from wdsprep.sources.roles import Companions
from wdsprep.sources.spec import SourceSpec

PACKINGS = ["folder", "zip", "tar", "tar.gz"]
in_each_packing = pytest.mark.parametrize("packing", PACKINGS)
THREE = (1, 2, 3)


def red(value, format="PNG"):
    """The red channel tells which file a picture came from."""
    return kit.saved(Image.new("RGB", (40, 40), (value, 0, 0)), format)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def told(sample):
    """The caption, and the files of the main picture and the views."""
    return sample.get("txt"), *(int(sample[x][0, 0, 0]) for x in sorted(sample, key=len) if x.endswith("png"))


@pytest.fixture
def run(encode):
    def with_pixels(source, fields=None, **options):
        fields = dict(fields or {})
        fields |= {path.replace(".file", ".store"): "pixels" for path in fields if path.endswith(".file")}
        with_pixels.out = encode(source, {"vae": "none", "image.keep": "png"} | fields, **options)
        return sorted(map(told, kit.samples(with_pixels.out)), key=str)

    return with_pixels


@pytest.fixture
def stop(run, tmp_path):
    """Gives the fields of each command that the stop suggests."""

    def stopped(source, fields=None, match=None):
        with pytest.raises(UsageError, match=match) as refusal:
            run(source, fields, out=tmp_path / "stopped")
        assert not list(tmp_path.glob("stopped/*.tar"))
        text = str(refusal.value).replace("--caption-col ", "--set source.caption=")
        commands = re.findall(r"(?:--set (?:'[^']*'|\S*[^\s.,]) ?)+", text)
        return [dict(word.split("=", 1) for word in shlex.split(command)[1::2]) for command in commands]

    return stopped


def pairs_in(control, target, caption):
    files = {control.format(n): red(n) for n in THREE} | {target.format(n): red(100 + n) for n in THREE}
    return files | {caption.format(n): f"edit {n}" for n in THREE}


PAIRS = [(f"edit {n}", 100 + n, n) for n in THREE]
TARGETS = [pair[:2] for pair in PAIRS]
LAYOUTS = {
    "folders": ("control/{}.png", "target/{}.png", "target/{}.txt"),
    "suffixes": ("{}.source.png", "{}.target.png", "{}.txt"),
    "endings": ("0{}_start.png", "0{}_end.png", "0{}.txt"),
    "beginnings": ("input_{}.png", "output_{}.png", "output_{}.txt"),
    "OneTrainer": ("{}-condlabel.png", "{}.png", "{}.txt"),
    "ai-toolkit": ("_controls/{}.depth.png", "{}.png", "{}.txt"),
    "ControlNet": ("conditioning_images/{}.png", "images/{}.png", "captions/{}.txt"),
    "unknown words": ("set/vorher/{}.png", "set/nachher/{}.png", "set/nachher/{}.txt"),
    "a bare control": ("{}.png", "{}_edit.png", "{}_edit.txt"),
    "middle words": ("cat_before_{}.png", "cat_after_{}.png", "cat_after_{}.txt"),
    "no separators": ("input{}.png", "output{}.png", "output{}.txt"),
    "capitals": ("img{}Before.png", "img{}After.png", "img{}After.txt"),
    "one known word": ("control/{}.png", "dataset/{}.png", "dataset/{}.txt"),
}


@pytest.mark.parametrize(
    ("layout", "packing"),
    [pytest.param(x, PACKINGS[n % 4], marks=[pytest.mark.slow] if n >= 4 else []) for n, x in enumerate(LAYOUTS)],
)
def test_companions_stop_the_run_and_each_suggested_command_is_right(tmp_path, run, stop, layout, packing):
    source = kit.packed(tmp_path, packing, pairs_in(*LAYOUTS[layout]))
    together, without, every = stop(source, match="belong to others")
    assert run(source, together) == PAIRS
    assert run(source, without) == TARGETS
    assert len(run(source, every | {"source.store_captions": False})) == 6


@pytest.mark.parametrize(("layout", "packing"), list(zip(list(LAYOUTS)[:5], PACKINGS * 2, strict=False)))
def test_a_control_is_found_in_the_usual_layouts_and_again_by_a_rerun(tmp_path, run, layout, packing):
    source, fields = kit.packed(tmp_path, packing, pairs_in(*LAYOUTS[layout])), {"views.control.store": "pixels"}
    assert run(source, fields) == PAIRS
    times = kit.receipt_times(run.out)
    assert run(source, fields, out=run.out) == PAIRS
    assert kit.receipt_times(run.out) == times


@pytest.mark.parametrize("packing", ["folder", "tar.gz"])
def test_a_folder_for_each_sample(tmp_path, run, stop, packing):
    source = kit.packed(tmp_path, packing, pairs_in("{}/input.png", "{}/output.png", "{}/prompt.txt"))
    fields = stop(source)[0]
    assert run(source, fields | stop(source, fields, match="no captions")[0]) == PAIRS


@in_each_packing
def test_numbered_controls_whose_number_varies(tmp_path, run, stop, packing):
    files = pairs_in("control/{}_0.png", "target/{}.png", "target/{}.txt") | {"control/2_1.png": red(52)}
    source, expected = kit.packed(tmp_path, packing, files), [PAIRS[0], (*PAIRS[1], 52), PAIRS[2]]
    assert run(source, stop(source)[0]) == run(source, {"views.control.store": "pixels"}) == expected
    stop(source, {"views.control.file": "control/{name}_0.*"}, match=r"control2.file=control/\{name\}_1")


@in_each_packing
def test_pairs_with_mixed_extensions(tmp_path, run, packing):
    files = pairs_in("{}_start.png", "{}_end.png", "{}.txt")
    files |= {"2_start.webp": files.pop("2_start.png"), "3_end.jpg": files.pop("3_end.png"), "1_start.jpg": red(9)}
    fields = {"source.image": "_end.png", "views.control.file": "_start.png"}
    assert run(kit.packed(tmp_path, packing, files), fields) == PAIRS


@pytest.mark.parametrize(
    "names",
    [
        [f"{folder}/{n}.png" for folder in ("photo", "target", *"abcdefgh") for n in THREE],
        [f"{folder}/{n}.png" for folder in ("train", "bus", "car", "test_tube") for n in THREE],
        [f"{word}_{n}.png" for word in ("cat", "dog") for n in THREE],
        ["front_end.png", "race_start.png", "the_source.png"],
    ],
)
def test_pictures_that_only_share_their_numbers_are_samples(tmp_path, run, names):
    assert len(run(kit.write_files(tmp_path / "in", dict.fromkeys(names, red(1))))) == len(names)


def table_of_pairs(control, target, name="metadata.jsonl", caption="edit_prompt", prefix=""):
    rows = [{control: f"{prefix}before/{n}.png", target: f"{prefix}after/{n}.png", caption: f"edit {n}"} for n in THREE]
    files = pairs_in("before/{}.png", "after/{}.png", "{}")
    return {path: data for path, data in files.items() if "/" in path} | {name: lines(rows)}


@pytest.mark.parametrize(
    ("control", "target", "packing"),
    [
        ("original_image", "edited_image", "folder"),
        ("input_file_name", "output_file_name", "zip"),
        ("file_name", "edited_image", "tar.gz"),
    ],
)
def test_an_editing_table(tmp_path, run, stop, control, target, packing):
    source = kit.packed(tmp_path, packing, table_of_pairs(control, target))
    assert run(source, stop(source, match="several pictures")[0]) == PAIRS
    assert run(source, {"source.image": target}) == TARGETS
    assert run(source, {"source.image": target, "views.control.store": "pixels"}) == PAIRS
    assert run(source, {"views.control.file": control.replace("input_file_name", "input")}) == PAIRS
    assert kit.skips(run.out) == []


@pytest.mark.parametrize("name", ["metadata.jsonl", "train.jsonl"])
def test_pictures_that_a_table_names_as_conditions_are_no_samples(tmp_path, run, name):
    source = kit.write_files(tmp_path / "in", table_of_pairs("conditioning_image", "image", name, "text"))
    assert run(source) == run(source / name) == TARGETS
    assert run(source, {"views.control.store": "pixels"}) == PAIRS


@in_each_packing
def test_rows_are_the_samples(tmp_path, run, packing):
    table = "file_name,text\na.png,one\nb.png,two\na.png,three\na.png,four\n"
    files = {"a.png": red(1), "b.png": red(2), "c.png": red(3), "d.png": red(4), "d.txt": "own", "metadata.csv": table}
    source, expected = (
        kit.packed(tmp_path, packing, files),
        [("four", 1), ("one", 1), ("own", 4), ("three", 1), ("two", 2)],
    )
    assert run(source) == expected
    keys = {sample["txt"]: sample["key"] for sample in kit.samples(run.out)}
    assert [(skip["key"], skip["reason"]) for skip in kit.skips(run.out)] == [("c", "not_in_table")]
    assert run(source, {"source.unit_size": 2}) == run(source, {"source.unit_size": 2}, out=run.out) == expected
    assert {sample["txt"]: sample["key"] for sample in kit.samples(run.out)} == keys
    assert run(source, {"source.samples": "pictures"}) == [("", 3), ("one", 1), ("own", 4), ("two", 2)]


def test_a_missing_file_never_passes_for_its_namesake_in_another_folder(tmp_path, run):
    files = {"x/a.png": red(1), "y/b.png": red(2), "x/metadata.csv": "file_name,text\na.png,one\nb.png,lost\n"}
    assert run(kit.write_files(tmp_path / "in", files)) == [("", 2), ("one", 1)]


@pytest.mark.parametrize("packing", ["folder", "zip"])
def test_absolute_paths_inside_the_source(tmp_path, run, packing):
    source = kit.packed(tmp_path, packing, table_of_pairs("control", "image", prefix=f"{tmp_path}/in/"))
    assert run(source, {"views.control.file": "control"}) == PAIRS


@pytest.mark.parametrize("table", ["metadata.jsonl", "rows.parquet"])
@pytest.mark.parametrize("way", ["../private/s.png", "{}/private/s.png"])
def test_no_table_leads_outside(tmp_path, run, table, way):
    kit.write_files(tmp_path, {"private/s.png": red(66), "in/a.png": red(1)})
    columns = {"image": ["a.png", way.format(tmp_path), "a.png"], "control": ["a.png", "a.png", way.format(tmp_path)]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    source = kit.write(tmp_path / "in" / table, lines(rows) if "json" in table else kit.parquet_bytes(columns))
    fields = {"views.control.file": "control"}
    assert run(source, fields) == [(None, 1, 1)]
    assert kit.manifest(run.out)["skipped"] == {"outside_source": 2}
    assert run(source, fields | {"source.folders": str(tmp_path / "private")}) == [
        (None, 1, 1),
        (None, 1, 66),
        (None, 66, 1),
    ]


@in_each_packing
def test_a_view_from_a_joined_table_is_found_and_updated(tmp_path, run, packing):
    files = table_of_pairs("control", "image")
    table = kit.write(tmp_path / "pairs.jsonl", files.pop("metadata.jsonl"))
    fields = {"join.table": table, "join.on": "key", "source.caption": "edit_prompt", "views.control.file": "control"}
    assert run(kit.packed(tmp_path, packing, files), fields) == PAIRS
    source = kit.packed(tmp_path, packing, files | {"before/1.png": red(7)})
    assert run(source, fields, out=run.out, update=True) == [
        ("edit 1", 101, 7),
        *PAIRS[1:],
    ]


@in_each_packing
def test_a_view_from_a_json_file(tmp_path, run, packing):
    files = {f"{n}.png": red(100 + n) for n in THREE} | {f"x/{4 - n}.png": red(n) for n in THREE}
    files |= {f"{n}.json": json.dumps({"text": f"edit {n}", "with": [f"x/{4 - n}.png"]}) for n in THREE}
    assert run(kit.packed(tmp_path, packing, files), {"views.control.file": "{with.0}"}) == PAIRS
    assert kit.skips(run.out) == []


def test_lists_of_pictures_in_parquet(tmp_path, run, stop):
    columns = {
        "image_list": [[red(n), red(100 + n)] for n in THREE],
        "instruction_list": [[[f"edit {n}"]] for n in THREE],
    }
    source = kit.write(tmp_path / "edits.parquet", kit.parquet_bytes(columns))
    for fields in (stop(source)[0], {"views.control.file": "image_list.0"}, {"views.control.store": "pixels"}):
        assert run(source, fields) == PAIRS


def test_a_parquet_column_called_image_may_be_the_one_before_the_edit(tmp_path, run, stop):
    columns = {"image": [red(n) for n in THREE], "edited_image": [red(100 + n) for n in THREE]}
    source = kit.write(tmp_path / "a.parquet", kit.parquet_bytes(columns | {"prompt": [x[0] for x in PAIRS]}))
    assert run(source, stop(source)[0]) == run(source, {"views.control.store": "pixels"}) == PAIRS


def coco(numbers):
    images = [{"id": n, "file_name": f"{n}.png"} for n in numbers]
    notes = [{"image_id": n, "caption": f"{word} {n}"} for word in ("edit", "more") for n in numbers]
    return json.dumps({"info": {}, "images": images, "annotations": notes})


@in_each_packing
def test_coco_named_as_a_folder(tmp_path, run, stop, packing):
    files = {f"train2017/{n}.png": red(100 + n) for n in THREE} | {"annotations/captions_train2017.json": coco(THREE)}
    assert run(kit.packed(tmp_path / "1", packing, files)) == TARGETS
    files |= {"val2017/4.png": red(4), "annotations/captions_val2017.json": coco([4])}
    source = kit.packed(tmp_path / "2", packing, files)
    assert run(source, stop(source, match="splits train, val")[0]) == TARGETS


def test_cocos_views(tmp_path, run):
    files = {f"images/{n}.png": red(100 + n) for n in THREE} | {f"edges/{n}.webp": red(n) for n in THREE}
    source = kit.write_files(tmp_path / "in", files | {"annotations/captions.json": coco(THREE)})
    assert run(source / "annotations/captions.json", {"views.control.file": "edges/"}) == PAIRS


TAGS = ["tag1", "long hair", "solo"]


@pytest.mark.parametrize("fields", [{"source.caption": "tags"}, {"source.caption_template": "{tags}"}, None])
@pytest.mark.parametrize("form", ["json", "csv", "parquet"])
def test_a_list_of_tags(tmp_path, run, stop, fields, form):
    files = {"a.png": red(1), "a.json": json.dumps({"tags": TAGS})}
    if form == "csv":
        files = {"a.png": red(1), "metadata.csv": f'file_name,tags\na.png,"{TAGS}"'}
    elif form == "parquet":
        files = {"a.parquet": kit.parquet_bytes({"image": [red(1)], "tags": [TAGS]})}
    source = kit.write_files(tmp_path / "in", files)
    assert run(source, fields or stop(source)[0]) == [("tag1, long hair, solo", 1)]


@pytest.mark.parametrize("name", ["data.json", "metadata.json"])
def test_conversations(tmp_path, run, stop, name):
    talk = [{"from": "human", "value": "<image>\nWhat is this?"}, {"from": "gpt", "value": "A fine photo of a thing."}]
    files = {"images/1.png": red(1), name: json.dumps([{"id": "1", "image": "images/1.png", "conversations": talk}])}
    source = kit.write_files(tmp_path / "in", files)
    suggested, without = stop(source, match="no captions")
    assert suggested == {"source.caption": "conversations.1.value"}
    assert run(source, suggested) == run(source / name, suggested) == [("A fine photo of a thing.", 1)]
    assert run(source, without) == [(None, 1)]


@in_each_packing
def test_a_name_as_the_caption_and_in_a_condition(tmp_path, cli, packing):
    source = kit.packed(tmp_path, packing, {"x/a blue car.png": red(1), "y/a fox.png": red(2)})
    for number, path in enumerate(["source.caption", "source.caption_template"]):
        flags = ["--set", f"{path}={{name}}", "--set", "filter.where={folder} == x", "--vae", "none"]
        cli("encode", source, "--out", tmp_path / str(number), *flags)
        assert kit.captions(tmp_path / str(number)) == ["a blue car"]


@in_each_packing
def test_kohyas_folders(tmp_path, run, packing):
    files = {"img/10_sks dog/1.png": red(1), "img/10_sks dog/1.txt": "own", "img/10_sks dog/2.png": red(2)}
    files |= {"img/2_sks dog toy/1.png": red(3), "img/2_sks dog toy/2.png": red(4)}
    assert run(kit.packed(tmp_path, packing, files)) == [
        ("own", 1),
        ("sks dog toy", 3),
        ("sks dog toy", 4),
        ("sks dog", 2),
    ]
    shown = [text for batch in wdsprep.Loader(run.out, batch_size=1, columns=["txt"]) for text in batch["txt"]]
    assert {text: shown.count(text) for text in shown} == {"own": 10, "sks dog": 10, "sks dog toy": 4}


@pytest.mark.parametrize(
    "folders", [["DCIM/100_FUJI"], ["2023_rome", "2024_oslo"], ["0_cat", "1_dog"], ["1_a", "2_b", "3_c", "4_d"]]
)
def test_numbers_that_are_no_repeats(tmp_path, run, folders):
    source = kit.write_files(tmp_path / "in", {f"{folder}/{n}.png": red(1) for n, folder in enumerate(folders)})
    assert run(source) == [(None, 1)] * len(folders)


def test_numbers_that_may_be_repeats(tmp_path, run, stop):
    source = kit.write_files(tmp_path / "in", {"1_cat/a.png": red(1), "2_dog/b.png": red(2)})
    yes, no = stop(source)
    assert (run(source, yes), run(source, no)) == ([("cat", 1), ("dog", 2)], [(None, 1), (None, 2)])


@in_each_packing
@pytest.mark.parametrize("above", ["", pytest.param("images/", marks=pytest.mark.slow)])
def test_splits_are_not_mixed_unasked(tmp_path, run, stop, packing, above):
    names = ["train/cat/0.png", "train/dog/0.png", "val/dog/0.png", "test/0.png"]
    source = kit.packed(tmp_path, packing, {above + name: red(n) for n, name in enumerate(names)})
    one, both = stop(source, match="splits test, train, val")
    assert (run(source, one), len(run(source, both))) == ([(None, 0), (None, 1)], 4)
    if packing == "folder":
        assert len(run([source / above / "train", source / above / "val"])) == 3


def shard(*values):
    return kit.parquet_bytes({"image": [{"bytes": red(value), "path": None} for value in values]})


CARD = "---\nconfigs:\n- config_name: sample\n  data_files: sample/*\n- config_name: full\n{}  data_files:\n{}---\n"
TRAIN, TEST = "  - split: train\n    path: full/a-*\n", "  - split: test\n    path: full/b-*\n"
REPOSITORY = {"full/a-0.parquet": shard(1, 2), "full/b-0.parquet": shard(3), "sample/a-0.parquet": shard(1)}


def test_a_hub_datasets_splits_and_configs(tmp_path, run, stop, hub):
    source = kit.write_files(tmp_path / "1", {"data/train-0.parquet": shard(1, 2), "data/test-0.parquet": shard(3)})
    assert len(run(source, stop(source, match="splits test, train")[0])) == 2
    teaser = {"README.md": CARD.format("  default: true\n", TRAIN) + "![](assets/t.png)", "assets/t.png": red(9)}
    assert run(kit.write_files(tmp_path / "2", REPOSITORY | teaser)) == [(None, 1), (None, 2)]
    stop(
        kit.write_files(tmp_path / "3", REPOSITORY | {"README.md": CARD.format("", TRAIN)}),
        match="configs sample, full",
    )
    hub.commit(REPOSITORY | {"README.md": CARD.format("  default: true\n", TRAIN + TEST).encode()})
    stop("hf://datasets/own/name", match="splits test, train")
    assert run("hf://datasets/own/name", {"source.splits": "test"}) == [(None, 3)]
    assert run("hf://datasets/own/name/sample") == [(None, 1)]


def test_a_cards_picture_is_no_sample(tmp_path, run):
    files = {"README.md": '<img src="assets/t.png"> ![](data/a.png)', "assets/t.png": red(9)}
    assert run(kit.write_files(tmp_path / "1", files | {"data/a.png": red(1), "data/b.png": red(2)})) == [
        (None, 1),
        (None, 2),
    ]
    assert run(kit.write_files(tmp_path / "2", files | {"data/train.parquet": shard(1)})) == [(None, 1)]


@pytest.mark.parametrize("packing", ["folder", "tar"])
def test_the_first_lines_account_for_the_files(tmp_path, cli, packing):
    files = pairs_in(*LAYOUTS["folders"]) | {"control/9.png": red(9), "notes.pdf": "x"}
    flags = ["--vae", "none", "--set", "views.control.file=control/", "--set", "views.control.store=pixels"]
    told = cli("encode", kit.packed(tmp_path, packing, files), "--out", tmp_path / "out", *flags).err
    assert (
        "3 samples from 3 main pictures, 3 views, 3 caption files; 2 left over, such as control/9.png, notes.pdf"
        in told
    )


FIND = {"views.control.store": "pixels"}


@pytest.mark.parametrize("packing", ["folder", "tar.gz"])
def test_a_caption_beside_the_control(tmp_path, run, packing):
    assert run(kit.packed(tmp_path, packing, pairs_in("input/{}.png", "output/{}.png", "input/{}.txt")), FIND) == PAIRS


def test_a_word_in_the_middle_of_several_subjects_names(tmp_path, run):
    files = pairs_in(*LAYOUTS["middle words"]) | {"dog_before_1.png": red(9), "dog_after_1.png": red(109)}
    assert run(kit.write_files(tmp_path / "in", files), FIND) == [("", 109, 9), *PAIRS]


def test_several_results_of_one_source(tmp_path, run):
    files = pairs_in("source/{}.png", "target/{}_1.png", "target/{}_1.txt") | {"target/1_2.png": red(200)}
    assert run(kit.write_files(tmp_path / "in", files), FIND) == [("", 200, 1), *PAIRS]


def test_controls_are_not_taken_if_that_would_lose_other_pairs(tmp_path, stop):
    files = pairs_in("a/control/{}.png", "a/target/{}.png", "a/target/{}.txt")
    files |= pairs_in("b/before/{}.png", "b/after/{}.png", "b/after/{}.txt")
    stop(kit.write_files(tmp_path / "in", files), FIND, match="leave out 6 pictures")


def test_controls_beside_a_table_of_targets(tmp_path, run):
    files = pairs_in("control/{}.png", "target/{}.png", "{}")
    files = {name: data for name, data in files.items() if "/" in name}
    for number, folder in enumerate(["target/", ""]):
        table = lines({"file_name": f"{folder}{n}.png", "text": f"edit {n}"} for n in THREE)
        source = kit.write_files(tmp_path / str(number), files | {"metadata.jsonl": table})
        assert run(source, FIND if folder else {"source.image": "target/", "views.control.file": "control/"}) == PAIRS


def test_lists_whose_lengths_vary(tmp_path, run, stop):
    columns = {"input_images": [[red(1)], [red(2), red(52)]], "output_image": [red(101), red(102)]}
    columns |= {"caption": ["a cat", "a dog"], "instruction": ["edit 1", "edit 2"]}
    source = kit.write(tmp_path / "a.parquet", kit.parquet_bytes(columns))
    one, expected = (
        {"source.image": "output_image", "views.control.file": "input_images.0"},
        [PAIRS[0], (*PAIRS[1], 52)],
    )
    assert run(source, FIND) == run(source, one | stop(source, one, match="only 1 are used")[0]) == expected


def rows_of(column, path):
    return [{column: path.format(n), "text": f"edit {n}"} for n in THREE]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("dataset.json", json.dumps({"version": 1, "data": rows_of("image", "images/{}.png")})),
        ("2024.jsonl.gz", gzip.compress(lines(rows_of("image", "images/{}.PNG")).encode())),
        ("train.jsonl", lines(rows_of("id", "{}"))),
        ("colab.jsonl", lines(rows_of("image", "/content/drive/set/images/{}.png"))),
        ("windows.jsonl", lines(rows_of("image", "D:\\set\\images\\{}.png"))),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_tables_as_people_make_them(tmp_path, run, name, table):
    files = {f"images/{n}.png": red(100 + n) for n in THREE} | {"credits.csv": "file,title\n1.png,A cat on a sofa"}
    assert run(kit.write_files(tmp_path / "in", files | {name: table})) == TARGETS


def test_many_folders_with_a_table_each(tmp_path, run):
    files = {
        f"f{n}/{x}": y for n in range(40) for x, y in (("a.png", red(n)), ("captions.csv", f"image,text\na.png,{n}"))
    }
    assert sorted(run(kit.write_files(tmp_path / "in", files))) == sorted((str(n), n) for n in range(40))


@pytest.mark.parametrize(
    "files",
    [
        {"seg_train/a.png": red(1), "seg_test/b.png": red(2)},
        {"a.png": red(1), "b.png": red(2), "metadata.csv": "file_name,split\na.png,train\nb.png,test"},
    ],
)
def test_splits_by_other_signs(tmp_path, run, stop, files):
    source = kit.write_files(tmp_path / "in", files)
    assert run(source, stop(source, match="splits test, train")[0]) == [(None, 1)]


@pytest.mark.parametrize("packing", ["folder", "zip"])
def test_a_card_keeps_the_table_of_its_pictures_and_the_classes_that_it_shows(tmp_path, run, packing):
    card = "---\nconfigs:\n- config_name: default\n  data_files: a/*/*.png\n---\n![](a/cats/1.png)"
    files = {"README.md": card, "a/cats/1.png": red(1), "a/dogs/2.png": red(2), "b/3.png": red(3)}
    files["a/metadata.csv"] = "file_name,text\ncats/1.png,one\ndogs/2.png,two"
    assert run(kit.packed(tmp_path, packing, files)) == [("one", 1), ("two", 2)]


def test_archives_of_controls_and_targets(tmp_path, stop):
    archive = kit.zip_bytes({"1.png": red(1)})
    stop(kit.write_files(tmp_path / "in", {"control.zip": archive, "target.zip": archive}), match="control.zip")


def test_a_new_view_goes_to_its_own_row_when_rows_that_share_a_picture_are_reordered(tmp_path, run):
    rows = [{"file_name": "a.png", "control": f"{n}.png", "text": f"from {n}"} for n in (1, 2)]
    files = {"a.png": red(100), "1.png": red(1), "2.png": red(2), "metadata.jsonl": lines(rows)}
    run(source := kit.write_files(tmp_path / "in", files))
    kit.write(source / "metadata.jsonl", lines(reversed(rows)))
    assert run(run.out, {"views.control.file": "control"}) == [("from 1", 100, 1), ("from 2", 100, 2)]


def test_verify_compares_the_copy_that_a_new_view_was_taken_from(tmp_path, run, cli):
    sources = [kit.write_files(tmp_path / f"in{n}", {"a.png": red(100), "c/a.png": red(n * 50)}) for n in (1, 2)]
    run(sources, {"source.samples": "pictures", "filter.where": "folder != c"})
    assert run(run.out, {"views.control.file": "c/"}) == [(None, 100, 100), (None, 100, 50)]
    cli("verify", run.out, "--deep", "--device", "cpu")


@settings(max_examples=300)
@given(st.data())
def test_controls_that_are_found_are_each_samples_own(data):
    """Whatever the names, the numbers of the samples, and the files that are missing."""
    control, target, _ = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)[:5]))]
    subjects = data.draw(st.lists(st.sampled_from(["", "img_", "a b ", "cat-1_"]), min_size=1, unique=True))
    stems = [f"{subject}{n}" for subject in subjects for n in range(data.draw(st.integers(1, 12)))]
    names = sorted(pattern.format(stem) for stem in stems for pattern in (control, target))
    lost = data.draw(st.sets(st.sampled_from(names), max_size=2))
    names, own = [name for name in names if name not in lost], {target.format(x): control.format(x) for x in stems}
    context = Context(SourceSpec(), Limits(), seeks_controls=True)
    try:
        arrange(Files("in", names), context)
    except Companions as found:
        if found.is_certain:
            context = Context(SourceSpec(image=found.main), Limits(), view_files=tuple(found.controls), asks=False)
            for group in arrange(Files("in", names), context).groups:
                assert {names[at] for at in group.sidecars.values()} <= {own.get(names[group.first])}
    else:
        assert len(stems) <= 2 * len(lost)


def test_coco_copied_from_a_readme_and_an_empty_table(tmp_path, run, stop):
    files = {f"images/{n}.png": red(100 + n) for n in THREE}
    source = kit.write_files(tmp_path / "in", files | {"annotations/captions.json": f"```json\n{coco(THREE)}\n```\n"})
    assert run(source / "annotations/captions.json") == run(source) == TARGETS
    stop(kit.write_files(source, {"metadata.csv": ""}), match="metadata.csv is empty")
