"""What lets text encoders of billions of parameters run: no second copy, batches of their own, and two passes."""

import dataclasses
import re
import shlex

import kit
import numpy as np
import pipelines
import pytest
import rehearsal
import torch
import transformers

from wdsprep import UsageError
from wdsprep.encoders.distance import column_distances, distances
from wdsprep.encoders.forms import LIBRARY
from wdsprep.encoders.prompt.encoder import PromptEncoder
from wdsprep.encoders.prompt.pipeline import TextPipeline
from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.recipe.loading import load_recipe
from wdsprep.run.device import hardware
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.reference import compute_references
from wdsprep.run.options import Options

CPU = ["--device", "cpu", "--precision", "fp32", "--threads", 1]


def in_half(path, family, dtype=torch.bfloat16):
    """Saves the text encoders in half precision. Returns the pipeline with those very weights in fp32."""
    exact, stored = pipelines.build(family), pipelines.build(family)
    stored.text_encoder.to(dtype)
    stored.save_pretrained(path, max_shard_size="1MB")
    exact.text_encoder.load_state_dict(stored.text_encoder.state_dict())
    return exact


def bound(model):
    (encoder,) = load_recipe({"model": str(model), "vae": "none"}).bind()
    return encoder


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("Lumina 2", torch.bfloat16), ("FLUX.2", torch.bfloat16), ("Wan", torch.float16), ("SD 1.5", torch.float16)],
)
@torch.inference_mode()
def test_fp32_needs_no_wide_copy_of_a_half_precision_model(tmp_path, family, dtype):
    exact = in_half(tmp_path, family, dtype)
    net = bound(tmp_path).load(torch.device("cpu"), torch.float32)
    matrices = [x for name, x in net.named_parameters() if re.search(r"(proj|fc\d|\.[qkvo]|\.wi\w*)\..*weight", name)]
    assert {x.dtype for x in matrices} == {dtype}
    arguments = ["cpu", 1, False] if family == "SD 1.5" else []
    options = {"max_sequence_length": 512} if family == "Wan" else {}
    ours = net(["a red fox"])
    length = int(ours["prompt_mask"].sum()) if "prompt_mask" in ours else None
    expected = exact.encode_prompt("a red fox", *arguments, **options)[0]
    assert kit.distance(ours["prompt_hidden"][:, :length], expected[:, :length]) < 1e-5


def test_only_what_a_prompt_needs_is_kept(tmp_path):
    pipelines.saved(tmp_path, "FLUX.2")
    names = [name for name, _ in bound(tmp_path).load(torch.device("cpu"), torch.float32).named_parameters()]
    assert max(int(x) for name in names for x in re.findall(r"layers\.(\d+)", name)) == 30  # of 33
    assert [name for name in names if "language_model" not in name] == []


def test_weights_go_straight_to_the_device(tmp_path, monkeypatch):
    in_half(tmp_path, "Z-Image")
    encoder = bound(tmp_path)
    monkeypatch.setattr(torch.nn.Module, "_apply", lambda *_, **__: pytest.fail("a module was moved or cast"))
    net = encoder.load(torch.device("meta"), torch.bfloat16)
    assert {(x.device.type, x.dtype) for x in net.parameters()} == {("meta", torch.bfloat16)}


def test_a_bf16_model_runs_in_bf16_and_text_has_its_own_batch_size(tmp_path, encode, monkeypatch):
    exact, calls = in_half(tmp_path / "model", "Z-Image"), {"latent": set(), "prompt": set()}
    rehearsal.take_the_gpus_path(monkeypatch, forms_of="cpu")
    monkeypatch.setattr(hardware, "BASE_AREA", 8 * 8)  # so that 32 px count as 1024 px do on a GPU
    for kind in (VaeEncoder, PromptEncoder):

        def counted(self, net, tensors, original=kind.encode):
            calls[self.name].add(len(next(iter(tensors.values()))))
            return original(self, net, tensors)

        monkeypatch.setattr(kind, "encode", counted)
    fields = {"model": tmp_path / "model", "image.size": 32, "image.buckets": False}
    out = encode(kit.write_tars(tmp_path / "in", 1, 32), fields, recipe=None, precision="auto", workers=1)
    assert (max(calls["latent"]), max(calls["prompt"])) == (4, 32)
    assert kit.manifest(out)["runtimes"][0]["precisions"] == {"latent": "fp16", "prompt": "bf16"}
    for sample in kit.samples(out):
        assert kit.distance(sample["prompt_hidden"], exact.encode_prompt([sample["txt"]])[0][0]) < 0.05


