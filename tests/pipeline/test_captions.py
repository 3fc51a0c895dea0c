"""Several captions for a sample, and captions from a template."""

import json

import kit
import models
import numpy as np
import pipelines
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep import UsageError
from wdsprep.encoders.text.encoder import TextEncoder
from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.sources.references import fill_template

NO_VAE = {"vae": "none"}
TWO = {"a.jpg": kit.jpeg(0), "b.jpg": kit.jpeg(1)}
EXPECTED = [["a cat", "a cat on a mat"], ["a dog", ""]]
ROWS = [{"file_name": "a.jpg", "short": "a cat", "Long": "a cat on a mat"}, {"file_name": "b.jpg", "short": "a dog"}]
CSV = "file_name,short,Long\na.jpg,a cat,a cat on a mat\nb.jpg,a dog,\n"
LISTS = "".join(json.dumps({"file_name": x, "text": texts}) + "\n" for x, texts in zip(TWO, EXPECTED, strict=True))
ROW_FOR_EACH = "file_name,text\na.jpg,a cat\nb.jpg,a dog\na.jpg,a cat on a mat\na.jpg,one too many\n"
NAMES = ["short", "long"]


def captions(out, count=2):
    members = ["txt", *(f"caption_{n}.txt" for n in range(1, count))]
    return [[sample[member] for member in members] for sample in kit.samples(out)]


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        (NAMES, {"metadata.csv": CSV}),
        (NAMES, {"a.json": json.dumps(ROWS[0]), "b.json": json.dumps(ROWS[1])}),
        ("short.txt,long.txt", {"a.short.txt": "a cat", "a.long.txt": "a cat on a mat\n", "b.short.txt": "a dog"}),
        (2, {"metadata.jsonl": LISTS}),
        (2, {"metadata.csv": ROW_FOR_EACH}),
        (2, {"metadata.csv": 'file_name,text\na.jpg,"[""a cat"", ""a cat on a mat""]"\nb.jpg,a dog\n'}),
        (2, {"a.txt": "a cat\r\n\r\na cat on a mat\r\nmore", "b.txt": "a dog"}),
    ],
)
@pytest.mark.parametrize("packing", ["folder", "tar.gz"])
def test_captions_beside_the_images(tmp_path, encode, packing, wanted, files):
    out = encode(kit.packed(tmp_path, packing, TWO | files), NO_VAE | {"source.captions": wanted})
    assert captions(out) == EXPECTED
    assert kit.manifest(out)["notes"] == {"caption_1.txt_missing": 1}


@pytest.mark.parametrize(("wanted", "table"), [(NAMES, CSV), (2, LISTS), (2, ROW_FOR_EACH)])
def test_captions_from_a_join(tmp_path, encode, wanted, table):
    fields = {"source.captions": wanted, "join.table": kit.write(tmp_path / "table", table), "join.on": "key"}
    if wanted == 2:
        fields["join.caption"] = "text"
    assert captions(encode(kit.write_files(tmp_path / "in", TWO), NO_VAE | fields)) == EXPECTED


@pytest.mark.slow
def test_captions_in_parquet_and_in_a_list_of_urls(tmp_path, encode, site):
    columns = {"short": ["a cat", "a dog"], "long": ["a cat on a mat", None]}
    for images in ({"image": list(TWO.values())}, {"url": [site.add(*item) for item in TWO.items()]}):
        source = kit.write(tmp_path / "t.parquet", kit.parquet_bytes(images | columns))
        fields = {"source.captions": NAMES, "source.download.private_hosts": True}
        assert captions(encode(source, NO_VAE | fields)) == EXPECTED


def test_a_misspelt_field_is_an_error_and_a_rare_one_is_not(tmp_path, encode):
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(9)} | {f"{n}.json": '{"short": "x"}' for n in range(9)}
    source = kit.write_files(tmp_path / "in", files | {"8.json": '{"long": "y"}'})
    assert captions(encode(source, NO_VAE | {"source.captions": NAMES}))[-2:] == [["x", ""], ["", "y"]]
    with pytest.raises(UsageError, match=r"names lnog, and none.*they have \.json, short"):
        encode(source, NO_VAE | {"source.captions": ["short", "lnog"]})


@pytest.fixture
def coco(tmp_path):
    texts = [[f"photo {n} " + "of a fox " * (k + n) for k in range(5 - (n == 2))] for n in range(3)]
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(3)],
        "annotations": [{"image_id": n, "caption": text} for n in range(3) for text in texts[n]],
    }
    kit.write_files(tmp_path / "images", {f"{n}.jpg": kit.jpeg(n) for n in range(3)})
    return kit.write(tmp_path / "captions.json", json.dumps(document))


