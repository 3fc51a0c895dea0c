"""The script, from a dataset to a LoRA that the pipeline loads."""

import re
import shutil
import subprocess
import sys

import batches
import diffusers as df
import families
import kit
import noising
import peft
import pipelines
import pretrained
import pytest
import safetensors.torch
import single_files
import torch
import train_lora
from manual import pages
from PIL import Image
from training_steps import calls_of, denoiser_of

import wdsprep
from wdsprep.recipe.controls import control_names
from wdsprep.recipe.loading import load_recipe

WEIGHTS = "pytorch_lora_weights.safetensors"
WITHOUT_A_LOADER = ("PixArt-Alpha", "PixArt-Sigma", "HunyuanImage", "PRX")  # no `load_lora_weights` that serves them


def weights_in(out):
    return safetensors.torch.load_file(out / WEIGHTS)


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)", printed, re.MULTILINE)]


def load_lora(family, pipeline, out):
    if family not in WITHOUT_A_LOADER:
        pipeline.load_lora_weights(out)
        return
    (code,) = (block.code for block in pages.blocks("lora.md") if "def load_lora" in block.code)
    exec(code, names := {})
    names["load_lora"](pipeline, out)


@torch.no_grad()
def loss_of(pipeline, dataset):
    """Always with the same noise."""
    loader, losses = batches.open_loader(dataset, 4), []
    batch = batches.on_device(next(iter(loader)), loader.manifest, "cpu", torch.float32)
    predict = families.FAMILIES[batches.family_of(loader.manifest)]
    for seed in range(4):
        torch.manual_seed(seed)
        pair = predict(denoiser_of(pipeline), batch, noising.noising_for(pipeline.scheduler))
        losses.append(torch.nn.functional.mse_loss(*pair).item())
    return sum(losses) / len(losses)


@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_trains_in_bf16_and_its_pipeline_loads_the_lora(tmp_path, prepared, train, family):
    flags = ["--steps", 1, "--batch-size", 1 if family == "HiDream" else 2, "--precision", "bf16"]
    train(prepared(family).dataset, tmp_path, *flags)
    pipeline, saved = pipelines.build(family), weights_in(tmp_path)
    load_lora(family, pipeline, tmp_path)
    layers = {name: x for name, x in denoiser_of(pipeline).named_modules() if isinstance(x, peft.tuners.lora.Linear)}
    assert 2 * len(layers) == len(saved)
    prefix = "unet" if hasattr(pipeline, "unet") else "transformer"
    for name, layer in layers.items():
        exact = saved[f"{prefix}.{name}.lora_B.weight"] @ saved[f"{prefix}.{name}.lora_A.weight"]
        torch.testing.assert_close(layer.get_delta_weight(*layer.active_adapters), exact, atol=1e-9, rtol=1e-4)
    learned = [bool(tensor.any()) for name, tensor in saved.items() if "lora_B" in name]
    assert sum(learned) > len(learned) / 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["SDXL", "FLUX.1", "Qwen-Image-Edit", "Z-Image", "Wan"])
def test_the_loss_falls(tmp_path, prepared, train, family):
    dataset, pipeline = prepared(family).dataset, pipelines.build(family)
    printed = train(dataset, tmp_path, "--steps", 60, "--batch-size", 2, "--learning-rate", 0.01, "--print-every", 20)
    before = loss_of(pipeline, dataset)
    pipeline.load_lora_weights(tmp_path)
    first, _, last = losses_in(printed)
    print(f"{family}: printed {first} to {last}, and in the pipeline {before:.4f} to {loss_of(pipeline, dataset):.4f}")
    assert last < first
    assert loss_of(pipeline, dataset) < 0.9 * before


@pytest.fixture
def varied(prepared, encode, tmp_path):
    """With mirror images, moments, two captions, and a mask that is white on the left."""
    sd, mask = prepared("SD 1.5"), Image.new("L", (240, 128))
    mask.paste(255, (0, 0, 120, 128))
    files = {f"{n}-masklabel.png": kit.saved(mask, "PNG") for n in range(4)}
    files |= {f"{n}.txt": f"short {n}\na longer caption {n}" for n in range(4)}
    photos = kit.write_files(tmp_path / "photos", kit.snapshot(sd.photos) | files)
    fields = {"image.flip": True, "vae.latent": "moments", "source.captions": 2}
    fields |= {"views.mask.file": "-masklabel.png", "views.mask.store": "weights"}
    return encode(photos, sd.fields | fields, recipe=None)


