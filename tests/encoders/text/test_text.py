import kit
import models
import numpy as np
import pytest
import torch
import transformers as tf

from wdsprep import Loader, UsageError

CAPTIONS = ["a cat", "wow!!", "", "a very long caption about two dogs on a beach"]


@pytest.fixture
def run(tmp_path, encode):
    def make(spec, captions=CAPTIONS, **options):
        files = {n: x for i, text in enumerate(captions) for n, x in ((f"{i}.jpg", kit.jpeg(0)), (f"{i}.txt", text))}
        spec = {"store": "float32"} | spec | {"model": str(spec["model"])}
        return encode(kit.write_tar(tmp_path / "a.tar", files), {"vae": "none", "text.t": spec}, **options)

    return make


def padded(tokenizer, length, captions=CAPTIONS):
    return tokenizer(captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt")


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_clip_from_a_whole_model(tmp_path, run, masked):
    model, inputs = models.whole_clip(), padded(models.clip_tokenizer(), 20)
    spec = {
        "model": models.save(tmp_path / "m", model, models.clip_tokenizer()),
        "max_length": 20,
        "attention_mask": masked,
    }
    result = model.text_model(inputs.input_ids, inputs.attention_mask if masked else None, output_hidden_states=True)
    out = run(spec)
    np.testing.assert_array_equal(kit.stack(out, "t_tokens"), inputs.input_ids)
    np.testing.assert_array_equal(kit.stack(out, "t_mask"), inputs.attention_mask)
    assert kit.distance(kit.stack(out, "t_hidden"), result.last_hidden_state) < 1e-5
    assert kit.distance(kit.stack(out, "t_pooled"), result.pooler_output) < 1e-5
    with np.load(out / "empty-caption.npz") as empty:
        assert kit.distance(empty["t_hidden"], result.last_hidden_state[2]) < 1e-5
        assert sorted(empty) == ["t_hidden", "t_mask", "t_pooled", "t_tokens"]

    skipped = model.text_model.final_layer_norm(result.hidden_states[-2])
    assert kit.distance(kit.stack(run(spec | {"layer": -2, "final_norm": True}), "t_hidden"), skipped) < 1e-5
    assert kit.distance(kit.stack(run(spec | {"final_norm": False}), "t_hidden"), result.hidden_states[-1]) < 1e-5
    projected = kit.stack(run(spec | {"outputs": "pooled", "projected": True}), "t_pooled")
    assert kit.distance(projected, model.text_projection(result.pooler_output)) < 1e-5


@pytest.mark.parametrize("library", ["transformers", "open_clip"])
def test_tokens_alone_keep_the_end_token_and_count_cuts(tmp_path, run, library):
    import open_clip

    captions = [" ".join(["cat"] * count) for count in (75, 76, 500)] + ["wow!!", "! a !"]
    if library == "open_clip":
        model, expected = "open_clip:ViT-L-14/openai", open_clip.tokenize(captions)
    else:
        model = models.save(tmp_path / "only-a-tokenizer", models.clip_tokenizer())
        expected = padded(models.clip_tokenizer(), 77, captions).input_ids
    out = run({"model": model, "outputs": ["tokens", "mask"]}, captions)
    np.testing.assert_array_equal(kit.stack(out, "t_tokens"), expected)
    assert kit.stack(out, "t_tokens")[:3, -1].tolist() == [49407] * 3
    assert kit.stack(out, "t_mask").sum(1).tolist() == [77, 77, 77, 4, 5]
    assert kit.manifest(out)["notes"] == {"t_cut": 2}
    assert kit.manifest(out)["columns"]["t_tokens"]["pad_id"] == {"open_clip": 0, "transformers": 49407}[library]


@torch.no_grad()
def test_open_clip_takes_the_activation_from_the_published_checkpoint(tmp_path, run, hub, monkeypatch):
    import open_clip

    model = models.open_clip_folder(tmp_path / "m", quick_gelu=True)
    hub.commit({"open_clip_model.safetensors": (tmp_path / "m/open_clip_model.safetensors").read_bytes()})
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", models.OPEN_CLIP)
    monkeypatch.setitem(
        open_clip.pretrained._PRETRAINED, "Tiny", {"openai": {"hf_hub": "own/name/", "quick_gelu": True}}
    )
    ids = open_clip.tokenize(CAPTIONS)
    for name in ("open_clip:Tiny/openai", f"open_clip:{tmp_path}/m"):
        assert (
            kit.distance(kit.stack(run({"model": name, "outputs": "pooled"}), "t_pooled"), model.encode_text(ids))
            < 1e-5
        )
    expected = model.forward_intermediates(text=ids, normalize_intermediates=True)["text_intermediates"][-2]
    assert kit.distance(kit.stack(run({"model": name, "layer": -2, "final_norm": True}), "t_hidden"), expected) < 1e-5
    with_gelu = run({"model": f"open_clip:Tiny/{tmp_path}/m/open_clip_model.safetensors"})
    assert kit.distance(kit.stack(with_gelu, "t_pooled"), model.encode_text(ids)) > 1e-4


def llama():
    torch.manual_seed(0)
    return models.shaken(tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=48, **models.TINY)))


