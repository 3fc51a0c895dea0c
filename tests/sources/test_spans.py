import datetime
import json

import kit
import pytest
from read_sources import context_of, listing_of, read, spans

from wdsprep.errors import UsageError
from wdsprep.recipe.loading import load_recipe
from wdsprep.sources.selection.join import Join, find_tables
from wdsprep.sources.selection.join_index import build_index, index_name
from wdsprep.sources.spans import seconds_in, with_spans
from wdsprep.storage import LocalFolder

TWO_FIELDS, ONE_FIELD = {"video.start": "start_time", "video.end": "end_time"}, {"video.start": "timestamp"}
BOTH = [("a", 1.5, 4.0, "one"), ("a", 62.25, 3600.0, "it's two")]
PAIRS = [["0:00:01.500", "0:00:04.000"], ["0:01:02.250", "1:00:00.000"]]
CAPTIONS = ["one", "it's two"]


def csv(*rows):
    return "\n".join(",".join('"{}"'.format(str(cell).replace('"', '""')) for cell in row) for row in rows)


TABLES = {
    "two fields": (
        TWO_FIELDS,
        csv(
            ["video", "start_time", "end_time", "caption"],
            ["a.mp4", 1.5, 4, "one"],
            ["a.mp4", "1:02.25", 3600, CAPTIONS[1]],
        ),
    ),
    "Koala": (
        ONE_FIELD,
        csv(["videoID", "timestamp", "caption"], *(["a", *x] for x in zip(PAIRS, CAPTIONS, strict=True))),
    ),
    "Panda": (ONE_FIELD, csv(["videoID", "timestamp", "caption"], ["a", PAIRS, CAPTIONS])),
    "JSON": (ONE_FIELD, csv(["video", "timestamp", "caption"], ["a.mp4", json.dumps(PAIRS), json.dumps(CAPTIONS)])),
    "two lists": (
        TWO_FIELDS,
        csv(["video", "start_time", "end_time", "text"], ["a.mp4", [1.5, 62.25], (4, 3600), CAPTIONS]),
    ),
}


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(2, 2), ("2.5", 2.5), (" 1e1 ", 10), ("0:01:02.250", 62.25), ("01:02", 62), ("00:00:01,5", 1.5)],
        *[(datetime.timedelta(seconds=3), 3), (datetime.time(0, 1, 2, 500000), 62.5)],
        *[(x, None) for x in (-1, "nan", "inf", True, "", "1:61", "1:61:00", "0:00:01:12", "1,234", "soon", [1], None)],
    ],
)
def test_times(value, seconds):
    assert seconds_in(value) == seconds


@pytest.mark.parametrize("packing", ["folder", "tar.gz"])
@pytest.mark.parametrize("name", TABLES)
def test_each_span_gets_its_own_caption_and_unnamed_ones_stop_the_run(tmp_path, name, packing):
    fields, table = TABLES[name]
    source = kit.packed(tmp_path, packing, {"a.mp4": b"video", "train.csv": table})
    assert spans(source, context_of(fields)) == (BOTH, [])
    flags = " ".join(f"--set {path}={field}" for path, field in fields.items())
    with pytest.raises(UsageError, match=f"add {flags}. To take whole videos, add --set video.start=0"):
        read(source, context_of())
    assert {span[1:3] for span in spans(source, context_of({"video.start": 0}))[0]} == {(0, None)}


@pytest.mark.parametrize("name", TABLES)
def test_a_joined_table_gives_the_spans(tmp_path, name):
    fields, table = TABLES[name]
    source, folder = kit.packed(tmp_path, "folder", {"a.mp4": b"video"}), LocalFolder(str(tmp_path / "out"))
    header = table.replace('"', "").partition("\n")[0].split(",")
    join = {
        "join": {
            "table": str(kit.write(tmp_path / "t.csv", table)),
            "on": "key",
            "column": header[0],
            "caption": header[-1],
        }
    }

    def joined(fields):
        recipe, context = load_recipe({"video": {}}, fields.items()), context_of(fields)
        build_index(recipe.join, find_tables(recipe.join, recipe.limits), "", context, folder, recipe.named_fields)
        index = folder.local_copy(index_name(recipe.join, context.spec, "", recipe.named_fields))
        (sample,), _ = read(source, context)
        sample = Join(recipe.join, recipe.source, index, recipe.video).apply(sample, str(source))
        return [(x.key, *x.stretch, x.caption()) for x in with_spans(sample, context.video, context)]

    assert joined(join | fields) == BOTH
    with pytest.raises(UsageError, match="--set video.start="):
        joined(join)


