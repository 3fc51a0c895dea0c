"""What `--model` finds by itself, what overrides it, and what it refuses."""

import json
import re
import shlex
import shutil

import kit
import marks
import models
import numpy as np
import pipelines
import pytest
import torch

import wdsprep
from wdsprep import UsageError
from wdsprep.deriving.recipe import resolve_recipe

CPU = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
SCORE = """
import torch

class Score(torch.nn.Module):
    def forward(self, pixels):
        return pixels.mean((1, 2, 3))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, which must not be changed."""
    root = tmp_path_factory.mktemp("pipelines")
    return lambda family: root / family if (root / family).exists() else pipelines.saved(root / family, family)


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 1, 5)


@pytest.fixture
def with_model(encode, source):
    def run(model, fields=None, sources=source, **options):
        return encode(sources, {"model": model, "image.size": 32} | (fields or {}), recipe=None, **options)

    return run


def resolved(model, recipe=None, **fields):
    return resolve_recipe(recipe, [("model", model), *((x.replace("__", "."), y) for x, y in fields.items())])


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(
    ("family", "size", "step"),
    [
        ("PixArt-Sigma", (64, 64), 16),
        ("Qwen-Image", (1024, 1024), 64),
        ("Wan", (832, 480), 32),
        ("PRX", (256, 256), 16),
    ],
)
def test_the_size_and_the_buckets_are_the_pipelines_own(saved, family, size, step):
    image = resolved(saved(family)).image
    assert (image.size, image.buckets.step) == (size, step)


def test_wan_with_the_vae_of_ti2v_5b_has_that_models_size(tmp_path, saved):
    model = shutil.copytree(saved("Wan"), tmp_path / "model")
    edit(model / "vae/config.json", patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16)
    image = resolved(model).image
    assert image.size == (1280, 704)
    assert {(1280, 704), (704, 1280)} <= set(image.sizes)


@pytest.mark.slow
def test_a_run_that_began_at_another_size_is_told_the_flag_that_resumes_it(tmp_path, saved, cli, source):
    command = ["encode", source, "--model", saved("Wan"), "--vae", "none", "--out", tmp_path / "out", *CPU]
    cli(*command, "--size", "800x480", "--limit", 1)
    flags = re.search("stored recipe with (.*), or choose", cli(*command, status=2).err)[1]
    cli(*command, *shlex.split(flags))
    assert len(kit.samples(tmp_path / "out")) == 5


@pytest.mark.parametrize("place", ["folder", "Hub"])
@pytest.mark.slow
def test_a_config_beside_the_index_is_not_taken_for_a_parts(tmp_path, saved, with_model, hub, place):
    model = shutil.copytree(saved("Wan"), tmp_path / "model")
    shutil.copy(model / "transformer/config.json", model)
    hub.commit(kit.read_files(model))

    def digests(name):
        return kit.digests(with_model(name, {"text.t": name, "prompt.parts.text_encoder": name, "limit": 2}))

    assert digests(model if place == "folder" else "own/name") == digests(saved("Wan"))


def test_a_run_does_not_go_on_with_another_model_of_the_same_commit(tmp_path, saved, encode, source, hub):
    """Version 0.2.0 took a VAE that lay beside the index."""
    model = shutil.copytree(saved("Wan"), tmp_path / "model")
    shutil.copytree(model / "vae", model, dirs_exist_ok=True)
    hub.commit(kit.read_files(model))
    out = encode(source, {"vae.model": "own/name", "limit": 1})
    for plan in out.glob(".wdsprep/plans/*"):
        kit.edit_json(plan, lambda x: x | {"models": {"latent": x["models"]["latent"] | {"subfolder": ""}}})
    with pytest.raises(UsageError, match="latent's subfolder"):
        encode(source, {"vae.model": "own/name"}, out)


def test_the_buckets_suit_the_denoisers_patches(tmp_path, saved):
    model = shutil.copytree(saved("PixArt-Sigma"), tmp_path / "model")
    edit(model / "transformer/config.json", patch_size=3, sample_size=129)
    sizes = resolved(model).image.sizes
    assert len(sizes) > 10
    assert {side % 24 for size in sizes for side in size} == {0}
    with pytest.raises(UsageError, match="PixArt-Sigma needs sides that divide by 24, and 64x64"):
        resolved(model, image__size=64, image__buckets=False)


