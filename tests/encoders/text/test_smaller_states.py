"""`store: int8`, `store: bfloat16`, and text that is trimmed unasked."""

import re
import tarfile

import kit
import models
import numpy as np
import pipelines
import pytest
import torch
import transformers as tf

import wdsprep
from wdsprep.encoders.text.encoder import TextEncoder

CAPTIONS = [
    "A cat.",
    "A man riding a wave on top of a surfboard.",
    "Two brown dogs run along a beach at dusk, and a child follows them.",
    'A red stop sign with a sticker that says "EAT MORE 42" on a street corner in Zürich',
    "An oil painting of a harbour in the early morning. Fishing boats lie on the still water, gulls stand on the "
    "posts of a wooden pier, and behind them a row of narrow houses in yellow, red and blue catches the first light.",
    "product photo, white background, stainless steel kettle, 1.7 l",
]


def captioned(path, captions=CAPTIONS):
    files = {n: x for i, text in enumerate(captions) for n, x in ((f"{i}.jpg", kit.jpeg(i)), (f"{i}.txt", text))}
    return kit.write_tar(path, files)


@pytest.fixture
def source(tmp_path):
    return captioned(tmp_path / "a.tar")


@pytest.fixture
def t5(tmp_path):
    """Wide enough for its longer captions to be read straight into their batch."""
    model = models.save(tmp_path / "t5", models.t5(width=520), models.t5_tokenizer())
    return {"vae": "none", "text.t": {"model": str(model), "max_length": 160}}


def one_batch(datasets, **options):
    (batch,) = wdsprep.Loader(datasets, len(CAPTIONS), shuffle=False, **options)
    return batch


def member_bytes(out, suffix):
    with tarfile.open(out / "shard-000000.tar") as tar:
        return sum(member.size for member in tar if member.name.endswith(suffix))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_real_states_are_within_one_and_a_half_percent_for_each_token(encode, real, source, name, record_property):
    kind = tf.T5EncoderModel if "t5" in real(name) else tf.AutoModel
    model, tokenizer = kind.from_pretrained(name, dtype=torch.float32), tf.AutoTokenizer.from_pretrained(name)
    exact = [model(**tokenizer(x, return_tensors="pt"), output_hidden_states=True).hidden_states for x in CAPTIONS]
    halves = encode(source, {"vae": "none", "text.t": name})
    for layer in (-1, -2):  # before the final norm, a few channels are a thousand times as large as the others
        out = encode(source, {"vae": "none", "text.t": {"model": name, "store": "int8", "layer": layer}})
        ours = torch.cat([sample["t_hidden"] for sample in wdsprep.Dataset(out)]).float()
        theirs = torch.cat([states[layer][0] for states in exact])
        worst = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max().item()
        share = member_bytes(out, "t_hidden.npy") / member_bytes(halves, "t_hidden.npy")
        record_property(f"layer {layer}", f"{worst:.2%} off at {share:.1%} of the bytes")
        assert worst < 0.015
        assert share < 0.55


def test_every_type_gives_the_same_batches_and_passes_verify(encode, cli, source, t5):
    exact = encode(source, t5 | {"text.t.store": "float32", "text.t.padding": "zeros"})
    expected, options = one_batch(exact, caption_dropout=0.5), {"caption_dropout": 0.5}
    assert 0 < expected["dropped"].sum() < len(CAPTIONS)
    for store, dtype, bound in (("int8", torch.float16, 0.01), ("bfloat16", torch.bfloat16, 0.004)):
        out = encode(source, t5 | {"text.t.store": store})
        batch, empty = one_batch(out, **options), wdsprep.Loader(out, 2).empty_caption()["t_hidden"]
        assert batch.keys() == expected.keys()
        assert batch["t_hidden"].dtype == empty.dtype == wdsprep.Dataset(out)[4]["t_hidden"].dtype == dtype
        assert (
            (batch["t_hidden"] - expected["t_hidden"]).norm(dim=2) <= bound * expected["t_hidden"].norm(dim=2)
        ).all()
        assert torch.equal(batch["t_hidden"][batch["dropped"]][0], empty)
        cli("verify", out, "--deep", "--device", "cpu")
        mixed = [x["t_hidden"].dtype for x in wdsprep.Loader([out, encode(source, t5)], 3)]
        assert mixed == [torch.float16 if store == "int8" else torch.float32] * 4


