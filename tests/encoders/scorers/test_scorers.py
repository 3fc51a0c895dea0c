"""Scores are held against the models' own pipelines, which get the original files."""

import json

import kit
import models
import numpy as np
import pytest
import timm
import torch
import transformers as tf
from PIL import Image, ImageOps

import wdsprep
from wdsprep import UsageError
from wdsprep.encoders.scorers.labels import find_class

SIZES = [(90, 40), (48, 48), (36, 100), (64, 50)]
CAPTIONS = ["a cat", "two dogs on a beach at dusk " * 20, "", "wow!!"]


@pytest.fixture
def photos(tmp_path):
    """The first two have colour profiles, and the second is a PNG. The last one is stored lying on its side."""
    turned = Image.Exif()
    turned[274] = 6
    files = {f"{n}.jpg": kit.jpeg(n, size) for n, size in enumerate(SIZES)}
    for n, format in enumerate(("JPEG", "PNG")):
        files[f"{n}.jpg"] = kit.saved(kit.picture(n, SIZES[n]), format, icc_profile=kit.swapped_profile())
    files["3.jpg"] = kit.saved(kit.picture(3, SIZES[3]), exif=turned)
    files |= {f"{n}.txt": text for n, text in enumerate(CAPTIONS)}
    return kit.write_files(tmp_path / "photos", files)


def paths(photos):
    return sorted(map(str, photos.glob("*.jpg")))


def upright(photos):
    return [ImageOps.exif_transpose(Image.open(path)) for path in paths(photos)]


def scores(out, name="s"):
    return [x[name] for x in sorted(kit.samples(out), key=lambda sample: sample["json"]["source_key"])]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def classified(model, photos, label):
    results = tf.pipeline("image-classification", str(model), device="cpu")(paths(photos), top_k=1000)
    return [next(x["score"] for x in result if x["label"] == label) for result in results]


def fitted(model, photos, captions=CAPTIONS):
    pipeline = tf.pipeline("zero-shot-image-classification", str(model), device="cpu")
    pairs = zip(paths(photos), captions, strict=True)
    return [pipeline(path, candidate_labels=[text], hypothesis_template="{}")[0]["score"] for path, text in pairs]


@pytest.fixture
def score(encode, photos):
    return lambda spec, **more: scores(encode(photos, {"vae": "none", "scorers.s": spec} | more))


@pytest.mark.parametrize(
    ("labels", "problem_type", "label"),
    [
        (("normal", "nsfw"), None, "nsfw"),
        pytest.param(("a", "b", "c"), "multi_label_classification", "b", marks=pytest.mark.slow),
        pytest.param(("quality",), "regression", None, marks=pytest.mark.slow),
        pytest.param(("watermark",), None, None, marks=pytest.mark.slow),
    ],
)
def test_a_classifier_gives_what_its_pipeline_gives(tmp_path, photos, score, labels, problem_type, label):
    model = models.classifier(tmp_path / "m", labels, problem_type=problem_type)
    ours = score({"model": str(model), "label": label}, **{"image.crop": "random", "image.draft": True})
    assert_close(ours, classified(model, photos, label or labels[0]))
    assert len(np.unique(ours)) == len(SIZES)


@pytest.mark.slow
@torch.no_grad()
def test_a_classifier_of_timm(tmp_path, photos, score):
    model = models.timm_classifier(tmp_path / "m")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(torch.stack(list(map(transform, upright(photos)))))
    assert_close(score({"model": f"timm:{tmp_path}/m", "label": "watermark"}), logits.softmax(1)[:, 1])
    assert_close(score({"model": f"{tmp_path}/m", "label": 0, "output": "logit"}), logits[:, 0])


@pytest.mark.slow
@torch.no_grad()
def test_clip_gives_the_cosine(tmp_path, photos, score):
    folder = models.clip_with_processor(tmp_path / "m")
    inputs = tf.AutoProcessor.from_pretrained(folder)(
        text=CAPTIONS, images=upright(photos), padding=True, truncation=True, return_tensors="pt"
    )
    result = models.whole_clip()(**inputs)
    assert_close(score(str(folder)), (result.image_embeds * result.text_embeds).sum(1))
    assert_close(score({"model": str(folder), "output": "logit"}), result.logits_per_image.diagonal())


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"init_logit_bias": -1.0}])
@torch.no_grad()
def test_open_clip(tmp_path, photos, score, config):
    import open_clip

    models.open_clip_folder(tmp_path / "m", **config)
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}/m")
    inputs = torch.stack(list(map(transform, upright(photos)))), open_clip.tokenize(CAPTIONS)
    logits = model.eval().get_logits(*inputs)[0].diagonal()
    assert_close(score(f"open_clip:{tmp_path}/m"), logits.sigmoid() if config else logits / model.logit_scale.exp())