def test_flags_override_the_pipeline_and_the_pipeline_overrides_a_recipes_vae(saved, vae_path):
    model = saved("FLUX.2 Klein")
    assert resolved(model).vae.latent == "mean"
    own = resolved(model, image__size="64x32", image__buckets=False, vae__latent="moments", vae__model=vae_path)
    assert (own.image.sizes, own.vae.latent, own.vae.model) == (((64, 32),), "moments", str(vae_path))
    assert resolved(model, image__size=512).image.buckets.step == 32
    assert resolved(model, image__buckets=["64x32"]).image.sizes == ((64, 32),)
    assert resolved(model, vae="none").vae is None
    on_dit = resolved(model, "dit")
    assert (on_dit.vae.model, on_dit.vae.latent) == (str(model), "moments")
    assert resolved(model / "model_index.json").model == str(model)


def test_text_and_vision_add_to_a_pipeline(tmp_path, saved, with_model):
    extra = (
        models.fields_for("t5 text", tmp_path / "t5")["text.t"],
        models.fields_for("dino", tmp_path / "v")["vision.v"],
    )
    out = with_model(saved("Wan"), {"text.t": extra[0], "vision.v": extra[1], "image.buckets": False})
    assert {"latent", "prompt_hidden", "t_hidden", "v_patches"} <= kit.samples(out)[0].keys()


def test_options_replace_the_defaults_of_the_call(saved, with_model):
    out = with_model(saved("Qwen-Image"), {"prompt.options.max_sequence_length": 6})
    manifest, pipeline = kit.manifest(out), pipelines.build("Qwen-Image")
    assert manifest["models"]["prompt"]["settings"] == {"max_sequence_length": 6}
    assert manifest["notes"]["text_encoder_cut"] == 5
    for sample in kit.samples(out):
        exact, _ = pipeline.encode_prompt(sample["txt"], max_sequence_length=6)
        assert kit.distance(sample["prompt_hidden"], exact[0]) < 1e-3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"prompt.options.max_length": 6},
            "the options of PixArtSigmaPipeline are: clean_caption, max_sequence_length",
        ),
        ({"prompt.options.max_sequence_length": None}, "same kind as 300"),
        ({"prompt.options.max_sequence_length": "40"}, "same kind as 300"),
        ({"prompt.options.clean_caption": "no"}, "same kind as true"),
        ({"prompt.parts.text_encoder_2": "x/y"}, "text parts of PixArtSigmaPipeline are tokenizer, text_encoder"),
        ({"text.prompt": "x/y"}, "prompt names both"),
        ({"model": "none", "prompt.store": "float32"}, "name it with --model"),
    ],
)
def test_a_wrong_setting_is_named(saved, with_model, fields, message):
    with pytest.raises(UsageError, match=message):
        with_model(saved("PixArt-Sigma"), fields)


def test_what_is_no_known_pipeline_is_refused(tmp_path, saved, cli, source, vae_path):
    model = shutil.copytree(saved("Wan"), tmp_path / "model")

    def error(model):
        return cli("encode", source, "--model", model, "--out", tmp_path / "out", *CPU, status=2).err

    edit(model / "model_index.json", _class_name="WanVACEPipeline")
    assert all(word in error(model) for word in ("WanVACEPipeline", "Qwen-Image, ", "custom.NAME.use"))
    assert "has no model_index.json" in error(vae_path)
    edit(model / "model_index.json", _class_name="WanPipeline", text_encoder=["this", "Model"])
    assert "needs code from this" in error(model)
    shutil.rmtree(model / "text_encoder")
    assert "--set prompt.parts.text_encoder=MODEL" in error(model)
    for text in ("[]", "{"):
        (model / "model_index.json").write_text(text)
        assert str(model) in error(model)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["SD3", "Z-Image"])
