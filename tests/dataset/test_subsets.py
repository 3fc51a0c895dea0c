import json
import random
import subprocess
import sys

import kit
import numpy as np
import pyarrow.parquet as pq
import pytest
from grouped import forget_indexes, move_into_group
from with_fields import write_samples

import wdsprep
from wdsprep.dataset import layout
from wdsprep.dataset.columns import CAPTION, LABEL, MEASURES, Column, Role
from wdsprep.dataset.conditions import check_all, parse_condition
from wdsprep.dataset.field_columns import IndexedColumns
from wdsprep.dataset.fields import StoredFields
from wdsprep.dataset.files import Mismatch
from wdsprep.dataset.index_file import IndexFile
from wdsprep.dataset.opening import open_files
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.subsets import mask_where, masks_where, why_none
from wdsprep.errors import Rejected

SCORE = Column.array("score", Role.OUTPUT, "float16", (1,))
FLAG = Column.array("flag", Role.OUTPUT, "bool", ())
COLUMNS = [SCORE, FLAG, CAPTION, CAPTION.of_caption(1), Column.generated("long"), LABEL, MEASURES]
INDEX = layout.index_name("shard-000000.tar")

TEXTS = ["", "cat", "a cat", "Cat", "猫 cat", "é", "true", "n/a", '{"b": 5}', "['cat', 'dog']", "a\0b"]
AS_TEXT = ["5", "5.0", "-0.3", "007", "0,3", "1,234", "1 234", " 5 ", "５", "1e3", "9007199254740993", "5\n", "", "1"]
POOLS = [
    [0, 1, 5, -1, 2**53 + 1, 2**63 - 1],
    [0.3, 5.0, -0.0, float("nan"), float("inf"), 2.0**53],
    [5, 0.3, 1, 1000],
    [2**53 + 1, 0.3, 2**70],
    [True, False],
    TEXTS,
    AS_TEXT,
    ["cat", "\ud800 cat"],
    [[], ["cat"], ["dog", "a cat"], [""]],
    [[5, "cat"], [[5]], [{"b": 5}], [None]],
    [{}, {"b": 5}, {"B": "cat", "b": None}, {"b": {"c": 0.3}}, {"b.c": 5}],
    [{f"tag{n}": 1 for n in range(40)} | {"b": 5}],
]
KEYS = ["a", "A", "a.b", "my field", "My_Field", "score", "width", "source", "url", "name", "meta", "a/b", "", "\udc80"]
NAMES = [*KEYS[:-2], "a.b.c", "a.0", "a.-1.b", "A.B", "meta.a", "meta.A.b", "json.width", "meta.meta.b", "meta.score"]
NAMES += ["key", "source_key", "folder", "sha256", "height", "min_side", "aspect", "cls", "class", "flag", "long"]
NAMES += ["txt", "caption_1.txt", "caption_2.txt", "sharpness", "phash", "join.a", "nothing", "my-field"]
NAMES += ["clip.frames", "clip.start", "clip.fps", "clip.source_fps", "clip.motion"]
TESTS = [f"{sign} {x}" for sign in ("==", "!=") for x in ("null", "true", "false", "cat", "'5'", "''", "'\ud800 cat'")]
TESTS += [f"{sign} {x}" for sign in ("==", "!=", ">=", "<") for x in (5, 0.3, 1, 16, 2**53, 2**53 + 1, 2.0**53, "'b'")]
TESTS += [f"{sign} {x}" for sign in ("contains", "not contains") for x in ("cat", "'a c'", 5, "猫", "/")]


def random_shard(draws, count=12):
    """Each key has values of one pool, and so a typed column, or now and then of several."""
    pools = {key: sum(draws.sample(POOLS, draws.choice([1, 1, 1, 3])), [None]) for key in draws.sample(KEYS, 7)}
    if draws.random() < 0.15:
        pools |= {f"tag{n}": [1] for n in range(320)}

    def sample():
        metadata = {key: draws.choice(pools[key]) for key in draws.sample(list(pools), len(pools) - draws.randrange(4))}
        record = {"meta": draws.choice([json.dumps(metadata)] * 12 + ["{}", "[5]", "no JSON", "[" * 99])}
        record |= {"source_key": draws.choice(["", "cat", "cat/5", "a/b/cat", "/"]), "url": draws.choice(["", "cat"])}
        record |= {"width": draws.choice([5, 16]), "height": draws.choice([1, 16]), "sha256": draws.choice(["", "b"])}
        measures = {"sha256": "cat", "phash": "5", "sharpness": draws.choice([0.3, 5.0]), "contrast": 1.0}
        if draws.random() < 0.5:
            record["clip"] = {"start": draws.choice([0.0, 0.3]), "frames": 5, "fps": 16.0, "source_fps": 5.0}
            measures["motion"] = draws.choice([0, 0.3, 5.0])
        return {
            "json": record,
            "score": draws.choice([None, 0.3, 5, float("nan")]),
            "flag": draws.choice([None, True, False]),
            "cls": draws.choice([-1, 0, 1, 5]),
            "measures.json": draws.choice([None, measures]),
        } | {name: draws.choice(TEXTS + AS_TEXT) for name in ("txt", "caption_1.txt", "long.txt")}

    return [sample() for _ in range(count)]


