"""`image.upscale: false`."""

import kit
import numpy as np
import pipelines
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import wdsprep
from wdsprep import UsageError
from wdsprep.errors import Rejected
from wdsprep.media.images.geometry import choose_crop
from wdsprep.media.images.spec import ImageSpec
from wdsprep.recipe.loading import load_recipe

LISTED = {"buckets": ["1024x1024", "1216x832", "512x512", "640x384"]}


@pytest.mark.parametrize(
    ("fields", "source", "expected"),
    [
        ({}, (800, 600), (768, 576)),
        ({}, (4000, 3000), (1152, 896)),
        ({}, (1100, 1000), (1088, 960)),
        ({}, (4000, 400), (1536, 384)),
        ({}, (63, 2000), None),
        ({"as_is": ["40x40"]}, (40, 40), (40, 40)),
        (LISTED, (1200, 800), (640, 384)),
        (LISTED, (1500, 1000), (1216, 832)),
        (LISTED, (500, 500), None),
        ({"buckets": False}, (2000, 1024), (1024, 1024)),
        ({"buckets": False}, (2000, 1023), None),
    ],
)
def test_the_size_of_a_photo(fields, source, expected):
    spec = ImageSpec(size=1024, upscale=False, **fields)
    if expected:
        assert spec.output_size(source) == expected
    else:
        with pytest.raises(Rejected, match="upscale is false"):
            spec.output_size(source)


@given(
    source=st.tuples(st.integers(32, 1500), st.integers(32, 1500)),
    crop=st.sampled_from(["center", "resize-center", "random", "stretch", "adm"]),
    max_aspect=st.sampled_from([1, 1.5, 4]),
)
def test_nothing_is_enlarged_and_large_photos_are_as_usual(source, crop, max_aspect):
    fields = {"size": 500, "crop": crop, "buckets": {"step": 32, "max_aspect": max_aspect}}
    spec, usual = ImageSpec(upscale=False, **fields), choose_crop(ImageSpec(**fields), source)
    cut = choose_crop(spec, source)
    assert max(cut.scale) <= 1
    assert cut.size in spec.sizes
    assert max(cut.size) / min(cut.size) <= max_aspect
    assume(max(usual.scale) <= 1)
    assert cut == usual


def test_a_pipelines_own_rule_enlarges():
    with pytest.raises(UsageError, match="crop qwen enlarges"):
        load_recipe({"image": {"upscale": False, "crop": "qwen"}})
    recipe = load_recipe({"image": {"upscale": False}, "views": {"control": {"file": "a.png", "crop": "qwen"}}})
    control = recipe.all_views()["control"]
    assert (control.spec.output_size((130, 70)), control.if_unaligned.output_size((50, 50))) == ((128, 64), (256, 256))


@pytest.mark.slow
def test_a_job(tmp_path, encode, cli):
    sizes = {"large": (200, 200), "small": (48, 32), "tiny": (12, 40)}
    files = {f"{name}.png": kit.saved(kit.picture(0, size), "PNG") for name, size in sizes.items()}
    fields = {"model": pipelines.saved(tmp_path / "model", "FLUX.1"), "image.size": 64, "image.upscale": False}
    fields |= {"image.keep": True, "image.buckets.step": 16, "prompt": "none"}
    out = encode(kit.write_files(tmp_path / "in", files), fields, recipe=None)
    large, small = kit.samples(out)
    assert large["png"].shape == (64, 64, 3)
    assert np.array_equal(small["png"], kit.picture(0, sizes["small"]))
    assert [skip["reason"] for skip in kit.skips(out)] == ["too_small"]
    assert len({batch["latent"].shape for batch in wdsprep.Loader(out, batch_size=1)}) == 2
    cli("verify", out, "--deep")