@pytest.mark.slow
def test_a_pipeline_needs_no_denoiser(tmp_path, saved, with_model, family):
    whole = kit.digests(with_model(saved(family)))
    model = shutil.copytree(saved(family), tmp_path / "model")
    shutil.rmtree(model / "transformer")
    assert kit.digests(with_model(model)) == whole
    edit(model / "model_index.json", transformer=[None, None])
    assert kit.digests(with_model(model)) == whole


def test_sd3_without_its_t5_has_zeros_in_its_place(tmp_path, with_model):
    pipeline = pipelines.build("SD3", text_encoder_3=None, tokenizer_3=None)
    pipeline.save_pretrained(tmp_path / "model")
    sample = kit.samples(with_model(tmp_path / "model"))[0]
    assert kit.distance(sample["prompt_hidden"], pipeline.encode_prompt(sample["txt"], None, None)[0][0]) < 1e-3


@pytest.mark.slow
def test_hidreams_llama_may_lie_elsewhere(tmp_path, saved, with_model, hub):
    model = shutil.copytree(saved("HiDream"), tmp_path / "model")
    hub.commit(kit.read_files(model / "text_encoder_4") | kit.read_files(model / "tokenizer_4"))
    for part in ("text_encoder_4", "tokenizer_4"):
        shutil.rmtree(model / part)
    with pytest.raises(UsageError, match=r"meta-llama/Meta-Llama-3\.1-8B-Instruct"):
        with_model(model)
    out = with_model(model, {"prompt.parts": dict.fromkeys(["text_encoder_4", "tokenizer_4"], "own/name")})
    assert kit.digests(out) == kit.digests(with_model(saved("HiDream")))
    assert hub.head in kit.manifest(out)["models"]["prompt"]["revision"]


@pytest.mark.slow
def test_prx_as_it_is_published_has_the_config_of_a_whole_t5gemma(tmp_path, saved, with_model):
    model = shutil.copytree(saved("PRX"), tmp_path / "model")
    half = json.loads((model / "text_encoder/config.json").read_text())
    whole = {"model_type": "t5gemma", "encoder": half, "decoder": half, "vocab_size": half["vocab_size"]}
    (model / "text_encoder/config.json").write_text(json.dumps(whole))
    edit(model / "model_index.json", text_encoder=["prx", "T5GemmaEncoder"])
    assert kit.digests(with_model(model)) == kit.digests(with_model(saved("PRX")))


@pytest.mark.parametrize("family", ["SDXL", "FLUX.2"])
@pytest.mark.slow
def test_the_hub_is_never_asked_for_the_denoisers_weights(tmp_path, saved, with_model, hub, source, family):
    files = kit.read_files(saved(family))
    first = hub.commit(files)
    out = with_model("own/name", {"limit": 2})
    asked = {entry.path.partition("/resolve/")[2].partition("/")[2] for entry in hub.log}
    assert "text_encoder/model.safetensors" in asked
    assert {name for name in asked if name.startswith(("unet/", "transformer/"))} in (
        {"unet/config.json"},
        {"transformer/config.json"},
    )

    hub.commit(files | {"text_encoder/model.safetensors": b"a later commit"})
    with_model("own/name", out=out)
    assert kit.digests(out) == kit.digests(with_model(saved(family))) == kit.digests(with_model(f"own/name@{first}"))


@pytest.mark.slow
def test_a_changed_template_or_pipeline_stops_a_resumed_run(tmp_path, saved, with_model, monkeypatch):
    import diffusers

    model = shutil.copytree(saved("Z-Image"), tmp_path / "model")
    out, template = with_model(model, {"limit": 2}), model / "tokenizer/chat_template.jinja"
    original, encode_prompt = template.read_text(), diffusers.ZImagePipeline._encode_prompt
    template.write_text(original + "{# a remark #}")
    with pytest.raises(UsageError, match="another model"):
        with_model(model, out=out)
    template.write_text(original)

    def newer(self, prompt, **options):
        return encode_prompt(self, [caption.lower() for caption in prompt], **options)

    with monkeypatch.context() as patch:
        patch.setattr(diffusers.ZImagePipeline, "_encode_prompt", newer)
        with pytest.raises(UsageError, match="another model"):
            with_model(model, out=out)
    assert len(kit.samples(with_model(model, out=out))) == 5