def test_trimming_by_default_leaves_the_loaders_batches_as_they_were(encode, source, t5):
    trimmed, padded = encode(source, t5), encode(source, t5 | {"text.t.padding": "zeros"})
    assert member_bytes(trimmed, "t_hidden.npy") < 0.5 * member_bytes(padded, "t_hidden.npy")
    ours, theirs = (wdsprep.Loader(out, 3, caption_dropout=0.3) for out in (trimmed, padded))
    for first, second in [*zip(ours, theirs, strict=True), (ours.empty_caption(), theirs.empty_caption())]:
        assert first.keys() == second.keys()
        for name in ("t_hidden", "t_tokens", "t_mask"):
            torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
    only_tokens = encode(source, t5 | {"text.t.outputs": "tokens,mask"})
    assert kit.stack(only_tokens, "t_tokens").shape == (len(CAPTIONS), 160)


@pytest.mark.slow
def test_a_dataset_that_was_begun_with_zeros_goes_on_with_them(encode, cli, source, t5, tmp_path, monkeypatch):
    begin = TextEncoder.__init__

    def as_before(self, *arguments):
        begin(self, *arguments)
        self.padding = "zeros"

    with monkeypatch.context() as patch:
        patch.setattr(TextEncoder, "__init__", as_before)
        out = encode(source, t5)
    assert kit.manifest(out)["recipe"]["text"]["t"]["padding"] is None
    encode([source, captioned(tmp_path / "b.tar", CAPTIONS[:2])], t5, out=out)
    assert kit.stack(out, "t_hidden").shape == (len(CAPTIONS) + 2, 160, 520)
    cli("verify", out, "--deep", "--device", "cpu")


def test_states_beyond_float16_need_bfloat16(encode, source, tmp_path):
    model = models.t5()
    model.encoder.final_layer_norm.weight.data *= 1e6
    fields = {"vae": "none", "text.t": str(models.save(tmp_path / "loud", model, models.t5_tokenizer()))}
    for store in ("float16", "int8"):
        with pytest.raises(wdsprep.UsageError, match="too large for float16.*text.t.store=bfloat16"):
            encode(source, fields | {"text.t.store": store})
    ours = wdsprep.Dataset(encode(source, fields | {"text.t.store": "bfloat16"}))[0]
    exact = model(ours["t_tokens"][None].long()).last_hidden_state[0].detach()
    assert exact.abs().max() > 1e6
    assert kit.distance(ours["t_hidden"].float(), exact) < 0.004


def test_the_manuals_own_function_reads_both_types(encode, source, t5):
    page, names = (kit.ROOT / "docs/format.md").read_text(), {}
    exec(re.search(r"```python\n(import numpy as np\n\n\ndef unpack.*?)```", page, re.DOTALL)[1], names)
    for store in ("int8", "bfloat16"):
        out = encode(source, t5 | {"text.t.store": store})
        found = names["unpack"](kit.samples(out)[1]["t_hidden"], kit.manifest(out)["columns"]["t_hidden"])
        np.testing.assert_array_equal(found, wdsprep.Dataset(out)[1]["t_hidden"].float())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Qwen-Image", "HiDream", "Z-Image"])
def test_a_pipelines_states_can_be_stored_smaller(encode, cli, source, tmp_path, family):
    fields = {"model": pipelines.saved(tmp_path / "pipeline", family), "vae": "none", "image.size": 64}
    expected = one_batch(encode(source, fields, recipe=None), caption_dropout=0.5, pad="longest")
    for store in ("int8", "bfloat16"):
        out = encode(source, fields | {"prompt.store": store}, recipe=None)
        batch = one_batch(out, caption_dropout=0.5, pad="longest")
        assert batch.keys() == expected.keys()
        for name in (name for name in batch if name.startswith("prompt")):
            for ours, theirs in zip(batch[name], expected[name], strict=True):
                assert ours.shape == theirs.shape
                assert (ours.float() - theirs.float()).norm() <= 0.01 * theirs.float().norm()
        cli("verify", out, "--deep", "--device", "cpu")
