import csv
import json
import shutil

import kit
import models
import pandas as pd
import pipelines
import pyarrow.parquet as pq
import pytest
import transformers
from grouped import forget_indexes, move_into_group
from with_fields import write_samples

import wdsprep
from wdsprep.dataset.columns import CAPTION, Column, Role
from wdsprep.dataset.spreadsheets import marked, without_marks

SCORE = Column.array("score", Role.OUTPUT, "float16", (1,))
RISKY = ["=1+1", "+49 30", "-cold day", "@home", " =x", "007", "1e5", "1/2", "March 5", "3 pm", "TRUE", "#N/A", "'tis"]
RISKY += ["'=x", "1.50", "12345678901234567890", "50%", "＝1"]
PLAIN = ['a cat, "sitting"', "two\r\nlines", "猫 🐈", "5", "-5.25", "May the fifth", "2 cats", "a;b\tc", "null"]


@pytest.fixture
def table(cli, tmp_path):
    def export(dataset, name="samples.parquet"):
        cli("export", dataset, "--format", "table", "--out", tmp_path / name)
        return pq.read_table(tmp_path / name).to_pydict() if name.endswith(".parquet") else tmp_path / name

    return export


@pytest.fixture
def photos(tmp_path):
    captions = {"small": "a cat", "large": "cat " * 30, "twin": "a cat on a mat"}
    files = {"small.jpg": kit.jpeg(0, (16, 20)), "large.jpg": kit.jpeg(1, (64, 128)), "twin.jpg": kit.jpeg(0, (16, 20))}
    files |= {f"{name}.txt": text for name, text in captions.items()} | {"broken.jpg": b"no picture"}
    return kit.write_files(tmp_path / "in", files | {"large.json": json.dumps({"stars": 4, "by": {"name": "Ann"}})})


def test_the_table_says_what_the_shards_and_the_tokenizer_say(photos, encode, table, tmp_path, cli):
    text = models.encoder_fields("t5 text", tmp_path / "t5") | {"text.t.max_length": 20}
    out = encode(photos, text)
    rows, samples = table(out), kit.samples(out)
    assert rows["key"] == [sample["key"] for sample in samples]
    assert rows["txt"] == kit.captions(out)
    for name in ("source", "source_key", "sha256", "width", "height"):
        assert rows[name] == [sample["json"][name] for sample in samples]
    assert dict(zip(rows["source_key"], rows["scale"], strict=True)) == {"large": 0.5, "small": 2, "twin": 2}
    assert (rows["meta.stars"], rows["meta.by.name"]) == ([4, None, None], ["Ann", None, None])
    assert rows["t_length"] == list(map(len, models.t5_tokenizer()(rows["txt"]).input_ids))
    assert rows["t_cut"] == [True, False, False]
    assert [min(length, 20) for length in rows["t_length"]] == [sample["t_mask"].sum() for sample in samples]

    shutil.rmtree(tmp_path / "t5")
    said = cli("export", out, "--format", "table", "--out", tmp_path / "samples.parquet")
    assert "lengths for t are left out" in said.err
    assert pq.read_table(tmp_path / "samples.parquet")["txt"].to_pylist() == rows["txt"]


def test_the_skipped_samples_of_all_steps_lie_beside_it(photos, encode, table, tmp_path):
    out = encode(photos, {"vae": None, "measure": True})
    wdsprep.remix(out, tmp_path / "once", dedup="exact", quiet=True)
    wdsprep.remix(tmp_path / "once", tmp_path / "twice", where="width > 20", quiet=True)
    rows = table(tmp_path / "twice")
    assert (rows["source_key"], "scale" in rows) == (["large"], False)
    skipped = pd.read_parquet(tmp_path / "samples-skipped.parquet")
    assert skipped[["step", "source_key"]].values.tolist() == [
        ["encode", "broken"],
        ["remix", "twin"],
        ["remix", "small"],
    ]
    assert skipped.reason[1:].tolist() == ["duplicate", "filtered"]
    assert skipped.kept_source_key[1] == "small"


def test_the_sides_of_a_split_share_one_table(tmp_path, table):
    for side in ("val", "train"):
        write_samples(tmp_path / "split" / side, [CAPTION], [[{"txt": side}]])
    rows = table(tmp_path / "split")
    assert rows["split"] == rows["txt"] == ["train", "val"]


@pytest.mark.parametrize("kind", ["plain", "grouped", "without indexes"])
def test_shards_that_differ_get_one_type_for_each_column(tmp_path, table, kind):
    first = {"n": 1, "mixed": 5, "id": 2**60 + 1, "tags": ["a"], "link": "https://me:secret@example.com/a.jpg"}
    second = {"n": 0.5, "mixed": "five", "id": 0.5, "late": True, "odd": ["\ud800", 1]}
    shards = [
        [{"json": {"meta": json.dumps(x)}, "score": score, "long.txt": "new"}]
        for x, score in ((first, None), (second, 0.3))
    ]
    dataset = write_samples(tmp_path / "set", [SCORE, Column.generated("long")], shards)
    if kind == "grouped":
        move_into_group(dataset, "later", ["score", "long.txt"])
    rows = table(forget_indexes(dataset) if kind == "without indexes" else dataset)
    assert (rows["score"], rows["long"], rows["txt"]) == ([None, 0.3], ["new"] * 2, [""] * 2)
    assert {name: values for name, values in rows.items() if name.startswith("meta.")} == {
        "meta.n": [1, 0.5],
        "meta.mixed": ["5", "five"],
        "meta.id": [str(2**60 + 1), "0.5"],
        "meta.tags": [["a"], None],
        "meta.link": ["https://example.com/a.jpg", None],
        "meta.late": [None, True],
        "meta.odd": [None, '["\\ud800", 1]'],
    }
    assert pq.read_table(tmp_path / "samples-skipped.parquet").num_rows == 0
    assert pd.read_csv(table(dataset, "samples.csv"))["meta.tags"][0] == '["a"]'


