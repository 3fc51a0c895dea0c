"""Every family against its own pipeline, which is called as a user would call it to make an image."""

import inspect
from unittest import mock

import diffusers as df
import kit
import numpy as np
import pipelines
import pyarrow.parquet as pq
import pytest
import torch
import transformers as tf
from training_steps import Reached, call_options, denoiser_of

import wdsprep
from wdsprep.encoders.prompt.families import FAMILIES

CAPTIONS = [
    "a cat",
    "",
    "a very long caption about a red fox, " * 140,
    'A SIGN THAT SAYS "OPEN" IN CAPITALS',
    "一只猫坐在写着“你好”的牌子旁边",
    "<b>Fish</b> &amp;amp; chips  at https://example.com/menu, cafÃ©",
    "{} {0} <|im_end|> [IMG] 100%",
]
# For each family, the arguments of its denoiser that hold the text, and the columns that belong there.
PLAIN = {"encoder_hidden_states": "prompt_hidden"}
MASKED = PLAIN | {"encoder_attention_mask": "prompt_mask"}
POOLED = PLAIN | {"pooled_projections": "prompt_pooled"}
TEXT_ARGUMENTS = dict.fromkeys(["SD 1.5", "FLUX.2", "FLUX.2 Klein", "AuraFlow", "Wan"], PLAIN)
TEXT_ARGUMENTS |= dict.fromkeys(["Sana", "PixArt-Alpha", "PixArt-Sigma", "Lumina 2", "Krea 2"], MASKED)
TEXT_ARGUMENTS |= dict.fromkeys(["Qwen-Image", "Qwen-Image 2.1"], PLAIN | {"encoder_hidden_states_mask": "prompt_mask"})
TEXT_ARGUMENTS |= {
    "SDXL": PLAIN | {"text_embeds": "prompt_pooled"},
    "SD3": POOLED,
    "FLUX.1": POOLED,
    "Z-Image": {"cap_feats": "prompt_hidden"},
    "HiDream": {
        "encoder_hidden_states_t5": "prompt_hidden",
        "encoder_hidden_states_llama3": "prompt2_hidden",
        "pooled_embeds": "prompt_pooled",
    },
    "Chroma": PLAIN | {"attention_mask": "prompt_mask"},
    "HunyuanImage": MASKED | {"encoder_hidden_states_2": "prompt2_hidden", "encoder_attention_mask_2": "prompt2_mask"},
    "ERNIE-Image": {"text_bth": "prompt_hidden", "text_lens": "prompt_mask"},
    "PRX": PLAIN | {"attention_mask": "prompt_mask"},
}
READS_PADDING = ("SD 1.5", "SDXL", "SD3", "FLUX.1", "FLUX.2", "FLUX.2 Klein", "HiDream", "Chroma")


def denoiser_inputs(pipeline, captions):
    """The arguments with which the pipeline first calls its denoiser."""
    denoiser = denoiser_of(pipeline)
    signature = inspect.signature(denoiser.forward)

    def stop(*positional, **named):
        raise Reached(signature.bind(*positional, **named).arguments)

    with mock.patch.object(denoiser, "forward", stop), pytest.raises(Reached) as reached:
        pipeline(prompt=list(captions), **call_options(pipeline))
    return reached.value.args[0]


def text_inputs(family, arguments):
    """By column."""
    arguments = arguments | (arguments.get("added_cond_kwargs") or {})
    return {column: arguments[name] for name, column in TEXT_ARGUMENTS[family].items()}


