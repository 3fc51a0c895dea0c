"""Changes in place that meet other features, or each other."""

import contextlib
import json
import shutil

import chats
import in_place
import kit
import models
import pytest
from in_place import add

import wdsprep
from wdsprep import UsageError
from wdsprep.dataset.notes import is_about

slow = pytest.mark.slow
TEMPLATE = "source.caption_template"


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return models.encoder_fields("t5 text", tmp_path_factory.mktemp("t5"))["text.t"]


@pytest.fixture
def photos(tmp_path):
    files = {}
    for n in range(4):
        files |= {f"{n}.jpg": kit.jpeg(n), f"{n}.txt": f"caption {n}\n", f"{n}.json": json.dumps({"alt": f"alt {n}"})}
    return kit.write_files(tmp_path / "photos", files)


@pytest.fixture
def table(tmp_path):
    def fields(captions, name="edited.csv"):
        rows = "".join(f'{key},"{text}"\n' for key, text in captions.items())
        return {"join.table": kit.write(tmp_path / name, f"key,txt\n{rows}"), "join.on": "key", "join.caption": "txt"}

    return fields


def update(dataset, fields=None):
    result = wdsprep.prepare([], dataset, update=True, set=fields, **in_place.QUICK)
    assert result.complete, result
    return result.changes


def test_whose_a_note_is():
    assert is_about("t5_cut", ["t5"])
    assert not is_about("t5_xxl_cut", ["t5"])
    assert is_about("long.txt_missing", ["long"])
    assert is_about("text_encoder_2_cut", ["prompt"])
    assert not is_about("text_encoder_cut", ["text"])


@slow
def test_the_count_of_cut_captions_outlives_other_encoders_and_a_correction(encode, photos, t5, table):
    dataset = encode(photos, {"text.t_short": t5, "text.t_short.max_length": 4})
    add(dataset, {"text.t": t5})
    wdsprep.drop(dataset, column="t", quiet=True)
    add(dataset, table({1: "another long caption"}))
    assert kit.manifest(dataset)["notes"] == {"t_short_cut": 4, "corrected_captions": 1}


@slow
@pytest.mark.parametrize(
    ("more", "expected"), [({TEMPLATE: "sks {caption}"}, "sks one"), ({"source.tags.variants": 2}, "one")]
)
def test_a_correction_outlives_later_changes_of_all_captions(encode, photos, t5, table, cli, more, expected):
    dataset = encode(photos, {"text.t": t5})
    add(dataset, table({1: "one"}))
    add(dataset, more)
    cli("verify", dataset, "--deep", "--device", "cpu")
    kit.write_files(photos, {"3.txt": "edited"})
    update(dataset)
    assert kit.captions(dataset)[1] == expected
    assert kit.captions(dataset)[3].endswith("edited")


@slow
def test_a_new_template_never_passes_a_correction_by(encode, photos, table):
    dataset = encode(photos, {TEMPLATE: "old {caption}"})
    add(dataset, table({1: "one"}))
    before = kit.snapshot(dataset)
    with pytest.raises(UsageError, match="give the new source.caption_template to `wdsprep add`"):
        update(dataset, {TEMPLATE: "new {caption}"})
    assert kit.snapshot(dataset) == before
    add(dataset, {TEMPLATE: "new {caption}"})
    assert kit.captions(dataset)[:2] == ["new caption 0", "new one"]
    add(dataset, {TEMPLATE: None})
    assert kit.captions(dataset)[:2] == ["caption 0", "one"]
    assert kit.manifest(dataset)["recipe"]["source"]["caption_template"] is None
    add(dataset, {"source.caption": "alt"})
    assert "corrected_captions" not in kit.manifest(dataset)["notes"]


@slow
def test_a_correction_gets_its_own_tag_variants_beside_a_classifier(tmp_path, encode, photos, t5, table):
    fields = {"text.t": t5, "source.tags.variants": 2} | models.encoder_fields("classifier", tmp_path / "nsfw")
    dataset = encode(photos, fields)
    add(dataset, table({1: "a, b, c, d"}))
    kit.write_files(photos, {"1.txt": "a, b, c, d"})
    in_place.assert_same(in_place.samples(dataset), kit.samples(encode(photos, fields)), but=["json"])


@slow
def test_the_variants_that_an_anonymous_dataset_stores_are_those_that_are_encoded(tmp_path, encode, photos, t5):
    kit.write_files(photos, {f"{n}.txt": f"{n}, a, b, c, d, e" for n in range(4)})
    wdsprep.remix(encode(photos, {"source.tags.variants": 2}), dataset := tmp_path / "anon", anonymous=True, quiet=True)
    add(dataset, {"text.t": t5})
    tokenizer = models.t5_tokenizer()
    for sample in in_place.samples(dataset):
        tokens = tokenizer(sample["caption_1.txt"])["input_ids"][:11]  # the column has no more
        assert sample["t_tokens_1"][: len(tokens)].tolist() == tokens


@slow
def test_no_sample_silently_keeps_its_old_caption(tmp_path, encode, photos, table):
    dataset, edits = encode(photos, models.encoder_fields("clip fit", tmp_path / "clip")), table({1: "one", 2: "two"})
    before = in_place.visible_files(dataset)
    shutil.move(photos / "1.jpg", tmp_path)
    (failure,) = add(dataset, edits, complete=False).failures.values()
    assert "its picture was not found" in failure
    assert in_place.visible_files(dataset) == before
    shutil.move(tmp_path / "1.jpg", photos)
    add(dataset, edits)
    assert kit.captions(dataset) == ["caption 0", "one", "two", "caption 3"]