def each_samples_fields(reader):
    stored = StoredFields(reader.manifest)
    names, members = [x.name for x in stored.columns], [x.member for x in stored.columns]
    return [stored.of(key, dict(zip(members, data, strict=True))) for key, data in reader.scan(names)]


def passes(where, fields):
    try:
        check_all(tuple(where), fields)
    except Rejected:
        return False
    return True


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 21))])
def test_a_mask_means_what_the_conditions_mean_for_each_sample(tmp_path, seed):
    draws = random.Random(seed)
    columns = COLUMNS if seed % 3 else draws.sample(COLUMNS, 2)
    folder = write_samples(tmp_path / "out", columns, [random_shard(draws) for _ in range(2)], classes=["cat", "5"])
    if seed % 3 == 1:
        move_into_group(folder, "later", ["score", "long.txt", "measures.json"])
    reader = Reader.open(folder, 2)
    samples, outcomes = each_samples_fields(reader), set()
    for name in NAMES:
        for where in [[f"{name} {test}"] for test in draws.sample(TESTS, 10)] + [[f"{name} != null", "width > 5"]]:
            mask = np.concatenate([mask_where(shard, where) for shard in reader.each_shard()])
            assert mask.tolist() == [passes(where, fields) for fields in samples], where
            outcomes.add(int(mask.sum()))
    assert len(outcomes) > 8


def numbered(count, start=0):
    draws = random.Random(start)
    for n in range(start, start + count):
        record = {"meta": json.dumps({"n": n, "noise": draws.randbytes(200).hex()}), "source_key": f"secret-{n}"}
        yield {"score": n % 10, "txt": f"caption {n}", "json": record}


@pytest.fixture
def dataset(tmp_path):
    return write_samples(tmp_path / "out", [SCORE, CAPTION], [list(numbered(500, start)) for start in (0, 500)])


WHERE = ["score >= 5", "n < 700", "txt not contains 11"]
CHOSEN = [n % 10 >= 5 and n < 700 and "11" not in str(n) for n in range(1000)]