def members_of(family, arguments, row):
    """One row of what the denoiser is given, less the padding that it does not read."""
    given = text_inputs(family, arguments)
    members = {name: x[row] for name, x in given.items() if x is not None and not name.endswith("mask")}
    if family == "HiDream":
        members["prompt2_hidden"] = given["prompt2_hidden"][:, row]
    if family in ("Wan", "AuraFlow"):
        members["prompt_hidden"] = members["prompt_hidden"][members["prompt_hidden"].any(1)]
    if family == "ERNIE-Image":
        members["prompt_hidden"] = members["prompt_hidden"][: given["prompt_mask"][row]]
    for stream in ("prompt", "prompt2"):
        mask = given.get(f"{stream}_mask")
        if mask is not None and family not in ("Chroma", "ERNIE-Image"):
            members[f"{stream}_hidden"] = members[f"{stream}_hidden"][mask[row].bool()]
    return members


def expected_members(family, pipeline, caption):
    return members_of(family, denoiser_inputs(pipeline, [caption]), 0)


def unconditional_members(family, pipeline):
    """The text that guidance gives the denoiser beside the prompt's. If there is none, that of an empty prompt."""
    denoiser, rows = denoiser_of(pipeline), []

    def note(_, positional, named):
        arguments = inspect.signature(denoiser.forward).bind(*positional, **named).arguments
        count = len(text_inputs(family, arguments)["prompt_hidden"])
        rows.extend(members_of(family, arguments, row) for row in range(count))

    options = call_options(pipeline)
    options |= dict.fromkeys(options.keys() & {"guidance_scale"}, 4.0)
    with (
        denoiser.register_forward_pre_hook(note, with_kwargs=True),
        mock.patch.object(pipeline.scheduler, "step", side_effect=Reached),
        pytest.raises(Reached),
    ):
        pipeline(prompt=["a cat"], **options)
    if len(rows) == 1:
        return expected_members(family, pipeline, "")
    prompted = expected_members(family, pipeline, "a cat")["prompt_hidden"]
    (other,) = (row for row in rows if not is_close(row["prompt_hidden"], prompted))
    return other


def is_close(ours, exact):
    if ours.shape != exact.shape or not exact.any():
        return np.array_equal(ours, exact)
    return kit.distance(ours, exact) < 1e-3


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    files = {f"{n}.png": kit.saved(kit.picture(n, (64, 64)), "PNG") for n in range(len(CAPTIONS))}
    files |= {f"{n}.txt": caption.encode() for n, caption in enumerate(CAPTIONS)}
    folder = tmp_path_factory.mktemp("photos")
    kit.write_files(folder, files)
    return folder


def test_every_family_has_a_small_pipeline():
    assert {family.name for family in FAMILIES.values()} == {*pipelines.BUILDERS, *pipelines.EDITORS, *pipelines.VIDEO}
    assert pipelines.BUILDERS.keys() == TEXT_ARGUMENTS.keys()


def check_members(family, pipeline, out, unconditional):
    samples, empty = kit.samples(out), wdsprep.Dataset(out).empty_caption()
    assert len(samples) == len(CAPTIONS)
    pairs = [(sample, expected_members(family, pipeline, sample["txt"])) for sample in samples]
    for sample, expected in [*pairs, (empty, unconditional)]:
        assert {name for name in sample if name.endswith(("hidden", "pooled"))} == expected.keys()
        for name, exact in expected.items():
            assert is_close(sample[name], exact), (name, sample.get("txt"))


def check_latents(family, pipeline, out):
    """The pipeline must turn a stored latent back into what its VAE made of the image."""
    sample = kit.samples(out)[0]
    pixels = kit.signed(sample["png"])
    if family == "Qwen-Image 2.1":
        pixels = torch.cat([pixels, torch.ones(1, 1, 64, 64)], 1)
    has_time = family in ("Qwen-Image", "Qwen-Image 2.1", "Wan", "Krea 2")
    raw = pipeline.vae.encode(pixels[:, :, None] if has_time else pixels, return_dict=False)[0]
    raw = raw if family == "Sana" else raw.mode()

    latents = torch.from_numpy(sample["latent"]).float()[None]
    if family in ("FLUX.1", "Chroma", "Qwen-Image", "Krea 2"):
        latents = torch.nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)
    elif family in ("FLUX.2", "FLUX.2 Klein", "Qwen-Image 2.1"):
        latents = latents.flatten(2).transpose(1, 2)
    elif family == "Wan":
        latents = latents[:, :, None]

    def last_step(*_, return_dict=True, **__):
        return mock.Mock(prev_sample=latents) if return_dict else (latents, latents)

    def stop(latents, *_, **__):
        raise Reached(latents)

    with (
        mock.patch.object(pipeline.scheduler, "step", last_step),
        mock.patch.object(pipeline.vae, "decode", stop),
        pytest.raises(Reached) as reached,
    ):
        pipeline(prompt="a cat", **call_options(pipeline))
    assert kit.distance(reached.value.args[0], raw) < 1e-3