@pytest.mark.slow
def test_a_batch_that_is_split_or_redone_keeps_each_captions_length(tmp_path, encode, monkeypatch):
    model, forward = pipelines.saved(tmp_path / "model", "ERNIE-Image"), TextPipeline.forward
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(7)} | {f"{n}.txt": b"a fox " * (n + 1) for n in range(7)}
    kit.write_files(tmp_path / "in", files)
    fields = {"model": model, "vae": "none"}
    expected = kit.samples(encode(tmp_path / "in", fields, recipe=None))

    def troubled(self, captions, pictures=None):
        if len(captions) > 4:
            raise torch.OutOfMemoryError("out of memory")
        outputs = forward(self, captions)
        if outputs["prompt_hidden"].dtype == torch.bfloat16 and "a fox " * 3 + "a fox" in captions:
            outputs["prompt_hidden"][captions.index("a fox " * 3 + "a fox"), 0] = torch.nan
        return outputs

    monkeypatch.setattr(TextPipeline, "forward", troubled)
    out = encode(tmp_path / "in", fields, recipe=None, precision="bf16")
    assert kit.manifest(out)["notes"] == {"prompt_widened": 1}
    for ours, exact in zip(kit.samples(out), expected, strict=True):
        assert kit.distance(ours["prompt_hidden"], exact["prompt_hidden"]) < 0.05
        assert np.array_equal(ours["prompt_mask"], exact["prompt_mask"])


def test_a_model_that_fits_in_no_precision_is_refused_before_it_is_loaded(tmp_path, monkeypatch):
    encoder = bound(pipelines.saved(tmp_path, "Z-Image"))
    small_card = dataclasses.replace(Hardware.detect(Options(device="cpu")), memory=encoder.weight_bytes - 1)
    monkeypatch.setattr(PromptEncoder, "load", lambda *_: pytest.fail("it was loaded"))
    with pytest.raises(UsageError, match="MB of weights of prompt"):
        compute_references(encoder, small_card, [])


@pytest.mark.slow
def test_models_that_do_not_fit_together_get_two_commands_that_work(tmp_path, cli, monkeypatch):
    model, source = pipelines.saved(tmp_path / "my model", "Qwen-Image"), kit.write_tars(tmp_path / "it's in", 2, 3)
    t5 = pipelines.saved(tmp_path / "wan", "Wan")
    flags = ["--model", model, "--size", 32, "--limit", 5, "--text", f"t5={t5}", "--set", "image.crop=random"]
    flags += ["--set", "prompt.options.max_sequence_length=40", "--set", "seed=3", "--set", "vae.latent=moments", *CPU]
    monkeypatch.setattr(VaeEncoder, "forms", [LIBRARY])
    cli("encode", source, "--out", tmp_path / "at once", *flags)

    loaded = []
    for kind in (VaeEncoder, PromptEncoder):

        def load(self, device, dtype, original=kind.load):
            loaded.append(self.name)
            if len(set(loaded)) > 1:
                raise torch.OutOfMemoryError("out of memory")
            return original(self, device, dtype)

        monkeypatch.setattr(kind, "load", load)
    error = cli("encode", source, "--out", tmp_path / "out", *flags, status=2).err
    for command in re.search(r"First: wdsprep (.*) ; then: wdsprep (.*)", error).groups():
        loaded.clear()
        cli(*shlex.split(command), *CPU)
    assert set(loaded) == {"prompt"}
    for ours, exact in zip(kit.samples(tmp_path / "out"), kit.samples(tmp_path / "at once"), strict=True):
        assert ours.keys() == exact.keys()
        assert np.array_equal(ours["latent"], exact["latent"])
        assert max(kit.distance(ours[name], exact[name]) for name in ("prompt_hidden", "t5_hidden")) < 1e-3


