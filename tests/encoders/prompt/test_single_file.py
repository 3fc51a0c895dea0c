"""`--model FILE` and `--vae FILE` give what the same weights give in diffusers, and never guess a scale."""

import argparse
import functools
import json
import re
import shutil
from types import SimpleNamespace

import kit
import models
import numpy as np
import pipelines
import pytest
import single_files
import torch
from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS

import wdsprep
from wdsprep import UsageError

CPU = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
KINDS = {"SD 1.5": "v1", "SD 2": "v2", "SDXL": "xl_base", "SD3": "sd3", "FLUX.1": "flux-schnell"}


def build(family):
    if family == "SD 2":
        return pipelines.build("SD 1.5", text_encoder=models.clip_text(hidden_act="gelu"))
    if family == "SDXL":  # diffusers knows it by the tenth layer of its second encoder, and tells the two by width
        return pipelines.build("SDXL", text_encoder_2=models.clip_text(True, 1, num_hidden_layers=10, hidden_size=12))
    return pipelines.build(family)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Gives a family's pipeline, its single file, and a base that has no weights."""

    @functools.cache
    def make(family):
        folder, pipeline = tmp_path_factory.mktemp("shared"), build(family)
        pipeline.save_pretrained(folder / "whole")
        base = shutil.copytree(folder / "whole", folder / "base", ignore=shutil.ignore_patterns("*.safetensors"))
        tensors = single_files.checkpoint_tensors(family, pipeline)
        file = single_files.write(folder / "tuned.safetensors", tensors)
        return SimpleNamespace(pipeline=pipeline, whole=folder / "whole", base=base, tensors=tensors, file=file)

    return make


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 1, 3)


@pytest.fixture
def run(encode, source):
    def with_fields(fields, **options):
        return encode(source, {"image.size": 32, "image.buckets": False} | fields, recipe=None, **options)

    return with_fields


@pytest.fixture
def publish(hub, shared, monkeypatch):
    """Puts a family's base where diffusers looks for the configs of such a file."""

    def put(family):
        base = shared(family).base
        monkeypatch.setitem(
            DIFFUSERS_DEFAULT_PIPELINE_PATHS[KINDS[family]], "pretrained_model_name_or_path", "own/name"
        )
        return hub.commit({str(x.relative_to(base)): x.read_bytes() for x in base.rglob("*") if x.is_file()})

    return put


def without(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


@pytest.mark.parametrize("family", ["SD 1.5", *(pytest.param(x, marks=pytest.mark.slow) for x in ("SD3", "FLUX.1"))])
def test_a_checkpoint_gives_the_bytes_of_its_folder(shared, publish, run, family):
    publish(family)
    model = shared(family)
    assert kit.digests(run({"model": model.file})) == kit.digests(run({"model": model.whole}))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "suffix"), [("SD 2", "ckpt"), ("SDXL", "safetensors")])
def test_half_precision_files_give_what_diffusers_reads_from_them(tmp_path, shared, run, family, suffix):
    model, fields = shared(family), {"prompt.store": "float32"}
    file = single_files.write(tmp_path / f"half.{suffix}", {name: x.half() for name, x in model.tensors.items()})
    theirs = type(model.pipeline).from_single_file(
        str(file), config=str(model.base), unet=model.pipeline.unet, torch_dtype=torch.float32
    )
    theirs.save_pretrained(tmp_path / "theirs")
    ours, exact = run({"model": f"{file}@{model.base}"} | fields), run({"model": tmp_path / "theirs"} | fields)
    assert np.array_equal(kit.stack(ours), kit.stack(exact))
    for sample in kit.samples(ours):
        options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        hidden, *_ = theirs.encode_prompt(sample["txt"], **options)
        assert kit.distance(sample["prompt_hidden"], hidden[0].detach()) < 1e-5


def test_a_lone_vae_is_scaled_as_the_model_that_it_is_for(tmp_path, shared, publish, run):
    model = shared("SDXL")
    file = single_files.write(tmp_path / "vae.safetensors", single_files.vae_tensors(model.pipeline.vae))
    with pytest.raises(UsageError, match=f"SD and SDXL look alike.*--vae {file}@stabilityai/sdxl-vae"):
        run({"vae.model": file})
    publish("SDXL")
    expected = kit.stack(run({"vae.model": model.whole}))
    for fields in (
        {"vae.model": f"{file}@{model.base}/vae"},
        {"vae.model": model.file},
        {"model": model.base, "vae.model": file, "prompt": "none"},
        {"model": model.file, "vae.model": file, "prompt": "none"},
    ):
        assert np.array_equal(kit.stack(run(fields)), expected)