def served(site, folder):
    site.files |= {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return site.url


def bytes_asked(site):
    spans = [entry.range.removeprefix("bytes=").split("-") for entry in site.hits(INDEX)]
    return [int(stop) - int(start or 0) for start, stop in spans]


def test_remix_keeps_the_same_samples(dataset, tmp_path):
    wdsprep.remix(dataset, tmp_path / "kept", where=WHERE, quiet=True)
    assert np.concatenate(masks_where(Reader.open(dataset), WHERE)).tolist() == CHOSEN
    assert kit.captions(tmp_path / "kept") == [f"caption {n}" for n in np.flatnonzero(CHOSEN)]
    assert np.concatenate(masks_where(Reader.open(tmp_path / "kept"), WHERE)).all()


def test_only_the_needed_parts_of_a_remote_index_are_fetched(dataset, site):
    reader, size = Reader.open(served(site, dataset)), (dataset / INDEX).stat().st_size
    assert len(reader.shard(0).keys) == 500
    (asked,) = bytes_asked(site)
    assert asked < size / 3
    site.log.clear()
    assert np.concatenate(masks_where(reader, WHERE)).tolist() == CHOSEN
    assert sum(bytes_asked(site)) < size / 6
    assert not site.hits(".tar")


@pytest.mark.parametrize("answer", ["the whole file", 416])
def test_a_server_without_ranges_gives_the_same_mask(dataset, site, answer):
    def without_ranges(request, data):
        if data is None or (answer == 416 and request.headers.get("Range")):
            return request.reply(404 if data is None else 416)
        request.serve(data, ranges=False)

    site.every, reader = without_ranges, Reader.open(served(site, dataset))
    assert np.concatenate(masks_where(reader, WHERE)).tolist() == CHOSEN
    assert len(reader.shard(0).keys) == 500
    assert not site.hits(".tar")


@pytest.mark.slow
def test_an_object_store_gives_the_same_mask(dataset, bucket):
    from wdsprep.storage import open_folder

    (dataset / INDEX).write_bytes(b"")
    folder = open_folder(f"{bucket.url}/out")
    for path in dataset.rglob("*.*"):
        folder.write(str(path.relative_to(dataset)), path.read_bytes())
    assert np.concatenate(masks_where(Reader.open(f"{bucket.url}/out"), WHERE)).tolist() == CHOSEN


def test_without_an_index_the_members_are_read_once_for_a_machine(dataset, site, tmp_path):
    url = served(site, forget_indexes(dataset))
    for tars_fetched in (2, 0):
        site.log.clear()
        reader = Reader(open_files(url, tmp_path / "cache", 10**9))
        assert np.concatenate(masks_where(reader, WHERE)).tolist() == CHOSEN
        assert len(site.hits(".tar")) == tars_fetched
        for copy in (tmp_path / "cache").glob("*.shard"):
            copy.unlink()


@pytest.mark.parametrize("damage", ["a value", "another shard's"])
def test_damaged_fields_are_read_from_the_members_and_repaired(dataset, cli, caplog, damage):
    right, other = (dataset / INDEX).read_bytes(), (dataset / layout.index_name("shard-000001.tar")).read_bytes()
    footer = pq.read_metadata(dataset / INDEX)
    chunk = footer.row_group(0).column(footer.schema.names.index("json/meta/n"))
    at = chunk.data_page_offset + chunk.total_compressed_size - 20
    (dataset / INDEX).write_bytes(
        right[:at] + bytes([right[at] ^ 1]) + right[at + 1 :] if damage == "a value" else other
    )
    assert np.concatenate(masks_where(Reader.open(dataset), WHERE)).tolist() == CHOSEN
    assert f"{INDEX} is damaged" in caplog.text
    assert Reader.open(dataset).shard(0).tars[0].has_bad_index()
    cli("verify", dataset, "--repair")
    assert (dataset / INDEX).read_bytes() == right


def test_no_flipped_bit_of_an_index_gives_other_fields(tmp_path):
    record = {"meta": json.dumps({"a": ["x", "y"], "b": True})}
    folder = write_samples(tmp_path / "out", [SCORE], [[{"score": 1, "json": record}, {}]])
    data, sha256 = (folder / INDEX).read_bytes(), Reader.open(folder).shards[0].sha256
    right, refused = dict(IndexedColumns(IndexFile(data), sha256)), 0
    for at in range(0, len(data), 5):
        try:
            changed = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
            assert dict(IndexedColumns(IndexFile(changed), sha256)) == right
        except Mismatch:
            refused += 1
    assert refused > len(data) / 20


def test_an_anonymous_remix_has_no_name_or_metadata_in_its_index(dataset, tmp_path):
    assert "secret-1" in str(pq.read_table(dataset / INDEX).to_pydict())
    wdsprep.remix(dataset, tmp_path / "public", anonymous=True, columns=["score"], quiet=True)
    text = str(pq.read_table(tmp_path / "public" / INDEX).to_pydict())
    assert "score.npy" in text
    assert not [word for word in ("secret", "noise", "caption", "in.tar") if word in text]


def test_a_misspelled_field_is_named(dataset):
    assert why_none(Reader.open(dataset), ["scor > 1"]).startswith("no scor among n, noise, score")


@pytest.mark.parametrize("text", ["txt contains", "txt contains ''", "txt contains a cat", "contains cat"])
def test_a_search_needs_a_field_and_one_text(text):
    with pytest.raises(ValueError, match="contains"):
        parse_condition(text)


def test_pandas_is_not_imported(dataset):
    code = """import sys; from wdsprep.dataset.subsets import Reader, masks_where
reader = Reader.open(sys.argv[1]); reader.shard(0).tars[0].index_file()
masks_where(reader, ['txt == a', 'noise > 1', 'folder contains a', 'class == a']); assert 'pandas' not in sys.modules"""
    subprocess.run([sys.executable, "-c", code, dataset], check=True)