@pytest.mark.parametrize("family", marks.slow_but_for(["Qwen-Image 2.1"], ["Qwen-Image 2.1", "Krea 2", "HunyuanImage"]))
def test_a_sample_does_not_depend_on_its_neighbours(tmp_path, saved, with_model, family):
    random = np.random.default_rng(0)
    captions = [" ".join(random.choice(["a", '"fox"', "snow,", "红"], random.integers(0, 60))) for _ in range(7)]
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(7)} | {f"{n}.txt": x.encode() for n, x in enumerate(captions)}
    kit.write_files(tmp_path / "photos", files)
    fields = {"prompt.store": "float32", "vae": "none"}
    alone, together = (with_model(saved(family), fields, tmp_path / "photos", batch_size=n) for n in (1, 7))
    for one, other in zip(kit.samples(alone), kit.samples(together), strict=True):
        assert kit.distance(one["prompt_hidden"], other["prompt_hidden"]) < 1e-5
        assert np.array_equal(one["prompt_mask"], other["prompt_mask"])


def test_chromas_denoiser_reads_the_padding_that_its_mask_marks():
    """That is why its padding is stored. If diffusers mends the mask, the padding can go."""
    pipeline = pipelines.build("Chroma")
    hidden, _, mask, *_ = pipeline.encode_prompt("a cat")

    def image(hidden):
        text = {"prompt_embeds": hidden, "prompt_attention_mask": mask, "guidance_scale": 0, "output_type": "latent"}
        return pipeline(**text, height=32, width=32, num_inference_steps=1, generator=torch.manual_seed(0)).images

    assert kit.distance(image(hidden * mask[..., None]), image(hidden)) > 1e-3


@pytest.mark.slow
def test_the_other_commands_and_readers_take_a_pipelines_columns(tmp_path, saved, with_model, cli):
    import datasets
    import webdataset

    out = with_model(saved("HunyuanImage"))
    assert "prompt2_hidden" in cli("inspect", out).out
    cli("verify", out, "--deep", "--device", "cpu")
    cli("preview", out, "--out", tmp_path / "sheet.png", "--device", "cpu")
    exact, shards = kit.samples(out)[0]["prompt_hidden"], [str(path) for path in out.glob("shard-*.tar")]
    stock = next(iter(webdataset.WebDataset(shards, shardshuffle=False).decode()))
    table = datasets.load_dataset("webdataset", data_files=shards, cache_dir=tmp_path / "cache")["train"]
    for hidden in (stock["prompt_hidden.npy"], table[0]["prompt_hidden.npy"], wdsprep.Dataset(out)[0]["prompt_hidden"]):
        assert np.array_equal(np.asarray(hidden), exact)
    batch = next(iter(wdsprep.Loader(out, 2, columns=["prompt2_hidden"], pad="longest", workers=1)))
    assert (batch["prompt2_hidden"].shape, batch["prompt2_mask"].tolist()) == ((2, 1, 16), [[0], [0]])


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("Z-Image", ["--vae", "none", "--text", "q={}"], "text.q is a part of a Z-Image pipeline"),
        ("Wan", ["--vae", "none", "--text", "t={}/text_encoder"], "text.t is a part of a Wan pipeline"),
        ("ERNIE-Image", ["--vae", "{}"], "normalises latents in another way"),
    ],
)
def test_a_near_miss_by_default_stops_and_can_be_chosen(tmp_path, saved, cli, source, family, flags, cause):
    flags = [flag.format(saved(family)) for flag in flags]
    command = "encode", source, "--out", tmp_path / "out", *flags, "--size", 64, *CPU
    err = cli(*command, status=2).err
    assert cause in err
    assert f"use --model {saved(family)}" in err
    assert not list(tmp_path.glob("out/*.tar"))
    cli(*command, *err.split()[-2:])