@slow
def test_a_template_whose_field_one_sample_lacks(encode, photos):
    (photos / "2.json").write_text("{}")
    dataset = encode(photos)
    (failure,) = add(dataset, {TEMPLATE: "{alt}!"}, complete=False).failures.values()
    assert "2 cannot get its new caption, since it is skipped as missing_field" in failure
    add(dataset, {TEMPLATE: "{alt}!"}, accept_damaged=True)
    assert kit.captions(dataset) == ["alt 0!", "alt 1!", "caption 2", "alt 3!"]


@slow
def test_one_correction_among_many_samples(tmp_path, encode, table):
    dataset = encode(kit.write_tars(tmp_path / "tars", 4, 40), {"vae": "none", "measure": True})
    with pytest.raises(UsageError, match="--join-caption"):
        add(dataset, {"join.table": table({})["join.table"]})
    add(dataset, table({"00159": "last"}))
    assert kit.captions(dataset) == [*kit.numbered(range(159)), "last"]


@slow
@pytest.mark.parametrize("side", ["train", "val"])
def test_a_correction_on_one_side_of_a_split(tmp_path, encode, photos, table, side):
    wdsprep.remix(encode(photos), split := tmp_path / "split", split={"val": 1}, quiet=True)
    add(split, table({kit.samples(split / side)[0]["key"]: "corrected"}))
    assert kit.captions(split / side)[0] == "corrected"
    with pytest.raises(UsageError, match="not_in_join"):
        add(split, table({"unknown": "corrected"}))


@slow
def test_a_column_that_only_one_side_has_lost(tmp_path, encode, photos, t5):
    for done, other in (("train", "val"), ("val", "train")):  # as after a kill, or the first of two parts
        wdsprep.remix(encode(photos, {"text.t": t5}), split := tmp_path / done, split={"val": 1}, quiet=True)
        wdsprep.drop(split / done, column="t", quiet=True)
        assert wdsprep.drop(split, column="t", quiet=True).complete
        assert "t_hidden" not in kit.manifest(split / other)["columns"]


@slow
def test_an_update_never_goes_back_to_the_joined_captions(encode, photos, table):
    dataset = encode(photos, table({n: f"joined {n}" for n in range(4)}))
    add(dataset, {"source.caption": "alt"})
    with pytest.raises(UsageError, match="would undo that"):
        update(dataset)
    assert kit.captions(dataset) == [f"alt {n}" for n in range(4)]


@slow
def test_a_captioner_replaces_joined_captions(tmp_path, encode, table):
    photos = kit.write_files(tmp_path / "photos", chats.photos(range(3)))
    joined = table({f"{n:03d}": f"joined {n}" for n in range(4)})
    with contextlib.closing(chats.Mock()) as mock:
        fields = mock.fields(prompt="It says: {caption}") | {"source.caption": "long"}
        dataset = encode(photos, joined)
        add(dataset, fields)
        kit.write_files(photos, chats.photos([3]))
        mock.asked()
        assert update(dataset, {"captioners.long.url": mock.url}) == {"added": 1, "changed": 0, "removed": 0}
        assert mock.asked() == {3: 1}
        in_place.assert_same(in_place.samples(dataset), kit.samples(encode(photos, joined | fields)))
    assert kit.captions(dataset) == chats.described(range(4))
    assert kit.samples(dataset)[0]["json"]["replaced_caption"] == "joined 0"


@slow
def test_a_view_that_is_dropped_and_added_again(encode, photos):
    kit.write_files(photos, {f"{n}-before.jpg": kit.jpeg(20 + n) for n in range(4)})
    dataset = encode(photos, view := {"views.control.file": "-before.jpg"})
    expected = kit.samples(dataset)
    wdsprep.drop(dataset, column="control", quiet=True)
    shutil.copytree(dataset, without := dataset.with_name("without"))
    assert update(without)["added"] == 0

    kit.write_files(photos, {"0-before.jpg": kit.jpeg(50)})
    add(dataset, view)
    kit.write_files(photos, {"0-before.jpg": kit.jpeg(20), "3.txt": "caption 3"})
    update(dataset)
    in_place.assert_same(in_place.samples(dataset), expected)


@slow
def test_a_control_that_is_edited_before_its_caption_is_corrected(tmp_path, encode, photos, table):
    kit.write_files(photos, {f"{n}-before.jpg": kit.jpeg(20 + n) for n in range(4)})
    fields = {"views.control.file": "-before.jpg", "scorers.fit.view": "control"}
    fields["scorers.fit.model"] = str(models.clip_with_processor(tmp_path / "clip"))
    dataset = encode(photos, fields)
    kit.write_files(photos, {"1-before.jpg": kit.jpeg(50)})
    add(dataset, table({1: "one"}))
    kit.write_files(photos, {"1.txt": "one"})
    update(dataset)
    in_place.assert_same(in_place.samples(dataset), kit.samples(encode(photos, fields)))


@slow
def test_a_table_that_is_edited_while_a_change_is_unfinished(encode, photos, table):
    dataset = encode(photos, {"source.unit_size": 2})
    add(dataset, table({0: "old", 2: "old"}), part=(0, 2))
    add(dataset, table({0: "newer", 2: "newer"}))
    assert kit.captions(dataset) == ["newer", "caption 1", "newer", "caption 3"]
