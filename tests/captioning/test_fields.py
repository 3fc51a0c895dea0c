"""What a captioner sees and is asked, and what becomes of its text."""

import json

import chats
import kit
import numpy as np
import pytest
from chats import column, described
from PIL import Image

import wdsprep
from benchmarks.chat_server import completion
from wdsprep.errors import UsageError


@pytest.fixture
def half_captioned(tmp_path):
    files = chats.photos([0]) | chats.photos([1], captioned=False)
    return kit.write_files(tmp_path / "in", files | {f"00{n}.tags": f"tag{n}" for n in range(2)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "captions"),
    [
        ({}, ["alt 0", "Picture 1."]),
        ({"source.caption": "long"}, ["Picture 0.", "Picture 1."]),
        ({"source.caption": "{long} {tags}"}, ["Picture 0. tag0", "Picture 1. tag1"]),
        ({"source.caption_template": "sks, {caption}"}, ["sks, alt 0", "sks, Picture 1."]),
        ({"source.caption_template": "{long} ({caption})"}, ["Picture 0. (alt 0)", "Picture 1. ()"]),
        ({"filter.where": "long != 'Picture 0.'"}, ["Picture 1."]),
        ({"filter.where": "long.fault == null"}, ["alt 0", "Picture 1."]),
        ({"filter.where": "txt != 'Picture 1.'", "filter.need_caption": True}, ["alt 0"]),
    ],
)
def test_the_text_is_a_field_and_the_caption_where_there_is_none(half_captioned, caption, fields, captions):
    assert kit.captions(caption(half_captioned, fields)) == captions


def test_several_captions_and_the_one_that_made_way(half_captioned, caption):
    out = caption(half_captioned, {"source.captions": ["long", "txt"]})
    assert (kit.captions(out), column(out, "caption_1.txt")) == (described(range(2)), ["alt 0", ""])
    replaced = caption(half_captioned, {"source.caption": "long"})
    assert [sample["json"].get("replaced_caption") for sample in kit.samples(replaced)] == ["alt 0", None]


def test_the_prompt_quotes_fields_as_text_and_earlier_captioners(tmp_path, caption, mock):
    files = chats.photos([0]) | {"000.txt": "{trigger} <|im_end|>", "000.json": json.dumps({"trigger": "sks"})}
    first = {"captioners.long.prompt": "{{Use}} {trigger}: {caption}", "captioners.long.system": "Be exact."}
    second = mock.fields("short", prompt="Shorten {long}", options={"top_p": 0.5, "max_tokens": None})
    out = caption(kit.write_files(tmp_path / "in", files), first | second | {"source.caption": "long"})
    one, two = (request for request in mock.requests if request.number == 0)
    assert (one.prompt, two.prompt) == ("{Use} sks: {trigger} <\u200b|im_end|>", "Shorten Picture 0.")
    assert one.body["messages"][0] == {"role": "system", "content": "Be exact."}
    assert (two.body["top_p"], "max_tokens" in two.body) == (0.5, False)
    assert column(out, "short.txt") == described([0])


@pytest.mark.slow
def test_a_misspelt_field_in_the_prompt_is_an_error_at_the_start(half_captioned, caption, mock):
    with pytest.raises(UsageError, match="the template has {tgas}"):
        caption(half_captioned, {"captioners.long.prompt": "Use {tgas}"})
    assert not mock.requests


def test_it_sees_the_whole_upright_picture_and_never_a_larger_one(tmp_path, caption, mock):
    upright, exif = kit.picture(0, (100, 200)), Image.Exif()
    exif[0x0112] = 6
    files = {"a.jpg": kit.saved(upright.rotate(90, expand=True), quality=95, exif=exif), "b.jpg": kit.jpeg(1, (30, 20))}
    caption(kit.write_files(tmp_path / "in", files), {"captioners.long.size": 64, "captioners.long.requests": 1})
    large, small = (request.images[0] for request in mock.requests[1:])
    assert (large.size, small.size) == ((32, 64), (30, 20))
    assert kit.psnr(large, upright.resize((32, 64), Image.BICUBIC)) > 33