@pytest.mark.parametrize(
    ("family", "flags", "warning"),
    [
        ("FLUX.1", ["--vae", "none", "--text", "t={}/text_encoder_2", "--set", "text.t.max_length=512"], "FLUX.1"),
        ("Qwen-Image", ["--vae", "{}/vae"], "vae is a part of a Qwen-Image pipeline"),
        ("SD 1.5", ["--vae", "{}", "--text", "clip={}"], None),
        ("FLUX.1", ["--recipe", "flux", "--vae", "{}", "--text", "clip={}", "--text", "t5={}"], None),
        ("Wan", ["--model", "{}", "--text", "t={}"], None),
    ],
)
def test_a_near_miss_names_the_model_flag(tmp_path, saved, cli, source, family, flags, warning):
    model, flags = saved(family), [flag.format(saved(family)) for flag in flags]
    small = "--size", 64, "--set", "image.buckets=false"
    err = cli("encode", source, "--out", tmp_path / "out", *flags, *small, *CPU).err
    assert ("warning" in err) == bool(warning)
    assert not warning or (warning in err and f"use --model {model}" in err)


def test_a_near_miss_on_the_hub_is_named_even_if_the_encoder_is_refused(tmp_path, saved, cli, source, hub):
    hub.commit(kit.read_files(saved("Qwen-Image")))
    flags = ["--vae", "none", "--text", "q=own/name/text_encoder"]
    assert "use --model own/name" in cli("encode", source, "--out", tmp_path / "out", *flags, *CPU, status=2).err


def test_the_manual_lists_every_family():
    table = (kit.ROOT / "docs/pipelines.md").read_text().partition("## A training step")[0]
    assert [family for family in pipelines.BUILDERS if not re.search(rf"\| {family}[ ,]", table)] == []
    table = (kit.ROOT / "docs/pipelines.md").read_text().partition("## Video pipelines")[2]
    assert [family for family in pipelines.VIDEO if not re.search(rf"[|,] {family}( \||,)", table)] == []


def test_a_recipe_file_names_the_pipeline(tmp_path, saved):
    recipe = kit.write(tmp_path / "mine.yaml", f"model: {saved('Wan')}\nprompt: none\nimage: {{size: 64}}\n")
    for changes in ([], [("model", str(saved("Wan")))]):
        assert [entry.name for entry in resolve_recipe(recipe, changes).encoder_entries()] == ["latent"]
    with pytest.raises(UsageError, match="empty `prompt:`"):
        resolve_recipe(kit.write(recipe, f"model: {saved('Wan')}\nprompt:\n"), [])


@pytest.mark.slow
def test_two_ranks_give_the_bytes_of_one(tmp_path, saved, with_model):
    source = kit.write_tars(tmp_path / "many", 4, 3)
    flags = ["--model", saved("Krea 2"), "--size", 32, "--device", "cpu", "--precision", "bf16", "--threads", 1]
    kit.finish(kit.start(source, "--out", tmp_path / "out", *flags, launcher=kit.ranks(2)))
    assert kit.digests(tmp_path / "out") == kit.digests(with_model(saved("Krea 2"), sources=source, precision="bf16"))