@pytest.mark.slow
def test_real_weights_are_within_a_thousandth_of_their_own_pipelines(encode, photos, real):
    vit, siglip = real("google/vit-base-patch16-224"), real("google/siglip-base-patch16-224")
    out = encode(photos, {"vae": "none", "scorers.tabby": vit, "scorers.fit": siglip})
    assert_close(scores(out, "tabby"), classified(vit, photos, "tabby, tabby cat"))
    assert_close(scores(out, "fit"), fitted(siglip, photos))


def test_scores_share_a_decode_and_fix_no_crop(tmp_path, photos, cli, small, monkeypatch):
    import simplejpeg

    log, decode = tmp_path / "decodes", simplejpeg.decode_jpeg

    def counted(data, *arguments, **options):
        with open(log, "a") as file:
            file.write(f"{len(data)}\n")
        return decode(data, *arguments, **options)

    def decodes(*flags):
        log.write_text("")
        cli("encode", photos, *small[2:], "--vae", "none", "--set", "measure=true", *flags)
        return len(log.read_text().split())

    monkeypatch.setattr(simplejpeg, "decode_jpeg", counted)
    model, scored = models.classifier(tmp_path / "m"), tmp_path / "scored"
    flags = "--scorer", f"nsfw={model}", "--scorer", f"normal={model}", "--set", "image.keep=png"
    assert decodes(*flags, "--out", tmp_path / "kept") == decodes("--out", tmp_path / "measured") > 0
    decodes(*flags[:4], "--out", scored)
    nsfw = scores(scored, "nsfw")
    assert_close(np.add(nsfw, scores(scored, "normal")), 1)

    limit = np.sort(nsfw)[1]
    changes = "--size", 48, "--set", "image.flip=true", "--set", f"filter.where=nsfw <= {limit!s}"
    cli("encode", scored, *small, *changes, "--out", tmp_path / "clean")
    (batch,) = wdsprep.Loader(tmp_path / "clean", 2, flip=True)
    assert sorted(batch["nsfw"].tolist()) == sorted(nsfw)[:2]
    assert batch["latent"].shape[2:] == (6, 6)

    again = "--scorer", f"again={model}", "--set", "scorers.again.label=NSFW"  # a kept crop is not the whole picture
    cli("add", tmp_path / "kept", *small[4:], *again)
    assert_close([sample["again"] for sample in wdsprep.Dataset(tmp_path / "kept")], nsfw)


@pytest.mark.slow
def test_each_caption_is_scored_and_new_ones_again(tmp_path, photos, encode, cli):
    for n, text in enumerate(CAPTIONS):
        kit.write(photos / f"{n}.json", json.dumps({"short": text, "long": CAPTIONS[n - 1]}))
    siglip, quality = models.siglip_with_processor(tmp_path / "m"), models.classifier(tmp_path / "q", ["quality"])
    fields = {"vae": "none", "scorers.s": str(siglip), "scorers.q": str(quality)}
    out = encode(photos, fields | {"source.captions": ["short", "long"]})
    assert [name for name, x in kit.manifest(out)["columns"].items() if x["role"] == "score"] == ["s", "s_1", "q"]
    assert_close(scores(out), fitted(siglip, photos))
    assert_close(scores(out, "s_1"), fitted(siglip, photos, np.roll(CAPTIONS, 1).tolist()))
    cli("verify", out, "--deep", "--device", "cpu")
    (batch,) = wdsprep.Loader(out, 4, shuffle=False, caption_weights=[0, 1], caption_dropout=0.5)
    is_second = (batch["caption_index"] == 1) & ~batch["dropped"]
    assert 0 < is_second.sum() < 4
    assert_close(batch["s"], np.where(is_second, scores(out, "s_1"), scores(out)))

    first = encode(photos, fields | {"source.caption": "short"})
    (quality / "model.safetensors").unlink()  # it reads no caption, so it does not run again
    second = encode(first, {"source.caption": "long"}, recipe=None)
    assert_close(scores(second), scores(out, "s_1"))
    assert scores(second, "q") == scores(first, "q")


@pytest.mark.parametrize(
    ("label", "expected"),
    [("Tabby Cat", 0), ("tabby, tabby cat", 0), ("Crane", 3), (2, 2), (1, 4), ("1", 4), (None, 5)],
)
def test_labels(label, expected):
    assert find_class(label, ["tabby, tabby cat", "crane", "crane", "Crane", "1", "nsfw"], "m", "nsfw") == expected


@pytest.mark.parametrize(
    ("label", "message"),
    [("crane", r"1 \(crane\), 2 \(crane\)"), ("taby", "Did you mean 'tabby'"), (3, "no label 3"), (None, "Say which")],
)
def test_a_label_that_names_no_one_class(label, message):
    with pytest.raises(UsageError, match=message):
        find_class(label, ["tabby, tabby cat", "crane", "crane"], "m", "s")


