"""Sets with several controls of several shapes, against the pipelines that are called with those very files."""

from functools import partial

import editing
import kit
import numpy as np
import pipelines
import pytest
import torch
import training_steps
from PIL import Image, ImageOps

import wdsprep
from wdsprep import UsageError

SIDE = 128
PLUS = "Qwen-Image-Edit Plus"
VIEWS = ("control", "control2", "control3")
# Each sample's caption, and the sizes of its controls. A square one is cut as the target, and no other is.
SAMPLES = [
    ("put the hat on the cat", [(256, 256), (84, 116)]),
    ("把猫换成狗, " * 9 + "好", [(256, 256), (84, 116)]),
    ("make it red", [(SIDE, SIDE)]),
    ("join all three", [(256, 144), (SIDE, SIDE), (100, 68)]),
    ("the second is missing", [(256, 256), None, (100, 68)]),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    files = {}
    for n, (caption, sizes) in enumerate(SAMPLES):
        files |= {f"{n}.target.png": kit.saved(kit.picture(n, (SIDE, SIDE)), "PNG"), f"{n}.txt": caption}
        for view, size in zip(VIEWS, sizes, strict=False):
            if size:  # noise shows any other filter, and any second resize
                pixels = np.array(kit.picture(len(files), size)) // 2
                pixels += np.random.default_rng(len(files)).integers(0, 128, pixels.shape, np.uint8)
                files[f"{n}.{view}.png"] = kit.saved(Image.fromarray(pixels), "PNG")
    return kit.write_files(tmp_path_factory.mktemp("edits"), files)


def fields_for(model, views=VIEWS):
    fields = {"model": model, "image.size": SIDE, "source.image": "target.png"}
    fields |= {f"views.{view}.file": f"{view}.png" for view in views}
    return fields | {f"views.{view}.optional": True for view in views[1:]}


def saved_pipeline(path, family):
    pipeline = pipelines.build(family)
    pipeline.save_pretrained(path)
    if family.startswith("Qwen-Image-Edit"):
        editing.with_token_types(pipeline)
    return pipeline


def controls_of(source, record, views=VIEWS, flipped=False):
    paths = [source / f"{record['source_key'][0]}.{view}.png" for view in views]
    pictures = [Image.open(path) for path in paths if path.exists()]
    return [ImageOps.mirror(picture) for picture in pictures] if flipped else pictures


def calls_for(pipeline, source, batch, views):
    rows = zip(batch["txt"], batch["json"], batch["flipped"], strict=True)
    return [partial(editing.call, pipeline, text, controls_of(source, x, views, flip), SIDE) for text, x, flip in rows]


@pytest.mark.parametrize("family", editing.FAMILIES)
@pytest.mark.slow
@torch.no_grad()
def test_a_loaders_batch_gives_the_pipelines_own_output(tmp_path, encode, cli, source, family):
    pipeline = saved_pipeline(tmp_path / "model", family)
    views = VIEWS[:1] if family in editing.TAKE_ONE else VIEWS
    fields = fields_for(tmp_path / "model", views) | {"image.flip": True}
    out = encode(source, fields | {"prompt.empty_instruction": family.startswith("Qwen")}, recipe=None)
    assert len(kit.samples(out)) == len(SAMPLES)

    loader = wdsprep.Loader(out, 2, every_sample=True, flip=True, caption_dropout=0.4, pad="longest")
    kinds, counts = set(), set()
    for batch in (batch for _ in range(3) for batch in loader):
        training_steps.check(pipeline, loader.manifest, batch, calls_for(pipeline, source, batch, views))
        kinds |= set(zip(batch["flipped"].tolist(), batch["dropped"].tolist(), strict=True))
        counts.add(sum(f"{view}_latent" in batch for view in views))
    assert len(kinds) == 4
    assert counts == set(range(1, len(views) + 1))
    cli("verify", out, "--deep", "--device", "cpu")


def distances_of_text(pipeline, source, out, views=VIEWS):
    """For each sample, and for each of its columns of states."""
    distances = []
    for sample in kit.samples(out):
        captions = {"prompt_hidden": sample["txt"], "prompt_empty_hidden": ""}
        captions["prompt_hidden_1"] = sample.get("caption_1.txt")
        for name in captions.keys() & sample.keys():
            given, _ = editing.first_step(pipeline, captions[name], controls_of(source, sample["json"], views), SIDE)
            distances.append(kit.distance(sample[name], given["encoder_hidden_states"][0]))
    return distances


def test_the_text_encoder_of_edit_plus_sees_every_control(tmp_path, encode, source):
    pipeline = saved_pipeline(tmp_path / "model", PLUS)
    out = encode(source, fields_for(tmp_path / "model") | {"prompt.store": "float32"}, recipe=None)
    distances = distances_of_text(pipeline, source, out)
    assert len(distances) == len(SAMPLES)
    assert max(distances) < 1e-3
    assert kit.manifest(out)["runtimes"][0]["forms"]["prompt"] == "lean"
    with pytest.raises(UsageError, match=r"caption_dropout.*--set prompt\.empty_instruction=true"):
        wdsprep.Loader(out, 1, caption_dropout=0.1)


@pytest.mark.slow
def test_the_text_encoder_sees_the_part_of_a_control_that_is_cut(tmp_path, encode):
    pipeline, control = saved_pipeline(tmp_path / "model", PLUS), kit.picture(1, (600, 400))
    files = {"0.target.png": kit.saved(kit.picture(0, (300, 200)), "PNG"), "0.control.png": kit.saved(control, "PNG")}
    source = kit.write_files(tmp_path / "in", files | {"0.txt": "make it red"})
    out = encode(source, fields_for(tmp_path / "model", VIEWS[:1]) | {"image.buckets": False}, recipe=None)
    given, _ = editing.first_step(pipeline, "make it red", [control.crop((100, 0, 500, 400))], SIDE)
    assert kit.distance(kit.samples(out)[0]["prompt_hidden"], given["encoder_hidden_states"][0]) < 1e-3


@pytest.mark.slow
def test_later_steps_keep_the_text_true_to_the_controls(tmp_path, encode, cli, source):
    pipeline = saved_pipeline(tmp_path / "model", PLUS)
    one = encode(source, fields_for(tmp_path / "model", VIEWS[:1]) | {"views.control.keep": "png"}, recipe=None)
    more = {"views.control2.file": "control2.png", "views.control2.optional": True, "prompt.empty_instruction": True}
    two = encode(one, more, recipe=None)
    assert max(distances_of_text(pipeline, source, two, VIEWS[:2])) < 1e-3

    only_empty = encode(one, {"prompt.empty_instruction": True}, recipe=None)  # the kept crop is too small to serve
    assert max(distances_of_text(pipeline, source, only_empty, VIEWS[:1])) < 1e-3
    wdsprep.Loader({one: 1, only_empty: 1}, 1, columns=["latent", "prompt_hidden"])
    with pytest.raises(UsageError, match="cannot be mixed.*views"):
        wdsprep.Loader({one: 1, two: 1}, 1, columns=["latent", "prompt_hidden"])

    cli("remix", two, "--out", tmp_path / "text", "--columns", "latent,prompt_hidden")
    batch = next(iter(wdsprep.Loader(tmp_path / "text", 1, caption_dropout=1.0)))
    empty = {sample["key"]: sample["prompt_empty_hidden"] for sample in kit.samples(two)}
    assert np.array_equal(batch["prompt_hidden"][0], empty[batch["key"][0]])
    for out in (two, tmp_path / "text"):
        cli("verify", out)


@pytest.mark.slow
def test_several_captions_share_one_empty_instruction(tmp_path, encode, source):
    pipeline = saved_pipeline(tmp_path / "model", PLUS)
    longer = {f"{n}.txt": f"{text}\na longer instruction, number {n}" for n, (text, _) in enumerate(SAMPLES)}
    both = kit.write_files(tmp_path / "in", kit.snapshot(source) | longer)
    fields = {
        "source.captions": 2,
        "prompt.empty_instruction": True,
        "prompt.view": "control,control3",
    }
    out = encode(both, fields_for(tmp_path / "model") | fields, recipe=None)
    distances = distances_of_text(pipeline, source, out, ("control", "control3"))
    assert len(distances) == 3 * len(SAMPLES)
    assert max(distances) < 1e-3

    stored, seen = {sample["key"]: sample for sample in kit.samples(out)}, set()
    loader = wdsprep.Loader(out, 1, caption_weights=[1, 1], caption_dropout=0.4)
    for batch in (batch for _ in range(4) for batch in loader):
        name = "prompt_hidden_1" if batch["caption_index"][0] else "prompt_hidden"
        name = "prompt_empty_hidden" if batch["dropped"][0] else name
        assert np.array_equal(batch["prompt_hidden"][0], stored[batch["key"][0]][name])
        assert "prompt_empty_hidden" not in batch
        seen.add(name)
    assert len(seen) == 3

    for batch in wdsprep.Loader(out, 1, columns=["prompt_hidden", "prompt_empty_hidden"], caption_dropout=1.0):
        assert torch.equal(batch["prompt_hidden"], batch["prompt_empty_hidden"])


@pytest.mark.slow
def test_a_control_that_the_text_encoder_would_scale_again_is_refused(tmp_path, encode, source):
    """Qwen-Image 2.1's denoiser puts a control's latent in the place of its states, so their numbers must agree."""
    fields = fields_for(pipelines.saved(tmp_path / "model", "Qwen-Image 2.1"), VIEWS[:1])
    with pytest.raises(UsageError, match="does not take controls of 32x32 as they are"):
        encode(source, fields | {"image.size": 32}, recipe=None)