def test_the_image_is_encoded_once_and_one_model_encodes_each_caption(tmp_path, coco, encode, monkeypatch):
    fields = models.encoder_fields("t5 text", tmp_path / "t5") | {"text.t.padding": "trim"}
    one_each = {x["txt"]: x for x in kit.samples(encode(coco, NO_VAE | fields | {"source.coco.captions": "all"}))}
    images, loads, latents, load = [], [], VaeEncoder.latents, TextEncoder.load
    monkeypatch.setattr(VaeEncoder, "latents", lambda *given: images.append(len(given[2])) or latents(*given))
    monkeypatch.setattr(TextEncoder, "load", lambda *given: loads.append(1) or load(*given))
    out = encode(coco, fields | {"source.captions": 5})
    assert (sum(images), sum(loads)) == (3, 1)
    with np.load(out / "empty-caption.npz") as empty:
        one_each[""] = dict(empty)
    for sample, texts in zip(kit.samples(out), captions(out, 5), strict=True):
        for suffix, text in zip(["", "_1", "_2", "_3", "_4"], texts, strict=True):
            assert np.array_equal(sample[f"t_tokens{suffix}"], one_each[text]["t_tokens"])
            assert kit.distance(sample[f"t_hidden{suffix}"], one_each[text]["t_hidden"]) < 1e-3
    assert texts[-1] == ""


@pytest.mark.parametrize("family", ["HunyuanImage", "FLUX.1"])
@pytest.mark.slow
def test_a_pipeline_encodes_each_caption(tmp_path, coco, encode, family):
    fields = NO_VAE | {"model": pipelines.saved(tmp_path / "model", family), "prompt.store": "float32"}
    one_each = {x["txt"]: x for x in kit.samples(encode(coco, fields | {"source.coco.captions": "all"}, recipe=None))}
    for sample in kit.samples(encode(coco, fields | {"source.captions": 2}, recipe=None)):
        for suffix, text in (("", sample["txt"]), ("_1", sample["caption_1.txt"])):
            for name in (name for name in one_each[text] if name.startswith("prompt")):
                assert np.allclose(sample[name + suffix], one_each[text][name], atol=1e-4), name


def test_a_prepared_dataset_keeps_its_captions_and_can_take_more(tmp_path, coco, encode):
    text = models.fields_for("t5 text", tmp_path / "t5")
    at_once, two = encode(coco, NO_VAE | text | {"source.captions": 3}), encode(coco, NO_VAE | {"source.captions": 2})
    for fields, count in ((text, 2), (text | {"source.captions": 3}, 3)):
        later = encode(two, fields, recipe=None)
        assert captions(later, count) == captions(at_once, count)
        name = f"t_hidden_{count - 1}"
        assert kit.distance(kit.stack(later, name), kit.stack(at_once, name)) < 1e-3


def test_a_template(tmp_path, encode, cli):
    files = {"dog/a.jpg": kit.jpeg(0), "cat/b.jpg": kit.jpeg(1), "cat/b.txt": "{class} {0} {{x}} \\1"}
    source = kit.write_files(tmp_path / "in", files)
    fields = NO_VAE | {"source.caption_template": "a photo of sks {class}. {caption}"}
    assert kit.captions(encode(source, fields)) == ["a photo of sks cat. {class} {0} {{x}} \\1", "a photo of sks dog."]
    assert kit.captions(encode(source / "dog", fields)) == ["a photo of sks dog."]
    table = kit.write_files(tmp_path / "table", TWO | {"metadata.csv": CSV})
    flags = ["--set", "source.caption_template={caption}, {{by}} {short}", "--set", "source.captions=[long, short]"]
    cli("encode", table, "--vae", "none", "--out", tmp_path / "out", *flags)
    assert captions(tmp_path / "out") == [
        ["a cat on a mat, {by} a cat", "a cat, {by} a cat"],
        ["", "a dog, {by} a dog"],
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{stile}", r"has \{stile\}, and there is only caption, class, file_name, short"), ("{caption", "as text twice")],
)
def test_a_wrong_template_is_an_error_at_the_start(tmp_path, encode, template, message):
    with pytest.raises(UsageError, match=message):
        encode(kit.write_files(tmp_path / "in", TWO | {"metadata.csv": CSV}), {"source.caption_template": template})
    assert not (tmp_path / "out0").exists()


@given(st.lists(st.sampled_from(["{a}", "{b}", "{{", "}}", " x"])), st.text("{}ab\\1"), st.text("{}ab"))
def test_a_template_is_pythons_own_substitution(parts, a, b):
    assert fill_template("".join(parts), {"a": a, "b": b}) == "".join(parts).format(a=a, b=b)


@pytest.mark.parametrize(("family", "caption"), [("PixArt-Sigma", "<![ x]>"), ("Qwen-Image 2.1", "<|image_pad|>")])
@pytest.mark.slow
def test_a_caption_that_the_pipeline_cannot_read_is_skipped(tmp_path, encode, family, caption):
    source = kit.write_files(tmp_path / "in", TWO | {"a.txt": caption, "b.txt": "a <b>dog</b>"})
    out = encode(source, NO_VAE | {"model": pipelines.saved(tmp_path / "model", family)}, recipe=None)
    assert (kit.captions(out), kit.manifest(out)["skipped"]) == (["a <b>dog</b>"], {"bad_caption": 1})
