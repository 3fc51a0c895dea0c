"""The editing pipelines, which are called as a user would call them to edit a picture."""

import inspect
import shlex
from unittest import mock

import kit
import numpy as np
import pipelines
import pytest
import torch
from PIL import Image, ImageOps

import wdsprep
from wdsprep import UsageError

CAPTIONS = ["make it red", "", "把猫换成狗, " * 20 + "好"]
FIELDS = {"image.size": 64, "image.buckets": None, "views.control.file": "source.png", "image.flip": True}


class Reached(Exception):
    pass


def with_token_types(pipeline):
    """Hands the processor's own `mm_token_type_ids` to the text encoder, as transformers 5 documents it."""
    processor, types = pipeline.processor, []
    process = type(processor).__call__

    def noted(self, *arguments, **options):
        inputs = process(self, *arguments, **options)
        types.append(inputs["mm_token_type_ids"])
        return inputs

    processor.__class__ = type("Noting", (type(processor),), {"__call__": noted})
    pipeline.text_encoder.register_forward_pre_hook(
        lambda _, positional, named: (positional, named | {"mm_token_type_ids": types[-1]}), with_kwargs=True
    )


def denoiser_inputs(pipeline, caption, picture):
    """The pipelines would scale the picture to a million pixels. Here they scale it to its own size."""
    module, options = inspect.getmodule(pipeline), {"max_area": 64 * 64, "_auto_resize": False}
    sides = getattr(module, "calculate_dimensions", None)
    if sides:
        options = {"true_cfg_scale": 1.0}

    def small_sides(area, ratio):
        return sides(64 * 64 if area == 1024 * 1024 else area, ratio)

    def stop(**arguments):
        raise Reached(arguments)

    with (
        mock.patch.object(module, "calculate_dimensions", small_sides, create=True),
        mock.patch.object(pipeline.transformer, "forward", stop),
        pytest.raises(Reached) as reached,
    ):
        pipeline(image=picture, prompt=caption, height=64, width=64, num_inference_steps=2, **options)
    return reached.value.args[0]


@pytest.fixture
def source(tmp_path):
    files = {}
    for n, caption in enumerate(CAPTIONS):
        files[f"{n}.target.png"] = kit.saved(kit.picture(n, (64, 64)), "PNG")
        files[f"{n}.source.png"] = kit.saved(kit.picture(n + 10, (64, 64)), "PNG")
        files[f"{n}.txt"] = caption
    return kit.write_files(tmp_path / "in", files)


@pytest.mark.parametrize("family", pipelines.EDITORS)
@pytest.mark.slow
def test_an_editing_pair_is_what_the_pipeline_feeds_its_denoiser(tmp_path, encode, cli, source, family):
    pipeline = pipelines.build(family)
    pipeline.save_pretrained(tmp_path / "pipeline")
    out = encode(source, FIELDS | {"model": tmp_path / "pipeline"}, recipe=None)
    if family != "FLUX.1 Kontext":
        with_token_types(pipeline)
        assert kit.manifest(out)["runtimes"][0]["forms"]["prompt"] == "lean"
    samples = kit.samples(out)
    assert len(samples) == len(CAPTIONS)
    for sample in samples:
        picture = Image.open(source / f"{CAPTIONS.index(sample['txt'])}.source.png")
        for suffix, seen in (("", picture), ("_flip", ImageOps.mirror(picture))):
            given = denoiser_inputs(pipeline, sample["txt"], seen)
            hidden = sample.get(f"prompt_hidden{suffix}", sample["prompt_hidden"])
            assert kit.distance(hidden, given["encoder_hidden_states"][0]) < 1e-3
            control = torch.from_numpy(sample[f"control_latent{suffix}"]).float()
            tokens = torch.nn.functional.pixel_unshuffle(control, 2).flatten(1).T
            assert kit.distance(tokens, given["hidden_states"][0, -len(tokens) :]) < 1e-3
    if family != "FLUX.1 Kontext":
        assert kit.distance(sample["prompt_hidden"], sample["prompt_hidden_flip"]) > 3e-3  # so the picture does matter
    cli("verify", out, "--deep", "--device", "cpu")


