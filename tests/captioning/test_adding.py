"""Captions for a finished dataset, in place."""

import csv

import chats
import kit
import models
import pytest
import transformers as tf
from chats import described

import wdsprep
from benchmarks.chat_server import completion

pytestmark = pytest.mark.slow


def read(out, name):
    dataset = wdsprep.Dataset(out)
    return [dataset[number][name] for number in range(len(dataset))]


@pytest.fixture
def t5(tmp_path):
    path = models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer())
    return {"text.t5": {"model": str(path), "max_length": 16, "padding": "zeros"}}


def test_add_writes_no_old_byte_and_goes_on_after_an_outage(tmp_path, cli, encode, mock):
    out = encode(source := chats.write_tars(tmp_path / "in", 3, 4))
    before, recipe = kit.digests(out), tmp_path / "captioner.yaml"
    recipe.write_text(
        f"captioners: {{long: {{model: a-model, url: '{mock.url}', requests: 1, prompt: 'On {{caption}}'}}}}"
    )
    mock.rule = lambda request: (404, {}) if request.number == 8 else ...
    cli("add", out, "--recipe", recipe, "--workers", 1, status=1)
    assert mock.asked().keys() == set(range(9))
    mock.rule = lambda request: completion("") if request.number == 9 else ...
    cli("add", out, "--recipe", recipe)
    assert mock.asked().keys() == {8, 9, 10, 11}
    assert kit.digests(out) == before
    assert read(out, "long.txt") == [*described(range(9)), "", *described([10, 11])]
    assert read(out, "long.fault.txt")[8:10] == ["", "empty"]
    assert not list(out.rglob("captions/*"))
    cli("export", out, "--format", "table", "--out", tmp_path / "samples.csv")
    with open(tmp_path / "samples.csv", encoding="utf-8-sig") as table:
        assert [(row["long"], row["long.fault"]) for row in csv.DictReader(table)][8:10] == [
            ("Picture 8.", ""),
            ("", "empty"),
        ]
    assert sum(len(x["key"]) for x in wdsprep.Loader(out, batch_size=1, where="long.fault == empty")) == 1
    cli("verify", out, "--deep")

    kit.write_tar(source / "1.tar", chats.photos([4, 5, 6, 20]))
    mock.rule = lambda request: ...
    assert "captioners.long.url=URL" in cli("encode", "--out", out, "--update", status=2).err
    cli("verify", out)  # it is still whole
    cli("encode", "--out", out, "--update", "--set", f"captioners.long.url={mock.url}")
    assert mock.asked() == {20: 1}
    assert read(out, "long.txt")[4:8] == described([4, 5, 6, 20])


@pytest.mark.parametrize("flags", [[], ["--caption-col", "long"]])
def test_add_encodes_the_captions_that_it_has_changed(tmp_path, cli, encode, mock, t5, flags):
    source = kit.write_files(tmp_path / "in", chats.photos([0, 1]) | chats.photos([2], captioned=False))
    out = encode(source, t5)
    cli("add", out, *mock.flags(), *flags, "--precision", "fp32")
    captions = described(range(3)) if flags else ["alt 0", "alt 1", "Picture 2."]
    assert read(out, "txt") == captions
    by_hand = kit.write_files(
        tmp_path / "by-hand", chats.photos(range(3)) | {f"00{n}.txt": x for n, x in enumerate(captions)}
    )
    assert kit.distance(kit.stack(out, "t5_hidden"), kit.stack(encode(by_hand, t5), "t5_hidden")) < 1e-3

    cli("drop", out, "--column", "long")
    assert read(out, "txt") == captions
    kit.write_files(source, chats.photos([3]))
    cli("encode", source, "--out", out, "--update", status=2)  # it could not make such captions any more


def test_a_dataset_without_captions_gains_them(tmp_path, cli, encode, mock, t5):
    out = encode(chats.write_tars(tmp_path / "in", 1, 3, captioned=False))
    before = kit.digests(out)
    cli("add", out, *mock.flags(), "--text", f"t5={t5['text.t5']['model']}")
    assert read(out, "txt") == read(out, "long.txt") == described(range(3))
    assert (len(read(out, "t5_hidden")), kit.digests(out)) == (3, before)


def test_corrections_by_hand_are_all_that_is_encoded(tmp_path, cli, encode, mock, t5, monkeypatch):
    out, table = (
        encode(chats.write_tars(tmp_path / "in", 2, 3, captioned=False), t5 | mock.fields()),
        tmp_path / "a.csv",
    )
    cli("export", out, "--format", "table", "--out", table)
    with open(table, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    rows[4]["long"] = "a red square"
    with open(table, "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in reversed(rows))])
    before, states, encoded, forward = kit.digests(out), kit.stack(out, "t5_hidden"), [], tf.T5EncoderModel.forward

    def counting(self, input_ids, **more):
        encoded.extend(map(tuple, input_ids.tolist()))
        return forward(self, input_ids, **more)

    monkeypatch.setattr(tf.T5EncoderModel, "forward", counting)
    mock.asked()
    cli("add", out, "--join", table, "--join-on", "key", "--join-caption", "long")
    assert read(out, "txt") == [*described(range(4)), "a red square", "Picture 5."]
    assert (read(out, "long.txt"), mock.requests) == (described(range(6)), [])
    assert (kit.stack(out, "t5_hidden") != states).any((1, 2)).tolist() == [False] * 4 + [True, False]
    assert kit.digests(out)["shard-000000.tar"] == before["shard-000000.tar"]
    texts = {models.t5_tokenizer().decode(ids, skip_special_tokens=True) for ids in encoded}
    assert any(text.startswith("a red") for text in texts)
    assert not any("icture" in text for text in texts)


def test_a_new_template_and_a_repair_need_no_server(tmp_path, cli, encode, mock):
    out = encode(chats.write_tars(tmp_path / "in", 2, 3, captioned=False), mock.fields(prompt="On {name}"))
    mock.asked()
    cli("encode", "--out", out, "--update", "--set", "source.caption_template=sks, {caption}")
    assert read(out, "txt") == [f"sks, {text}" for text in described(range(6))]
    shard = out / "shard-000001.tar"
    shard.write_bytes(shard.read_bytes().replace(b"Picture 4", b"Picture 9"))
    cli("verify", out, "--repair", status=1)
    cli("encode", "--out", out, "--update")
    assert (read(out, "long.txt"), mock.requests) == (described(range(6)), [])


def test_a_sample_whose_picture_is_gone_is_counted(tmp_path, cli, encode, mock):
    out = encode(photos := kit.write_files(tmp_path / "in", {f"{n}.jpg": kit.jpeg(n) for n in range(3)}))
    (photos / "1.jpg").unlink()
    mock.rule = lambda request: completion("A photo.")
    said = cli("add", out, "--captioner", "long=a-model", "--set", f"captioners.long.url={mock.url}").out
    assert read(out, "long.txt") == ["A photo.", "", "A photo."]
    assert "1 samples have no text from long" in said