def test_what_cannot_be_scored_is_refused_before_any_unit(tmp_path, photos, cli):
    classifier, clip = models.classifier(tmp_path / "m"), models.siglip_with_processor(tmp_path / "siglip")
    bare = models.EVERY_KIND["dino"][1](tmp_path / "bare")
    blind = models.classifier(tmp_path / "blind")
    (blind / "preprocessor_config.json").unlink()
    for scorer, change, message in [
        (f"s={bare}", "", "is a ViTModel, which gives no score"),
        (f"s={classifier}", "", "its labels are 'normal', 'nsfw'. Say which one to score, with --set scorers.s.label="),
        (f"s={classifier}", "scorers.s.label=gore", "has no label 'gore'"),
        (f"nsfw={classifier}", "scorers.nsfw.output=cosine", "only CLIP and SigLIP give a cosine"),
        (f"nsfw={classifier}", "scorers.nsfw.view=control", "view names control, and the pictures are image"),
        (f"nsfw={classifier}", "filter.where=nsfw < 0.5", "which this run has yet to compute"),
        (f"nsfw={blind}", "", "has no preprocessor_config.json"),
        (f"s={clip}", "scorers.s.label=cat", "has no classes"),
        (f"s={clip}", "scorers.s.output=softmax", "gives no softmax"),
        (f"width={clip}", "", "width is a field of wdsprep's own"),
        ("s=mine.py:Scorer", "", "scorers.NAME.use"),
        ("s", "", "--scorer s: write it as NAME=MODEL"),
    ]:
        flags = ["--vae", "none", "--scorer", scorer, *["--set", change] * bool(change)]
        assert message in cli("encode", photos, "--out", tmp_path / "out", *flags, status=2).err
        assert not list(tmp_path.glob("out/**/*.json"))


PLUGINS = """
import numpy as np
import torch

class Aspect(torch.nn.Module):
    preprocess = staticmethod(lambda picture: np.array(picture.size, np.float32))

    def forward(self, sizes, captions):
        return sizes[:, 0] / sizes[:, 1] + torch.tensor(list(map(len, captions)))

class Red(torch.nn.Module):
    def forward(self, pixels):
        return pixels[:, 0].mean((1, 2))[:, None]

class Uneven(Red):
    preprocess = staticmethod(np.array)

class Bound(Red):
    def preprocess(self, picture):
        return np.zeros(3)

class Vector(torch.nn.Module):
    def forward(self, pixels):
        return pixels.mean((2, 3))

class Dice(torch.nn.Module):
    def forward(self, pixels):
        return 100 * torch.rand(len(pixels))
"""


def test_plugins(tmp_path, photos, encode, score):
    file = kit.write(tmp_path / "mine.py", PLUGINS)
    aspect = {"use": f"{file}:Aspect", "with_caption": True}
    out = encode(photos, {"vae": "none", "scorers.s": aspect, "scorers.red.use": f"{file}:Red"})
    pictures = upright(photos)
    assert_close(scores(out), [x.width / x.height + len(y.strip()) for x, y in zip(pictures, CAPTIONS, strict=True)])
    np.testing.assert_allclose(scores(out, "red"), [np.mean(x.getchannel("R")) / 255 for x in pictures], atol=2e-3)
    for name, message in {
        "Uneven": "one shape",
        "Bound": r"failed in preprocess\(picture\)",
        "Vector": r"shape \[2, 3\]; it must be a tensor of shape \[2\]",
        "Dice": "nothing at random",
    }.items():
        with pytest.raises(UsageError, match=message):
            score({"use": f"{file}:{name}"})


@pytest.mark.slow
def test_a_scorer_a_vision_model_and_a_plugin_see_their_view(tmp_path, encode, cli):
    """Each gives for the view what it gives where that file is the main picture. One sample lacks the view."""
    files = {f"{n}.a.jpg": kit.jpeg(n, (48, 48)) for n in range(3)}
    files |= {f"{n}.b.jpg": kit.jpeg(n + 9, (60, 60)) for n in range(2)}
    source = kit.write_tar(tmp_path / "a.tar", dict(sorted(files.items())))
    entries = {
        "scorers.nsfw": {"model": str(models.classifier(tmp_path / "m"))},
        "vision.v": {"model": models.encoder_fields("dino", tmp_path / "dino")["vision.v"]},
        "custom.c": models.encoder_fields("plug-in", tmp_path / "plugin")["custom.c"],
    }
    view = {"views.b": {"file": "b.jpg", "optional": True}, "source.image": "a.jpg"}
    out = encode(source, view | {path: entry | {"view": "b"} for path, entry in entries.items()})
    plain = encode(source, entries | {"source.image": "b.jpg", "source.samples": "pictures"})
    ours, theirs = ({x["json"]["source_key"][0]: x for x in kit.samples(folder)} for folder in (out, plain))
    assert theirs.keys() == {"0", "1"}
    for name in ("nsfw", "v_patches", "c_features", "c_best"):
        assert name not in ours["2"]
        for key, sample in theirs.items():
            np.testing.assert_allclose(ours[key][name], sample[name], atol=2e-3)
    cli("verify", out, "--deep", "--trust-remote-code", "--device", "cpu")