@pytest.mark.parametrize("padding", ["computed", "zeros", "trim"])
@pytest.mark.parametrize(("build", "layer"), [(models.t5, -1), (llama, -1), (llama, -2)])
@torch.no_grad()
def test_the_shortcut_gives_the_values_of_the_full_length(tmp_path, run, build, layer, padding):
    model, inputs = build(), padded(models.t5_tokenizer(), 64)
    expected = model(**inputs, output_hidden_states=True).hidden_states[layer]
    spec = {"model": models.save(tmp_path / "m", model, models.t5_tokenizer()), "max_length": 64, "layer": layer}
    stored = kit.samples(run(spec | {"padding": padding}, batch_size=3))
    for sample, full, mask in zip(stored, expected, inputs.attention_mask, strict=True):
        wanted = {"computed": full, "zeros": full * mask[:, None], "trim": full[: mask.sum()]}[padding]
        assert kit.distance(sample["t_hidden"], wanted) < 1e-5
        assert len(sample["t_tokens"]) == len(wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": False, "padding": "trim"}, "no attention mask.*text.t.padding"),
        ({"outputs": "pooled"}, "no pooled output"),
        ({"layer": -9}, "has 2 layers"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tmp_path, run, change, message):
    with pytest.raises(UsageError, match=message):
        run({"model": models.save(tmp_path / "m", models.t5(), models.t5_tokenizer())} | change)


def test_a_missing_tokenizer_or_missing_captions_are_early_errors(tmp_path, run, encode):
    with pytest.raises(UsageError, match="no tokenizer.json"):
        run({"model": models.save(tmp_path / "m", models.t5())})
    source = kit.write_tar(tmp_path / "b.tar", {"a.jpg": kit.jpeg(0), "a.json": '{"alt": "x"}'})
    with pytest.raises(UsageError, match=r"no captions for the text encoder.*\.json, alt.*--caption-col"):
        encode(source, {"text.t": str(models.save(tmp_path / "m", models.t5_tokenizer()))})


@pytest.mark.parametrize(
    ("name", "kind", "masked"),
    [("google-t5/t5-small", "T5EncoderModel", True), ("google/siglip-base-patch16-224", "SiglipTextModel", False)],
)
@torch.no_grad()
@pytest.mark.slow
def test_real_weights(run, real, name, kind, masked):
    inputs = padded(tf.AutoTokenizer.from_pretrained(real(name)), 64)
    mask = inputs["attention_mask"] if masked else None
    result = getattr(tf, kind).from_pretrained(name)(inputs.input_ids, attention_mask=mask)
    expected = result.last_hidden_state * (mask[..., None] if masked else 1)
    out = run({"model": name, "max_length": 64, "padding": "zeros" if masked else None})
    assert kit.distance(kit.stack(out, "t_hidden"), expected) < 1e-4
    assert masked or kit.distance(kit.stack(out, "t_pooled"), result.pooler_output) < 1e-4
    usual = run({"model": name, "max_length": 64, "store": "float16"}, precision="auto")
    default = next(iter(Loader(usual, len(CAPTIONS), shuffle=False)))["t_hidden"]
    assert np.median([kit.distance(*pair) for pair in zip(default, expected, strict=True)]) < 0.03


def test_a_named_pipeline_gives_the_tokenizer_with_the_encoders_number(tmp_path, run):
    for name, pad in (("tokenizer", "<|endoftext|>"), ("tokenizer_2", "!")):
        models.save(tmp_path / "pipeline" / name, models.clip_tokenizer(pad))
    models.save(tmp_path / "tuned/text_encoder_2", models.clip_text())
    spec = {"model": tmp_path / "tuned", "subfolder": "text_encoder_2", "tokenizer": f"{tmp_path}/pipeline"}
    assert kit.manifest(run(spec))["columns"]["t_tokens"]["pad_id"] == 0


@torch.no_grad()
def test_clipa_gets_padding_in_place_of_its_separator(tmp_path, run):
    import open_clip

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "wow", "!"]
    tokenizer = tf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    text = {"context_length": 8, "vocab_size": 9, "width": 16, "heads": 2, "layers": 2, "pool_type": "last"}
    text |= {
        "no_causal_mask": True,
        "hf_tokenizer_name": "in-this-folder",
        "tokenizer_kwargs": {"strip_sep_token": True},
    }
    model = models.open_clip_folder(tmp_path / "m", text_cfg=text)
    tokenizer.save_pretrained(tmp_path / "m")
    ids, out = open_clip.get_tokenizer(f"local-dir:{tmp_path}/m")(CAPTIONS), run({"model": f"open_clip:{tmp_path}/m"})
    assert ids[0].tolist() == [2, 5, 6, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(kit.stack(out, "t_tokens"), ids)
    assert kit.distance(kit.stack(out, "t_pooled"), model.encode_text(ids)) < 1e-5