def test_json_files_and_parquet_rows_give_spans(tmp_path):
    row = {"timestamp": PAIRS, "caption": CAPTIONS}
    tar = kit.packed(tmp_path, "tar", {"a.mp4": b"video", "a.json": json.dumps(row)})
    columns = {"key": ["a"], "video": [{"bytes": b"video", "path": "a.mp4"}]} | {x: [y] for x, y in row.items()}
    for source in tar, kit.write(tmp_path / "t.parquet", kit.parquet_bytes(columns)):
        assert spans(source, context_of(ONE_FIELD)) == (BOTH, [])
        with pytest.raises(UsageError, match="--set video.start=timestamp"):
            read(source, context_of())


def test_a_bad_time_costs_only_its_row_and_a_picture_needs_none(tmp_path):
    bad = ["", [4, 1], [1, "soon"], [1, 2, 3], "__import__('os').getpid()", "[" * 500, [[1, 2], [3, 4], [5, 6]]]
    rows = [[f"{number}.mp4", times, CAPTIONS] for number, times in enumerate(bad)]
    table = csv(["video", "timestamp", "caption"], *rows, ["a.mp4", [1, 2], "one"], ["b.jpg", "", "two"])
    files = {row[0]: b"video" for row in rows} | {"a.mp4": b"video", "b.jpg": kit.jpeg(0), "metadata.csv": table}
    found, skips = spans(kit.write_files(tmp_path, files), context_of(ONE_FIELD))
    assert found == [("a", 1, 2, "one"), ("b", 0, None, "two")]
    assert skips == [(str(number), "bad_span") for number in range(len(bad))]


def test_a_broken_list_of_captions_is_no_caption_of_every_span(tmp_path):
    table = csv(["video", "timestamp", "caption"], ["a.mp4", PAIRS, str(CAPTIONS)[:-3]])
    source = kit.write_files(tmp_path, {"a.mp4": b"video", "metadata.csv": table})
    assert spans(source, context_of(ONE_FIELD)) == ([], [("a", "bad_span")])


def test_a_caption_file_does_not_stand_in_for_a_list_in_the_table(tmp_path):
    files = {"a.mp4": b"video", "a.txt": "of the whole", "metadata.csv": TABLES["JSON"][1]}
    assert spans(kit.write_files(tmp_path, files), context_of(ONE_FIELD)) == (BOTH, [])


def test_several_captions_are_gathered_for_each_span_apart(tmp_path):
    rows = [["a.mp4", PAIRS[number % 2], caption] for number, caption in enumerate("wxyz")]
    source = kit.write_files(
        tmp_path, {"a.mp4": b"video", "metadata.csv": csv(["video", "timestamp", "caption"], *rows)}
    )
    context = context_of(ONE_FIELD | {"source.captions": 2})
    found, _ = read(
        source, context, lambda row: [(x.stretch, x.captions) for x in with_spans(row, context.video, context)]
    )
    assert found == [[((1.5, 4), ["w", "y"])], [((62.25, 3600), ["x", "z"])]]


def test_a_misspelt_field_is_an_error_at_the_start(tmp_path):
    source = kit.write_files(tmp_path, {"a.mp4": b"video", "metadata.csv": TABLES["two fields"][1]})
    with pytest.raises(UsageError, match="video.end names end_tme, and .* has only video, start_time, end_time"):
        listing_of(source, context_of(TWO_FIELDS | {"video.end": "end_tme"}))


def test_files_that_are_already_cut_and_rows_of_several_captions_raise_no_doubt(tmp_path):
    table = csv(
        ["video", "timestamp", "caption"], ["a.mp4", PAIRS[0], "x"], ["a.mp4", PAIRS[0], "y"], ["b.mp4", PAIRS[1], "z"]
    )
    source = kit.write_files(tmp_path, {"a.mp4": b"a", "b.mp4": b"b", "metadata.csv": table})
    assert [span[1:] for span in spans(source, context_of())[0]] == [(0, None, x) for x in "xyz"]