@pytest.mark.parametrize("family", ["FLUX.1", "Qwen-Image"])
@pytest.mark.slow
def test_a_dry_run_gives_the_bytes(tmp_path, cli, family):
    model, source = pipelines.saved(tmp_path / "model", family), tmp_path / "in"
    kit.write_files(source, kit.pairs(range(10, 50)))
    command = ["encode", source, "--model", model, "--size", 64, "--out", tmp_path / "out", *CPU]
    told = [cli(*command, "--dry-run").out, cli(*command).err]
    stored = sum(shard["bytes"] for shard in kit.manifest(tmp_path / "out")["shards"])
    for text in told:
        samples, each, total = re.search(r"About (\d+) samples of ([\d.]+) kB: ([\d.]+ [kM])B", text).groups()
        total = float(total.replace(" k", "e3").replace(" M", "e6"))
        assert (int(samples), float(each) * 40e3, total) == pytest.approx((40, stored, stored), rel=0.05)


def test_an_error_is_not_hidden_by_a_large_first_token(tmp_path):
    hidden, _ = bound(pipelines.saved(tmp_path, "Z-Image")).columns()
    exact = torch.randn(2, 9, 24, generator=torch.manual_seed(0))
    exact[:, 0] *= 1000
    exact[1, 5:] = 0
    ours = exact.clone()
    ours[:, 1:] *= 1.5
    assert distances(ours, exact).max() < 0.01
    assert column_distances(hidden, ours, exact).tolist() == pytest.approx([0.5 * 8 / 9, 0.5 * 4 / 5])


def test_a_t5_as_transformers_saves_it_in_fp16_gets_no_wide_copy(tmp_path):
    model = pipelines.saved(tmp_path / "model", "PixArt-Sigma")
    half = transformers.T5EncoderModel.from_pretrained(model / "text_encoder", dtype=torch.float16)
    half.save_pretrained(model / "text_encoder")
    net = bound(model).load(torch.device("cpu"), torch.float32)
    assert {x.dtype for name, x in net.named_parameters() if ".q." in name} == {torch.float16}
    wo = [[x for name, x in each.named_parameters() if ".wo." in name] for each in (net, half)]
    assert all(map(torch.equal, *wo))


@pytest.mark.slow
def test_the_states_of_padding_on_the_left_are_not_held_against_half_precision(tmp_path, encode, cli, real):
    """No token there has anything to attend to. With trained weights, bf16 then gives quite other states."""
    name = real("HuggingFaceTB/SmolLM2-135M-Instruct")
    pipeline = pipelines.build("FLUX.2 Klein")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    pipeline.register_modules(text_encoder=transformers.AutoModel.from_pretrained(name), tokenizer=tokenizer)
    pipeline.save_pretrained(tmp_path / "model")
    fields = {"model": tmp_path / "model", "vae": "none", "prompt.options.max_sequence_length": 64}
    out = encode(kit.write_tars(tmp_path / "in", 1, 2), fields, recipe=None, precision="bf16")
    assert kit.manifest(out)["runtimes"][0]["precisions"] == {"prompt": "bf16"}
    cli("verify", out, "--deep", "--device", "cpu")


@pytest.mark.parametrize(("places", "precision"), [(slice(0, 8), "bf16"), (slice(-8, None), "fp32")])
@pytest.mark.slow
def test_only_that_padding_is_left_out_of_the_checks(tmp_path, encode, cli, monkeypatch, places, precision):
    forward = TextPipeline.forward

    def with_another_kernel(self, captions, pictures=None):
        outputs = forward(self, captions)
        if outputs["prompt_hidden"].dtype == torch.bfloat16:
            outputs["prompt_hidden"][:, places] *= -3
        return outputs

    monkeypatch.setattr(TextPipeline, "forward", with_another_kernel)
    fields = {"model": pipelines.saved(tmp_path / "model", "FLUX.2"), "vae": "none"}
    fields["prompt.options"] = {"max_sequence_length": 96, "text_encoder_out_layers": [1, 2, 3]}
    out = encode(kit.write_tars(tmp_path / "in", 1, 2), fields, recipe=None, precision="bf16")
    assert kit.manifest(out)["runtimes"][0]["precisions"] == {"prompt": precision}
    cli("verify", out, "--deep", "--device", "cpu")