@pytest.mark.slow
def test_parts_that_a_checkpoint_lacks_are_asked_for_and_may_be_files(tmp_path, shared, run):
    model = shared("FLUX.1")
    file = single_files.write(tmp_path / "flux.safetensors", without(model.tensors, ("vae.", "text_encoders.")))
    fields = {"model": f"{file}@{model.base}"}
    for field, tensors, advice in [
        ("vae.model", single_files.vae_tensors(model.pipeline.vae), "holds no VAE; name one with --vae"),
        ("prompt.parts.text_encoder", single_files.clip_tensors(model.pipeline.text_encoder), "parts.text_encoder="),
        ("prompt.parts.text_encoder_2", model.pipeline.text_encoder_2.state_dict(), "parts.text_encoder_2="),
    ]:
        with pytest.raises(UsageError, match=advice):
            run(fields)
        fields[field] = single_files.write(tmp_path / f"{field}.safetensors", tensors)
    assert kit.digests(run(fields)) == kit.digests(run({"model": model.whole}))


@pytest.mark.slow
def test_a_run_keeps_its_file_and_its_configs_through_every_command(tmp_path, shared, publish, hub, run, cli):
    model, first = shared("SDXL"), publish("SDXL")
    file = single_files.write(tmp_path / "tuned.safetensors", model.tensors)
    out, expected = run({"model": file, "limit": 1}), run({"model": model.whole})
    rescaled = json.loads(hub.commits[first]["vae/config.json"]) | {"scaling_factor": 2.0}
    hub.commit(hub.commits[first] | {"vae/config.json": json.dumps(rescaled).encode()})

    single_files.write(file, {name: 2 * tensor for name, tensor in model.tensors.items()})
    with pytest.raises(UsageError, match="another model"):
        run({"model": file}, out=out)
    with pytest.raises(UsageError, match="no longer the model"):
        wdsprep.decode_latents(kit.stack(out), out)

    single_files.write(file, model.tensors)
    assert kit.digests(run({"model": file}, out=out)) == kit.digests(expected)
    assert torch.equal(*(wdsprep.decode_latents(kit.stack(out), dataset) for dataset in (out, expected)))
    cli("verify", out, "--deep", "--device", "cpu")
    cli("preview", out, "--out", tmp_path / "sheet.png", "--device", "cpu")


def _with_a_layer_more(tensors):
    return tensors | {name.replace("layers.2.", "layers.3."): x for name, x in tensors.items() if "layers.2." in name}


def _with_a_block_more(tensors):
    return tensors | {name.replace("block.0.", "block.1."): x for name, x in tensors.items() if "down.0.block" in name}


def _in_eight_bits(tensors):
    return tensors | {name: x.to(torch.float8_e4m3fn) for name, x in tensors.items() if "fc1.weight" in name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: without(x, "first_stage_model.encoder.conv_out"), "has fewer weights than"),
        (lambda x: without(x, "cond_stage_model.transformer.text_model.final"), "lacks 2 of the weights"),
        (_with_a_layer_more, "has more layers than the 3"),
        (_with_a_block_more, "has more weights than"),
        (_in_eight_bits, "is quantised.*--set prompt.parts.text_encoder=MODEL"),
    ],
)
def test_a_file_that_does_not_fit_its_base_is_refused(tmp_path, shared, run, change, message):
    model = shared("SD 1.5")
    file = single_files.write(tmp_path / "odd.safetensors", change(model.tensors))
    with pytest.raises(UsageError, match=message):
        run({"model": f"{file}@{model.base}"})


def test_what_cannot_be_told_or_had_names_its_fix(tmp_path, shared, publish, cli, source, monkeypatch):
    def error(model):
        return cli("encode", source, "--model", model, "--out", tmp_path / "out", *CPU, status=2).err

    old, large = shared("SD 1.5"), shared("SDXL")
    lora = single_files.write(tmp_path / "lora.safetensors", {"lora_unet_a.alpha": torch.ones(1)})
    assert f"--model {lora}@PIPELINE" in error(lora)
    assert re.search(
        "of a StableDiffusionXLPipeline, and .* is a StableDiffusionPipeline", error(f"{large.file}@{old.base}")
    )
    assert "typo.safetensors does not exist" in error("typo.safetensors")
    assert "cannot load the model" in error(kit.write(tmp_path / "cut.safetensors", old.file.read_bytes()[:9000]))
    torch.save({"state_dict": {}, "settings": argparse.Namespace()}, tmp_path / "code.ckpt")
    assert "name a .safetensors file" in error(tmp_path / "code.ckpt")
    publish("SD 2")
    assert "add --size 512 or --size 768" in error(shared("SD 2").file)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert f"{old.file}@FOLDER" in error(old.file)
    assert not (tmp_path / "out").exists()
