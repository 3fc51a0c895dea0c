"""What a job of an editing pipeline needs, and what becomes of the datasets of earlier releases."""

import shlex

import kit
import numpy as np
import pipelines
import pytest

import wdsprep
from wdsprep import UsageError

CAPTIONS = ["make it red", "", "把猫换成狗, " * 20 + "好"]
FIELDS = {"image.size": 64, "image.buckets": None, "views.control.file": "source.png", "image.flip": True}


@pytest.fixture
def source(tmp_path):
    files = {}
    for n, caption in enumerate(CAPTIONS):
        files[f"{n}.target.png"] = kit.saved(kit.picture(n, (64, 64)), "PNG")
        files[f"{n}.source.png"] = kit.saved(kit.picture(n + 10, (64, 64)), "PNG")
        files[f"{n}.txt"] = caption
    return kit.write_files(tmp_path / "in", files)


@pytest.mark.slow
def test_the_text_can_come_in_a_second_pass(tmp_path, encode, source):
    model = {"model": pipelines.saved(tmp_path / "pipeline", "Qwen-Image-Edit")}
    at_once = kit.samples(encode(source, FIELDS | model, recipe=None))
    later = kit.samples(encode(encode(source, FIELDS | model | {"prompt": "none"}, recipe=None), model, recipe=None))
    for ours, exact in zip(later, at_once, strict=True):
        assert ours.keys() == exact.keys()
        assert kit.distance(ours["prompt_hidden_flip"], exact["prompt_hidden_flip"]) < 1e-3


@pytest.mark.parametrize("family", ["FLUX.1 Kontext", "Qwen-Image-Edit"])
def test_an_editing_pipeline_never_runs_without_a_control(tmp_path, cli, family):
    photos = kit.write_files(tmp_path / "photos", {"0.jpg": kit.jpeg(0), "0.txt": "a cat"})
    command = ["encode", photos, "--model", pipelines.saved(tmp_path / "model", family), "--out", tmp_path / "out"]
    for flags in ([], ["--dry-run"], ["--set", "prompt=none"]):
        assert "--set views.control.file=" in cli(*command, *flags, "--size", 64, "--device", "cpu", status=2).err
    assert not list(tmp_path.glob("out/*.tar"))


@pytest.mark.slow
def test_a_kontext_dataset_without_a_control_can_still_be_used(tmp_path, encode, cli, monkeypatch):
    """Version 0.2.0 made such datasets."""
    photos = kit.write_files(tmp_path / "photos", {"0.jpg": kit.jpeg(0), "0.txt": "a cat"})
    fields = {"model": pipelines.saved(tmp_path / "model", "FLUX.1 Kontext"), "image.size": 64}
    with monkeypatch.context() as patch:
        patch.setattr("wdsprep.recipe.controls.lacks_control", lambda _: False)
        out = encode(photos, fields, recipe=None)
    encode(photos, fields, recipe=None, out=out)
    cli("verify", out, "--deep", "--device", "cpu")
    assert len(list(wdsprep.Loader(encode(out, {"measure": True}, recipe=None), 1))) == 1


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