@pytest.mark.parametrize(("family", "lost"), [("PixArt-Sigma", "tokenizer.json"), ("Z-Image", "chat_template.jinja")])
def test_a_tokenizers_file_that_the_hub_refuses_stops_the_run(saved, with_model, hub, family, lost):
    hub.commit(kit.read_files(saved(family)))
    answer = hub.answer
    hub.answer = lambda request, path, query: (
        request.reply(403) if path.endswith(lost) else answer(request, path, query)
    )
    with pytest.raises(UsageError, match="cannot get the model own/name"):
        with_model("own/name")


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path, saved, with_model, encode, source):
    model = shutil.copytree(saved("SD 1.5"), tmp_path / "model")
    (model / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(UsageError, match="lacks its vocabulary"):
        with_model(model)
    (model / "tokenizer/vocab.json").write_text(json.dumps(models.clip_tokenizer("!").get_vocab()))
    with pytest.raises(UsageError, match=r"lacks merges\.txt"):
        encode(source, {"text.clip": model})


def test_the_buckets_stay_within_the_denoisers_positions(saved):
    denoiser = pipelines.build("AuraFlow").transformer
    sizes = resolved(saved("AuraFlow"), image__size=192).image.sizes
    assert max(sizes) == (256, 144)
    for width, height in sizes:
        places = denoiser.pos_embed.pe_selection_index_based_on_dim(height // 8, width // 8)
        assert len(set(places.tolist()) & set(range(256))) == len(places)
    with pytest.raises(UsageError, match="positions for sides of up to 256, and 272x128 is larger"):
        resolved(saved("AuraFlow"), image__buckets=["272x128"])


@pytest.mark.slow
def test_weights_that_exist_only_as_a_variant_are_found(tmp_path, saved, with_model, hub):
    pipelines.build("SDXL").save_pretrained(tmp_path / "model", variant="fp16", max_shard_size="1MB")
    hub.commit(kit.read_files(tmp_path / "model"))
    expected = kit.digests(with_model(saved("SDXL")))
    assert kit.digests(with_model(tmp_path / "model")) == kit.digests(with_model("own/name")) == expected


def test_clip_skip_normalises_an_earlier_layer(saved, with_model):
    sample = kit.samples(with_model(saved("SD 1.5"), {"prompt.options.clip_skip": 1}))[0]
    pipeline = pipelines.build("SD 1.5")
    tokens = pipeline.tokenizer(sample["txt"], padding="max_length", return_tensors="pt").input_ids
    states = pipeline.text_encoder(tokens, output_hidden_states=True).hidden_states[-2]
    norm = getattr(pipeline.text_encoder, "text_model", pipeline.text_encoder).final_layer_norm
    assert kit.distance(sample["prompt_hidden"], norm(states)[0]) < 1e-3


def test_a_whole_clip_serves_as_a_part(tmp_path, saved, with_model):
    import transformers

    text = pipelines.build("SD 1.5").text_encoder
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.CLIPModel(transformers.CLIPConfig(text_config=text.config.to_dict(), vision_config=vision))
    whole.text_model.load_state_dict(getattr(text, "text_model", text).state_dict())
    whole.save_pretrained(tmp_path / "clip")
    out = with_model(saved("SD 1.5"), {"prompt.parts.text_encoder": tmp_path / "clip"})
    assert kit.digests(out) == kit.digests(with_model(saved("SD 1.5")))


def test_parts_of_another_shape_are_warned_of(tmp_path, saved, cli, source):
    pipelines.t5("UMT5", 16).save_pretrained(tmp_path / "t5")
    flags = ["--vae", saved("FLUX.2 Klein"), "--set", f"prompt.parts.text_encoder={tmp_path / 't5'}", "--size", 64]
    err = cli("encode", source, "--model", saved("Wan"), "--out", tmp_path / "out", *flags, *CPU).err
    assert "gives 8 channels for 16 px and the VAE of" in err
    assert "is 16 wide and the text_encoder of" in err


def test_an_entry_of_the_vaes_config_keeps_the_familys_corrections(saved):
    config = resolved(saved("ERNIE-Image"), vae__config__scaling_factor=1).vae.config
    assert config == {"batch_norm_eps": 1e-5, "scaling_factor": 1}


def test_text_is_added_to_latents_that_name_the_same_vae_in_another_way(tmp_path, saved, cli, source):
    model, first = saved("FLUX.1"), tmp_path / "first"
    cli("encode", source, "--vae", model / "vae", "--size", 32, "--out", first, *CPU)
    cli("encode", first, "--model", model, "--out", tmp_path / "second", *CPU)
    assert "prompt_hidden" in kit.samples(tmp_path / "second")[0]
    assert kit.distance(kit.stack(tmp_path / "second"), kit.stack(first)) < 1e-3


@pytest.mark.slow
def test_a_scored_dataset_still_gets_latents_in_the_pipelines_size(tmp_path, saved, source, encode):
    plugin = kit.write(tmp_path / "score.py", SCORE)
    measured = encode(source, {"vae": "none", "measure": True, "image.size": 256})
    scored = encode(measured, {"custom.score.use": f"{plugin}:Score"}, recipe=None)
    model = {"model": saved("PixArt-Sigma")}
    new, direct = (encode(each, model, recipe=None) for each in (scored, source))
    assert kit.manifest(new)["recipe"]["image"] == kit.manifest(direct)["recipe"]["image"]
    assert kit.distance(kit.stack(new), kit.stack(direct)) < 1e-3
    np.testing.assert_array_equal(kit.stack(new, "score"), kit.stack(scored, "score"))