@pytest.mark.slow
def test_a_run_that_was_killed_ends_with_the_same_lora(tmp_path, varied, train, monkeypatch):
    flags = ["--steps", 7, "--save-every", 3, "--batch-size", 2, "--caption-dropout", 0.3, "--learning-rate", 0.01]
    train(varied, tmp_path / "whole", *flags)
    save = torch.save

    def dies_in_the_second_checkpoint(state, path):
        if state["step"] == 6:
            path.write_bytes(b"half")
            sys.exit(9)
        save(state, path)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", dies_in_the_second_checkpoint)
        train(varied, tmp_path / "killed", *flags, status=9)
    assert "going on after step 3" in train(varied, tmp_path / "killed", *flags)
    torch.testing.assert_close(weights_in(tmp_path / "killed"), weights_in(tmp_path / "whole"), atol=0, rtol=0)
    assert losses_in(train(varied, tmp_path / "killed", *flags)) == []
    assert "another --out" in train(varied, tmp_path / "killed", *flags, "--rank", 4, status=2)
    assert "batch_size" in train(varied, tmp_path / "killed", *flags, "--batch-size", 1, status=2)


@pytest.mark.slow
def test_the_loss_counts_what_the_mask_shows_in_every_draw(tmp_path, varied, train, monkeypatch):
    seen = []

    def wrong_where_the_mask_is_black(denoiser, batch, add_noise):
        prediction, _ = families.stable_diffusion(denoiser, batch, add_noise)
        target = prediction.detach() + 100
        for row, flipped in enumerate(batch["flipped"]):
            target[row, :, :, slice(5, 12) if flipped else slice(7)] -= 99  # with the cell that the edge blurs into
        seen.append(batch)
        return prediction, target

    monkeypatch.setitem(families.FAMILIES, "SD 1.5", wrong_where_the_mask_is_black)
    (loss,) = losses_in(train(varied, tmp_path / "lora", "--steps", 6, "--batch-size", 4, "--caption-dropout", 0.3))
    assert loss == pytest.approx(0.5, abs=0.01)
    for name in ("flipped", "dropped", "caption_index"):
        assert torch.cat([batch[name] for batch in seen]).unique().numel() == 2


@pytest.mark.slow
@torch.no_grad()
def test_each_size_comes_with_its_own_mask_and_conditioning(tmp_path, prepared, encode):
    sdxl, unet = prepared("SDXL"), pipelines.build("SDXL").unet
    fields = {"image.size": "96x64,192x128", "views.mask.store": "weights"}
    loader, seen = batches.open_loader(encode(sdxl.photos, sdxl.fields | fields, recipe=None), 1), set()
    for batch in loader:
        batch = batches.on_device(batch, loader.manifest, "cpu", torch.float32)
        with calls_of(unet) as calls:
            prediction, _ = families.sdxl(unet, batch, noising.noising_for(df.DDIMScheduler()))
        assert batch["weights"].shape[2:] == prediction.shape[2:]
        seen.add(tuple(calls[0]["time_ids"][0].tolist()))
    assert seen == {(128, 240, 0, 12, 64, 96), (128, 240, 0, 24, 128, 192)}


@pytest.mark.slow
def test_two_processes_train_one_lora_from_a_copy_of_the_examples(tmp_path, prepared, train):
    """This family calls its denoiser once for each sample, which DDP must bear."""
    dataset, out = prepared("Qwen-Image 2.1").dataset, tmp_path / "lora"
    script = shutil.copytree(kit.ROOT / "examples", tmp_path / "mine") / "train_lora.py"
    command = [sys.executable, "-m", "torch.distributed.run", *kit.ranks(2), script, dataset, "--out", out]
    flags = ["--batch-size", "2", "--steps"]
    printed = subprocess.check_output([*command, *flags, "3"], text=True, timeout=240, cwd=tmp_path)
    assert len(losses_in(printed)) == 1
    assert torch.load(out / "checkpoint.pt")["loader"]["epoch"] == 2  # together they take all four samples in a step
    assert "going on after step 3" in train(dataset, out, *flags, 4)