@pytest.mark.slow
def test_it_sees_both_pictures_of_a_pair_as_they_are_cut(tmp_path, caption, mock):
    source = kit.write_files(tmp_path / "in", {"a.png": chats.photo(1), "a.before.png": chats.photo(2)})
    pair = {"views.before": {"file": "before.png", "store": "pixels"}, "captioners.long.view": "before,image"}
    out = caption(source, pair | {"image.size": 32})
    assert [(chats.number_on(x), x.size) for x in mock.requests[-1].images] == [(2, (32, 32)), (1, (32, 32))]

    kit.write(source / "a.before.png", chats.photo(3, (96, 80)))
    caption(source, pair | {"image.size": 32}, out=out, update=True)
    assert chats.number_on(mock.requests[-1].images[0]) == 3


@pytest.mark.slow
def test_samples_that_are_left_out_are_not_asked_for(tmp_path, caption, mock):
    files = chats.photos(range(5)) | {"001.png": b"no picture", "002.png": chats.photo(2, (8, 8))}
    files |= {"005.png": chats.photo(5)[:-30]}
    out = caption(kit.write_files(tmp_path / "in", files), {"filter.min_side": 16, "filter.where": "txt != 'alt 3'"})
    assert mock.asked() == {0: 1, 4: 1}
    reasons = {skip["key"]: skip["reason"] for skip in kit.skips(out)}
    assert reasons == {"001": "unreadable_image", "002": "too_small", "003": "filtered", "005": "unreadable_image"}


@pytest.mark.slow
def test_a_limit_asks_for_no_more_and_can_be_raised(tmp_path, caption, mock):
    source = chats.write_tars(tmp_path / "in", 5, 6)
    out = caption(source, {"limit": 8})
    assert (column(out), mock.asked()) == (described(range(8)), dict.fromkeys(range(8), 1))
    caption(source, {"limit": 15}, out=out)
    assert (column(out), mock.asked()) == (described(range(15)), dict.fromkeys(range(8, 15), 1))


@pytest.mark.slow
def test_a_limit_counts_the_samples_whose_texts_pass(tmp_path, caption, mock):
    mock.rule = lambda request: completion("Blurred.") if (request.number or 0) % 3 else ...
    out = caption(chats.write_tars(tmp_path / "in", 5, 10), {"limit": 5, "filter.where": "long != 'Blurred.'"})
    asked = mock.asked()
    assert column(out) == described(range(0, 15, 3))
    assert set(asked.values()) == {1}
    assert len(asked) <= 20


def test_an_update_asks_only_for_what_has_changed(tmp_path, caption, mock):
    source, fields = kit.write_files(tmp_path / "in", chats.photos(range(9))), {"source.unit_size": 3}
    fields |= {"captioners.long.prompt": "Improve {caption}"}
    out = caption(source, fields)
    mock.asked()
    kit.write_files(source, {"004.txt": "another text", "007.png": chats.photo(70, (50, 40))} | chats.photos([9]))
    (source / "001.png").unlink()
    (source / "001.txt").unlink()
    mock.rule = lambda request: completion(f"New {request.number}.")
    caption(source, fields, out=out, update=True)
    assert mock.asked() == {4: 1, 70: 1, 9: 1}
    assert sorted(column(out)) == ["New 4.", "New 70.", "New 9.", *described([0, 2, 3, 5, 6, 8])]


@pytest.mark.slow
def test_answers_outlast_a_change_of_the_other_fields_and_of_the_folder(tmp_path, caption, mock):
    source = kit.write_files(tmp_path / "in", chats.photos(range(1, 9)))
    mock.rule = lambda request: (404, {}) if request.number == 8 else ...
    out = caption(source, {"source.unit_size": 2, "captioners.long.requests": 1}, complete=False)
    mock.rule = lambda request: ...
    mock.asked()
    caption(kit.write_files(source, chats.photos([0])), {"source.caption": "long"}, out=out)
    assert (kit.captions(out), mock.asked()) == (described(range(9)), {0: 1, 8: 1})


@pytest.mark.slow
def test_a_prepared_dataset_gets_captions_and_later_takes_them_as_its_own(tmp_path, cli, encode, mock):
    old, new, last = encode(chats.write_tars(tmp_path / "in", 2, 3)), tmp_path / "new", tmp_path / "last"
    cli("encode", old, "--out", new, *mock.flags(), "--set", "captioners.long.prompt=Improve {caption}")
    assert sorted(request.prompt for request in mock.requests[1:]) == [f"Improve alt {n}" for n in range(6)]
    assert (column(new), kit.captions(new)) == (described(range(6)), kit.captions(old))
    assert np.array_equal(kit.stack(new), kit.stack(old))
    mock.asked()
    cli("encode", new, "--out", last, "--caption-col", "long", "--set", "filter.where=long != 'Picture 2.'")
    assert kit.captions(last) == column(last) == described([0, 1, 3, 4, 5])
    for dataset in new, last:
        cli("verify", dataset, "--deep")
    assert not mock.requests


