"""`source.tags`: shuffled and thinned variants of a caption."""

from collections import Counter

import kit
import models
import pytest

import wdsprep
from wdsprep import UsageError
from wdsprep.recipe.loading import load_recipe
from wdsprep.sources.tags import TagSpec

TAGS = ["sks", "red scarf", "snow", "night", "1girl", "(lantern:1.2)"]
CAPTION = ", ".join(TAGS)
TAGGED = {"vae": "none", "source.tags": {"variants": 3, "dropout": 0.2}}


def variants(seeds, caption=CAPTION, **fields):
    return [x.split(", ") for seed in seeds for x in TagSpec(**fields).further_variants(caption, (0, seed))]


def photos(folder, numbers):
    return kit.write_files(
        folder, {f"{n}.{x}": y for n in numbers for x, y in (("jpg", kit.jpeg(n)), ("txt", CAPTION))}
    )


def captions(out):
    return {x["json"]["source_key"]: [x[name] for name in x if name.endswith("txt")] for x in kit.samples(out)}


def test_the_first_tags_stay_and_the_others_take_every_place():
    found = variants(range(200), keep=2)
    assert all(tags[:2] == TAGS[:2] and sorted(tags) == sorted(TAGS) for tags in found)
    counts = Counter(map(tuple, found))
    assert len(counts) == 24
    assert max(counts.values()) < 2 * len(found) / 24


def test_each_other_tag_is_dropped_by_chance():
    found = variants(range(300), dropout=0.3)
    shares = {tag: sum(tag in tags for tags in found) / len(found) for tag in TAGS}
    assert shares == {"sks": 1} | dict.fromkeys(TAGS[1:], pytest.approx(0.7, abs=0.05))


@pytest.mark.parametrize(
    ("caption", "fields", "expected"),
    [
        ("a,, b ,\n", {"keep": 5}, {"a, b"}),
        ("A cat on a mat.", {"dropout": 1}, {"A cat on a mat."}),
        ("a, b", {"keep": 0, "dropout": 1}, {"a", "b"}),
        ("", {"keep": 0}, {""}),
    ],
)
def test_odd_captions(caption, fields, expected):
    assert {", ".join(tags) for tags in variants(range(5), caption, **fields)} == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tags": {"variants": 1}}, "variants"),
        ({"tags": {"variants": 64}, "captions": 2}, "up to 64 captions"),
        ({"tags": {"dropout": 10}}, "dropout"),
        ({"tags": True, "store_captions": False}, "needs store_captions"),
    ],
)
def test_bad_settings(fields, message):
    with pytest.raises(UsageError, match=message):
        load_recipe({"source": fields})


def test_a_sample_keeps_its_variants_and_the_loader_draws_them(tmp_path, encode):
    folder = photos(tmp_path / "in", range(1, 5))
    out = encode(folder, TAGGED)
    before = captions(out)
    assert {own[0] for own in before.values()} == {CAPTION}
    assert len({text for own in before.values() for text in own[1:]}) > 5

    encode(photos(folder, [0]), TAGGED, out=out, update=True)
    assert captions(out).items() > before.items()

    loader = wdsprep.Loader(out, batch_size=5)
    seen = {text for _ in range(25) for batch in loader for text in batch["txt"]}
    assert seen == {text for own in captions(out).values() for text in own}
    assert "caption_index" not in next(iter(wdsprep.Loader(out, batch_size=5, columns=["txt", "caption_1.txt"])))


@pytest.mark.slow
def test_with_a_template_and_a_second_caption(tmp_path, encode):
    files = {
        "a.jpg": kit.jpeg(0),
        "b.jpg": kit.jpeg(1),
        "metadata.csv": 'file_name,x,y\na.jpg,"p, q","So, so"\nb.jpg,r,',
    }
    fields = {"vae": "none", "source.captions": "x,y", "source.caption_template": "sks, {caption}"}
    out = encode(kit.write_files(tmp_path / "in", files), fields | {"source.tags": {"variants": 2, "dropout": 1}})
    assert list(captions(out).values()) == [["sks, p, q", "sks, So, so", "sks"], ["sks, r", "", "sks"]]
    loader = wdsprep.Loader(out, batch_size=2)
    assert {number for _ in range(9) for batch in loader for number in batch["caption_index"].tolist()} == {0, 2}


@pytest.mark.slow
def test_variants_stay_with_their_encodings_in_later_datasets(tmp_path, encode, vae_path, cli):
    text = {
        "text.t5": {
            "model": str(models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer())),
            "outputs": ["tokens"],
        }
    }
    folder = photos(tmp_path / "in", range(3))

    def later(source, fields):
        return encode(source, fields, recipe=None)

    def stored(out):
        names = ["txt", "caption_1.txt", "caption_2.txt", "t5_tokens", "t5_tokens_1", "t5_tokens_2"]
        return {x["key"]: [list(x[name]) for name in names if name in x] for x in wdsprep.Dataset(out)}

    direct, plain = encode(folder, TAGGED | text), encode(folder, {"vae": "none"} | text)
    cli("verify", direct, "--deep")
    assert stored(later(plain, {"source.tags": TAGGED["source.tags"]})) == stored(direct)
    assert stored(later(direct, {"source.tags": "none"})) == stored(plain)

    wdsprep.add(plain, set={"source.tags": TAGGED["source.tags"]}, device="cpu", quiet=True)
    assert stored(plain) == stored(direct)
    photos(folder, [3])
    encode(folder, TAGGED | text, out=plain, update=True)
    assert stored(plain) == stored(encode(folder, TAGGED | text))
    cli("verify", plain, "--deep")

    # The merge has one recipe, and half of its variants came from another seed.
    other = encode(photos(tmp_path / "more", [7, 8]), TAGGED | text | {"seed": 1})
    assert stored(other) != stored(encode(tmp_path / "more", TAGGED | text))
    wdsprep.remix([direct, other], tmp_path / "merged", quiet=True)
    assert stored(later(tmp_path / "merged", {"measure": True})) == stored(direct) | stored(other)


def test_a_set_without_captions_is_refused(tmp_path, encode):
    with pytest.raises(UsageError, match=r"found no captions for source\.tags"):
        encode(kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0)}), TAGGED)