@pytest.mark.parametrize(
    "saved_as",
    ["it is", *(pytest.param(x, marks=pytest.mark.slow) for x in ("semicolons and two columns", "without the marks"))],
)
def test_captions_stay_text_in_a_spreadsheet_and_come_back_unchanged(tmp_path, encode, table, saved_as):
    captions = [text.strip() for text in RISKY + PLAIN]
    files = {f"{n:03d}.jpg": kit.jpeg(n) for n in range(len(captions))}
    files |= {f"{n:03d}.txt": text for n, text in enumerate(captions)}
    out = encode(kit.write_files(tmp_path / "in", files), {"vae": None, "measure": True})
    assert kit.captions(out) == captions
    with open(path := table(out, "samples.csv"), encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["txt"] for row in rows] == [f"'{text}" for text in captions[: len(RISKY)]] + PLAIN
    assert rows[7]["source_key"] == "'007"

    rows[-1]["txt"] = "corrected"
    if saved_as == "without the marks":
        rows = [{name: cell.removeprefix("'") for name, cell in row.items()} for row in rows]
        captions[RISKY.index("'=x")] = "=x"  # it then looks like a marked cell
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        names, delimiter = (["key", "txt"], ";") if "semicolons" in saved_as else (list(rows[0]), ",")
        writer = csv.DictWriter(file, names, delimiter=delimiter, extrasaction="ignore")
        writer.writerows([dict(zip(names, names, strict=True)), *rows])
    again = encode(out, {"vae": None, "join.table": path, "join.on": "key", "join.caption": "txt"})
    assert kit.captions(again) == [*captions[:-1], "corrected"]
    wdsprep.add(out, set={"join.table": path, "join.on": "key", "join.caption": "txt"}, quiet=True)
    assert table(out)["txt"] == kit.captions(again)


@pytest.mark.slow
def test_an_untouched_table_changes_nothing_although_a_caption_is_empty(photos, encode, table, tmp_path):
    (photos / "twin.txt").unlink()
    out = encode(photos, models.encoder_fields("t5 text", tmp_path / "t5"))
    before, join = kit.digests(out), {"join.table": table(out, "samples.csv"), "join.on": "key", "join.caption": "txt"}
    wdsprep.add(out, set=join, quiet=True, device="cpu", precision="fp32", threads=1)
    assert kit.digests(out) == before
    wdsprep.remix(out, tmp_path / "shuffled", shuffle=1, quiet=True)
    assert sorted(table(tmp_path / "shuffled")["t_length"]) == sorted(table(out, "own.parquet")["t_length"])


@pytest.mark.slow
def test_an_editing_pipeline_counts_the_instruction_alone(tmp_path, encode, table):
    files = {
        "a.jpg": kit.jpeg(0, (64, 64)),
        "a.source.png": kit.saved(kit.picture(1, (64, 64)), "PNG"),
        "a.txt": "snow",
    }
    model = pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit")
    fields = {"model": model, "vae": None, "image.size": 64, "views.control": {"file": "source.png", "store": "pixels"}}
    rows = table(encode(kit.write_files(tmp_path / "in", files), fields))
    tokens = transformers.AutoTokenizer.from_pretrained(model / "tokenizer").encode("snow")
    assert (rows["prompt_length"], rows["prompt_cut"]) == ([len(tokens)], [False])


def test_only_our_own_table_loses_its_marks():
    assert all(without_marks({"Key": "a" * 24, "txt": marked(text)})["txt"] == text for text in RISKY + PLAIN)
    assert without_marks({"key": "cat", "txt": "'+' sign"})["txt"] == "'+' sign"


def test_an_edited_table_and_other_tables_are_never_replaced(tmp_path, table, cli):
    dataset = write_samples(tmp_path / "set", [CAPTION], [[{"txt": "a"}]])
    path = table(dataset, "samples.csv")
    assert table(dataset) == table(dataset)
    path.write_bytes(edited := path.read_bytes() + b"\n")
    assert "not an unchanged export" in cli("export", dataset, "--format", "table", "--out", path, status=2).err
    assert path.read_bytes() == edited


@pytest.mark.parametrize(("name", "error"), [("t.xlsx", ".parquet or .csv"), ("set/t.csv", "outside it")])
def test_a_wrong_place_is_refused(tmp_path, cli, name, error):
    dataset = write_samples(tmp_path / "set", [CAPTION], [[{"txt": "a"}]])
    assert error in cli("export", dataset, "--format", "table", "--out", tmp_path / name, status=2).err