@pytest.mark.slow
def test_each_of_wans_two_denoisers_gets_a_lora_for_its_own_timesteps(tmp_path, prepared, train):
    config = {**pipelines.build("Wan").transformer.config, "_use_default_values": []}
    second = df.WanTransformer3DModel.from_config(config, num_layers=2)
    pipeline = pipelines.build("Wan", transformer_2=second, boundary_ratio=0.875)
    pipeline.save_pretrained(model := tmp_path / "model")
    dataset = prepared("Wan").dataset
    manifest = wdsprep.Dataset(dataset).manifest
    spans = [pretrained.load(manifest, str(model), torch.float32, low).add_noise.span for low in (False, True)]
    assert spans == [(0.875, 1), (0, 0.875)]
    train(dataset, tmp_path / "lora", "--steps", 1, "--model", model, "--low-noise")
    pipeline.load_lora_weights(tmp_path / "lora", load_into_transformer_2=True)
    assert second.blocks[1].attn1.to_q.get_delta_weight("default_0").any()
    assert "has no transformer_2" in train(dataset, tmp_path / "other", "--low-noise", status=2)


@pytest.mark.slow
def test_a_single_file_gives_the_denoiser_and_says_what_it_predicts(tmp_path, prepared, encode):
    sd, tuned = prepared("SD 1.5"), pipelines.build("SD 1.5")
    tuned.unet.conv_in.weight *= 2
    marks = dict.fromkeys(["v_pred", "ztsnr"], torch.ones(0))
    file = single_files.write(tmp_path / "dream.safetensors", single_files.whole_sd_tensors(tuned) | marks)
    dataset = encode(sd.photos, sd.fields | {"model": f"{file}@{sd.model}"}, recipe=None)
    loaded = pretrained.load(wdsprep.Dataset(dataset).manifest, None, torch.float32)
    torch.testing.assert_close(loaded.denoiser.state_dict(), tuned.unet.state_dict())
    assert loaded.add_noise.scheduler.config.prediction_type == "v_prediction"
    assert loaded.add_noise.scheduler.alphas_cumprod[-1] == 0


@pytest.mark.slow
def test_what_cannot_be_trained_gets_one_line(tmp_path, prepared, encode, train):
    sd, out = prepared("SD 1.5"), tmp_path / "lora"
    assert "error: " in train(sd.photos, out, status=2)
    assert "wdsprep encode --model" in train(encode(sd.photos), out, status=2)
    assert "is a FluxPipeline" in train(sd.dataset, out, "--model", prepared("FLUX.1").model, status=2)
    assert "with --model" in train(sd.dataset, out, "--model", tmp_path / "gone", status=2)
    assert "1 or more" in train(sd.dataset, out, "--save-every", 0, status=2)
    edits = prepared("Qwen-Image-Edit").dataset
    assert "prompt.empty_instruction" in train(edits, out, "--caption-dropout", 0.1, status=2)
    assert not out.exists()
    assert "lower --learning-rate" in train(sd.dataset, out, "--learning-rate", 1e30, "--save-every", 5, status=1)
    assert not (out / WEIGHTS).exists()


def test_the_manual_lists_every_flag(capsys):
    with pytest.raises(SystemExit):
        train_lora.main(["--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert set(re.findall(r"`(--[\w-]+)`", pages.section("lora.md", "Flags"))) == flags


VIEWS = {
    "style": {"file": "style.png"},
    "hi": {"size": 128},
    "control10": {"file": "ten.png"},
    "control2": {"file": "two.png"},
    "control2_small": {"file": "two.png", "size": 32},
    "edit_mask": {"file": "edit.png"},
    "loss": {"file": "loss.png", "store": "weights"},
    "control": {"file": "one.png"},
}


@pytest.mark.parametrize(("family", "count"), [("FLUX.2", 4), ("FLUX.1 Kontext", 1), ("FLUX.1", 0)])
def test_the_controls_are_those_that_encode_takes_for_controls(family, count):
    recipe = load_recipe({"views": VIEWS})
    columns = {f"{name}_{view.store}": {} for name, view in recipe.views.items()} | {"latent": {}, "prompt_hidden": {}}
    manifest = {"recipe": recipe.model_dump(mode="json"), "columns": columns, "models": {"prompt": {"family": family}}}
    assert batches.control_columns(manifest) == [f"{name}_latent" for name in control_names(recipe)[:count]]
    assert len(control_names(recipe)) == 4