def test_the_text_can_come_in_a_second_pass(tmp_path, encode, source):
    model = {"model": pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit")}
    at_once = kit.samples(encode(source, FIELDS | model, recipe=None))
    later = kit.samples(encode(encode(source, FIELDS | model | {"prompt": "none"}, recipe=None), model, recipe=None))
    for ours, exact in zip(later, at_once, strict=True):
        assert ours.keys() == exact.keys()
        assert kit.distance(ours["prompt_hidden_flip"], exact["prompt_hidden_flip"]) < 1e-3


def test_an_encoder_that_sees_a_picture_needs_one(tmp_path, encode, source):
    with pytest.raises(UsageError, match=r"sees the picture that is to be edited.*views\.control\.file"):
        encode(source, {"model": pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit")}, recipe=None)


class TestStatesWithoutRowsAndColumns:
    """Version 0.2.0 stored such states."""

    @pytest.fixture
    def run(self, tmp_path, encode, monkeypatch):
        fields = FIELDS | {"model": pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit"), "image.flip": False}

        def run(sources, as_before=False, **options):
            with monkeypatch.context() as patch:
                if as_before:
                    patch.setattr("wdsprep.encoders.prompt.encoder.IMAGE_POSITIONS", {})
                    patch.setattr("wdsprep.encoders.prompt.pipeline.give_image_tokens_their_places", lambda _: None)
                return encode(sources, fields, recipe=None, **options)

        return run

    @pytest.mark.slow
    def test_they_are_named_never_mixed_and_mended(self, tmp_path, source, run, cli):
        right, wrong = run(source), run(source, as_before=True, out=tmp_path / "it's old")
        assert kit.distance(kit.samples(wrong)[0]["prompt_hidden"], kit.samples(right)[0]["prompt_hidden"]) > 0.01
        assert len(list(wdsprep.Dataset(wrong))) == len(CAPTIONS)
        with pytest.raises(UsageError, match="cannot be mixed.*image_positions"):
            wdsprep.Loader({wrong: 1, right: 1}, batch_size=1)
        assert "image_positions" in cli("remix", wrong, right, "--out", tmp_path / "merged", status=2).err
        assert "image_positions" in cli("encode", wrong, right, "--out", tmp_path / "both", status=2).err
        with pytest.raises(UsageError, match="text states of Qwen-Image-Edit are wrong"):
            run(source, out=wrong)

        before = kit.digests(wrong)
        told = cli("verify", wrong, "--deep", "--repair", "--device", "cpu", status=1).out
        assert "Bad: prompt: the text states of Qwen-Image-Edit are wrong" in told
        assert kit.digests(wrong) == before
        _, *command = shlex.split(told.partition("run: ")[2])
        cli(*command, "--device", "cpu", "--precision", "fp32")
        cli("verify", command[-1])
        for mended, exact in zip(kit.samples(command[-1]), kit.samples(right), strict=True):
            assert kit.distance(mended["prompt_hidden"], exact["prompt_hidden"]) < 1e-3
            assert np.array_equal(mended["latent"], exact["latent"])

    @pytest.mark.slow
    def test_an_unfinished_run_goes_on_after_a_repair(self, tmp_path, source, run, cli):
        sources = [source, kit.write_files(tmp_path / "more", kit.snapshot(source))]
        out = run(sources, as_before=True, part=(0, 2))
        with pytest.raises(UsageError, match="are wrong.*verify .* --repair"):
            run(sources, out=out)
        assert "Units to do again: 1" in cli("verify", out, "--repair", status=1).out
        assert kit.digests(run(sources, out=out)) == kit.digests(run(sources))
        cli("verify", out)

    @pytest.mark.slow
    def test_a_repair_that_cannot_mend_them_deletes_nothing(self, tmp_path, source, run, encode, cli, monkeypatch):
        wrong = run([source, kit.write_files(tmp_path / "more", kit.snapshot(source))], as_before=True)
        with monkeypatch.context() as patch:
            for module in ("deriving.kept", "run.job"):
                patch.setattr(f"wdsprep.{module}.known_faults", lambda _: {})
            copy = encode(wrong, recipe=None, part=(0, 2))
        with pytest.raises(UsageError, match="are wrong.*another --out"):
            encode(wrong, out=copy, recipe=None)
        kit.write(wrong / "shard-000000.tar", b"")
        for out in (copy, wrong):
            before = kit.receipt_times(out)
            assert "another --out" in cli("verify", out, "--repair", status=1).out
            assert kit.receipt_times(out) == before != {}
