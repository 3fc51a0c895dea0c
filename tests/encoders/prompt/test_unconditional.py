"""Caption dropout gives the input that the pipeline's guidance uses. test_families.py has that for each family."""

import kit
import pipelines
import pytest

import wdsprep
from wdsprep.encoders.prompt.pipeline import TextPipeline


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 2, 2)


def dropped(out):
    return next(iter(wdsprep.Loader(out, 2, caption_dropout=1)))


@pytest.mark.parametrize("zeros", [True, False])
def test_sdxl_gets_zeros_if_its_pipeline_says_so(tmp_path, encode, source, zeros):
    model = pipelines.saved(tmp_path / "model", "SDXL", force_zeros_for_empty_prompt=zeros)
    batch = dropped(encode(source, {"model": model, "vae": "none"}, recipe=None))
    assert [bool(batch[name].any()) for name in ("prompt_hidden", "prompt_pooled")] == [not zeros] * 2


@pytest.mark.parametrize("zeros", [True, False])
def test_so_does_its_text_encoder_in_a_recipe(tmp_path, encode, source, zeros):
    model = pipelines.saved(tmp_path / "model", "SDXL", force_zeros_for_empty_prompt=zeros)
    text = {"text.a.model": model, "text.a.subfolder": "text_encoder", "text.b.model": model / "text_encoder_2"}
    text |= {"text.a.layer": -1, "text.b.layer": -1}
    batch = dropped(encode(source, text | {"vae": "none"}, recipe=None))
    assert [bool(batch[name].any()) for name in ("a_hidden", "b_hidden", "b_pooled")] == [not zeros] * 3


@pytest.mark.slow
def test_verify_mends_the_states_of_an_empty_prompt_in_its_place(tmp_path, encode, cli, source, monkeypatch):
    fields = {"model": pipelines.saved(tmp_path / "model", "SDXL", force_zeros_for_empty_prompt=True), "vae": "none"}
    with monkeypatch.context() as patch:  # as version 0.2.0 stored it
        patch.setattr(TextPipeline, "unconditional", lambda self, count: self([""] * count))
        out = encode(source, fields, recipe=None)
    shards = kit.digests(out)
    assert dropped(out)["prompt_hidden"].any()
    assert "Bad: empty-caption.npz" in cli("verify", out, "--deep", "--repair", "--device", "cpu", status=1).out
    encode(source, fields, out, recipe=None)
    assert not dropped(out)["prompt_hidden"].any()
    assert kit.digests(out) == shards