QUICK = ["SD 1.5", "FLUX.1", "Qwen-Image", "PixArt-Sigma"]
SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in pipelines.BUILDERS if family not in QUICK]


@pytest.mark.parametrize("family", QUICK + SLOW)
def test_a_family_gives_what_its_pipeline_feeds_the_denoiser(tmp_path, cli, source, family):
    pipeline, out = pipelines.build(family), tmp_path / "out"
    pipeline.save_pretrained(tmp_path / "pipeline")
    flags = ["--size", 64, "--set", "image.keep=true", "--set", "vae.latent=mean", "--precision", "fp32"]
    if family == "HiDream":  # its small denoiser magnifies float16's rounding to about 0.1%
        flags += ["--set", "prompt.store=float32"]
    ran = cli(
        "encode", source, "--model", tmp_path / "pipeline", "--out", out, *flags, "--device", "cpu", "--threads", 1
    )
    assert "warning" not in ran.err
    manifest = kit.manifest(out)
    assert (manifest["models"]["prompt"]["family"], manifest["models"]["prompt"]["diffusers"]) == (
        family,
        df.__version__,
    )
    cut = {count for name, count in manifest["notes"].items() if name.endswith("_cut")}
    assert cut == (set() if family == "Qwen-Image 2.1" else {1})
    cli("export", out, "--format", "table", "--out", tmp_path / "table.parquet")
    table = pq.read_table(tmp_path / "table.parquet").sort_by("prompt_length").to_pydict()
    assert table["prompt_cut"] == [False] * (len(table["txt"]) - 1) + [bool(cut)]
    assert table["txt"][-1] == max(table["txt"], key=len)
    assert all(
        f"which takes {limit:,} tokens" in ran.out
        for limit in manifest["models"]["prompt"]["max_tokens"].values()
        if family != "HunyuanImage"
    )
    with torch.inference_mode():
        check_members(family, pipeline, out, unconditional_members(family, pipeline))
        check_latents(family, pipeline, out)
    assert manifest["runtimes"][0]["forms"]["prompt"] == ("library" if family in READS_PADDING else "lean")
    cli("verify", out)
    assert np.array_equal(wdsprep.decode_latents(kit.samples(out)[0]["latent"], out).shape, (3, 64, 64))


@pytest.mark.parametrize(
    ("family", "name", "kind"),
    [
        ("PixArt-Sigma", "google-t5/t5-small", "T5EncoderModel"),
        ("Z-Image", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModel"),
    ],
)
@pytest.mark.slow
def test_real_text_encoders(tmp_path, encode, source, real, family, name, kind):
    """SmolLM2 is published in bf16, as the large encoders are."""
    encoder, tokenizer = getattr(tf, kind).from_pretrained(real(name)), tf.AutoTokenizer.from_pretrained(name)
    pipeline = pipelines.build(family)
    pipeline.register_modules(text_encoder=encoder, tokenizer=tokenizer)
    pipeline.save_pretrained(tmp_path / "pipeline")
    out = encode(source, {"model": tmp_path / "pipeline", "vae": "none", "image.size": 64}, recipe=None)
    pipeline.text_encoder.float()
    check_members(family, pipeline, out, expected_members(family, pipeline, ""))  # its denoiser is too narrow to run