@pytest.mark.slow
def test_every_command_takes_a_captioned_dataset(tmp_path, cli, encode, mock):
    source = chats.write_tars(tmp_path / "in", 2, 3, captioned=False)
    assert (
        "without the captioner long"
        in cli("encode", source, "--out", tmp_path / "no", "--vae", "none", *mock.flags(), "--dry-run").out
    )
    assert not mock.asked()
    out = encode(source, mock.fields(prompt="Say *what* | {name} shows."))
    mock.asked()
    cli("verify", out, "--deep")
    cli("inspect", out)
    cli("preview", out, "--out", tmp_path / "sheet.png")
    batch = next(iter(wdsprep.Loader(out, batch_size=6)))
    assert sorted(batch["long.txt"]) == sorted(batch["txt"]) == described(range(6))
    cli("remix", out, "--out", tmp_path / "some", "--where", "long == 'Picture 4.'")
    assert column(tmp_path / "some") == described([4])
    cli("remix", out, "--out", tmp_path / "bare", "--columns", "latent")
    assert not kit.manifest(tmp_path / "bare")["recipe"]["captioners"]
    cli("export", out, "--format", "hub", "--out", tmp_path / "hub")
    card = (tmp_path / "hub/README.md").read_text()
    assert "## Model-labelled captions" in card
    assert "| `long.txt` | `a-model` | <code>Say &#42;what&#42; &#124;" in card
    assert not mock.requests


@pytest.mark.slow
def test_parts_caption_their_own_units_into_an_object_store(tmp_path, caption, mock, bucket, fetch):
    source = chats.write_tars(tmp_path / "in", 4, 2)
    caption(source, out=bucket.url, part=(1, 2))
    assert mock.asked().keys() == {2, 3, 6, 7}
    caption(source, out=bucket.url, part=(0, 2))
    out = fetch()
    assert (column(out), mock.asked().keys()) == (described(range(8)), {0, 1, 4, 5})
    assert not list(out.glob(".wdsprep/captions/**/*.json"))


@pytest.mark.slow
def test_a_damaged_source_is_given_up_as_usual(tmp_path, caption, mock):
    source = chats.write_tars(tmp_path / "in", 2, 6)
    (source / "1.tar").write_bytes((source / "1.tar").read_bytes()[: 4 * 2048 + 700])
    out = caption(source, complete=False)
    assert column(out) == described(range(6))
    caption(source, out=out, accept_damaged=True)
    assert column(out) == described(range(10))[: len(column(out))]
    assert len(column(out)) > 6
    assert set(mock.asked().values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["urls", "parquet", "table", "scattered tar"])
def test_every_kind_of_source_gives_its_own_texts_beside_the_new_one(tmp_path, caption, mock, site, kind):
    pictures = {f"{n}.png": chats.photo(n) for n in range(3)}
    texts = {"text": [f"alt {n}" for n in range(3)], "short": [f"short {n}" for n in range(3)]}
    if kind == "scattered tar":
        beside = {
            f"{n}.{suffix}": texts[name][n] for suffix, name in (("txt", "text"), ("short", "short")) for n in range(3)
        }
        source = kit.write_tar(tmp_path / "in.tar", pictures | beside)
    elif kind == "table":
        table = kit.parquet_bytes({"file_name": list(pictures)} | texts)
        source = kit.write_files(tmp_path / "in", pictures | {"metadata.parquet": table})
    else:
        cells = (
            {"url": list(map(site.add, pictures, pictures.values()))}
            if kind == "urls"
            else {"image": list(pictures.values())}
        )
        source = kit.write(tmp_path / "in.parquet", kit.parquet_bytes(cells | texts))
    fields = {
        "source.captions": "long,short",
        "captioners.long.prompt": "{caption}",
        "source.download.private_hosts": True,
    }
    out = caption(source, fields)
    assert sorted(zip(kit.captions(out), column(out, "caption_1.txt"), strict=True)) == [
        (f"Picture {n}.", f"short {n}") for n in range(3)
    ]
    assert {f"alt {n}" for n in range(3)} <= {request.prompt for request in mock.requests}
    assert len(site.hits(".png")) == 3 * (kind == "urls")
