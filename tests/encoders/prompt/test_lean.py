"""The lean form computes only the tokens that are new, and gives what the pipeline gives for each caption alone."""

import contextlib
import functools

import kit
import pipelines
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsprep.encoders.base import Rows
from wdsprep.encoders.prompt import lean
from wdsprep.recipe.loading import load_recipe

CPU = torch.device("cpu")
# Line breaks and spaces at the start merge with the template's last token.
WORDS = st.sampled_from(["a", "red fox", "\n", " ", '"OPEN"', "红", "<|im_end|>", "7", "snow, " * 30])


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    @functools.cache
    def load(family):
        model = pipelines.saved(tmp_path_factory.mktemp("pipeline"), family)
        (encoder,) = load_recipe({"model": str(model), "vae": "none"}).bind()

        @torch.inference_mode()
        def encode(net, captions):
            tensors = encoder.prepare(Rows((0, 0), captions, [], names=captions)).tensors
            outputs = encoder.encode(net, {name: torch.as_tensor(x) for name, x in tensors.items()})
            return encoder.finish({name: x.numpy() for name, x in outputs.items()}, tensors), encoder.count(outputs)

        return {form.name: functools.partial(encode, form.build(encoder, CPU, torch.float32)) for form in encoder.forms}

    return load


@contextlib.contextmanager
def calls_of_the_model():
    """The rows and the tokens of each call, as its first feed-forward layer sees them."""
    shapes, layers = [], []

    def note(module, inputs):
        if type(module).__name__.endswith(("MLP", "LayerFF")):
            layers.append(module)
            if module is layers[0]:
                shapes.append(tuple(inputs[0].shape[:2]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield shapes


SLOW = [pytest.param(x, marks=pytest.mark.slow) for x in ("Qwen-Image 2.1", "Krea 2", "HunyuanImage", "Wan", "PRX")]


@pytest.mark.parametrize("family", ["Sana", "Qwen-Image", *SLOW])
@settings(max_examples=12)
@given(st.lists(st.lists(WORDS, max_size=5).map("".join), min_size=1, max_size=5))
def test_any_batch_gives_what_each_caption_gives_alone(forms, family, captions):
    ours, _ = forms(family)["lean"](captions)
    for row, caption in enumerate(captions):
        exact, _ = forms(family)["library"]([caption])
        for name in (name for name in exact if name.endswith("hidden")):
            assert ours[name][row].shape == exact[name][0].shape
            assert not exact[name][0].size or kit.distance(ours[name][row], exact[name][0]) < 1e-4


@pytest.mark.parametrize(("family", "suffix_tokens"), [("Sana", 0), ("Qwen-Image", 8)])
def test_the_start_of_the_template_is_not_computed_again(forms, family, suffix_tokens):
    forms(family)["lean"](["a dog"])
    with calls_of_the_model() as calls:
        forms(family)["lean"](["a cat", "a fox"])
    ((rows, tokens),) = calls
    assert rows == 2
    assert tokens <= len(pipelines.chat_tokenizer().tokenize(" a cat")) + suffix_tokens


@pytest.mark.parametrize("family", ["Sana", "PixArt-Sigma", "Krea 2", "Wan"])
def test_short_captions_are_not_padded_to_a_long_one(forms, family):
    captions = ["a cat", "a fox in the snow, " * 30, "a dog", "a hen in the barn, " * 30, "a cow"]
    forms(family)["lean"](["a dog"])
    with calls_of_the_model() as calls:
        forms(family)["lean"](captions)
    (short_rows, short_tokens), (long_rows, long_tokens) = calls
    assert (short_rows, long_rows) == (3, 2)
    assert short_tokens < 12 < 100 < long_tokens < 250


def test_a_cut_belongs_to_its_own_sample(tmp_path):
    """Its second tokenizer sees only the captions that quote something."""
    (encoder,) = load_recipe({"model": str(pipelines.saved(tmp_path, "HunyuanImage")), "vae": "none"}).bind()
    captions = ["a cat", 'a sign "OPEN"', "a fox " * 600, f'a sign "{"x" * 200}"']
    tensors = encoder.prepare(Rows((0, 0), captions, [], names=captions)).tensors
    with torch.inference_mode():
        outputs = encoder.encode(encoder.load(CPU, torch.float32), tensors)
    assert outputs["prompt/cuts/text_encoder"].tolist() == [0, 0, 1, 0]
    assert outputs["prompt/cuts/text_encoder_2"].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("fault", "warning"),
    [(lambda *_: 1 / 0, "the lean form failed"), (lambda real, *_: real.roll(1, 1), "away from fp32, and is not used")],
)
@pytest.mark.slow
def test_the_pipelines_own_way_takes_over_if_the_lean_form_fails(tmp_path, cli, monkeypatch, fault, warning):
    monkeypatch.setattr(lean, "_needed_places", fault)
    model, source = pipelines.saved(tmp_path / "model", "PixArt-Alpha"), kit.write_tars(tmp_path / "in", 1, 2)
    ran = cli("encode", source, "--model", model, "--vae", "none", "--out", tmp_path / "out", "--precision", "fp32")
    assert warning in ran.err
    assert kit.manifest(tmp_path / "out")["runtimes"][0]["forms"] == {"prompt": "library"}
