"""Text encoders that bitsandbytes has quantised, as large ones are run on small devices."""

import json

import kit
import pipelines
import pytest
import torch
import transformers

from wdsprep.encoders.prompt.index import PipelineIndex
from wdsprep.encoders.prompt.parts import find_parts
from wdsprep.encoders.prompt.weights import least_bytes, read_config, without_weights


def counted_bytes(model):
    (part,) = [part for part in find_parts(PipelineIndex.find(str(model)), {}, [])[0] if part.is_encoder]
    config = read_config(part, None)
    return least_bytes(without_weights(part, config), config)


@pytest.fixture
def quantised(monkeypatch):
    """Saves a pipeline with such an encoder, and gives that encoder."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # that kernel needs wider matrices

    def save(folder, family, **settings):
        pipeline = pipelines.build(family)
        pipeline.save_pretrained(folder)
        place, config = folder / "text_encoder", transformers.BitsAndBytesConfig(**settings)
        encoder = type(pipeline.text_encoder).from_pretrained(
            place, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
        )
        encoder.save_pretrained(folder / "quantised")
        for file in (folder / "quantised").iterdir():
            file.replace(place / file.name)
        return encoder

    return save


def unpacked(encoder):
    """The numbers that a 4-bit encoder stands for, in fp32."""
    from bitsandbytes.functional import dequantize_4bit

    tensors = {}
    for name, weight in encoder.named_parameters(remove_duplicate=False):
        if state := getattr(weight, "quant_state", None):
            state.dtype = torch.float32
            tensors[name] = dequantize_4bit(weight.data, state)
        else:
            tensors[name] = weight.float()
    return tensors


FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}


def test_four_bits_bring_the_published_flux2_encoder_under_24_gb(tmp_path):
    model = pipelines.saved(tmp_path, "FLUX.2")
    path = model / "text_encoder/config.json"
    config = json.loads(path.read_text())
    config["text_config"] |= {"hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40, "head_dim": 128}
    config["text_config"] |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 131072}
    path.write_text(json.dumps(config))
    assert counted_bytes(model) == pytest.approx(2 * 22.9e9, rel=0.01)
    path.write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}})
    )
    assert counted_bytes(model) == pytest.approx(22.23e9 / 2 + 2 * 0.67e9, rel=0.01)  # the embeddings stay as they are


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [FOUR_BITS | {"llm_int8_skip_modules": ["down_proj"]}, {"load_in_8bit": True}], ids=["4", "8"]
)
def test_the_count_is_what_the_loaded_weights_take(tmp_path, quantised, settings):
    encoder = quantised(tmp_path, "Z-Image", **settings)
    taken = sum(x.numel() * min(2, x.element_size()) for x in encoder.parameters())
    assert counted_bytes(tmp_path) == taken


@pytest.mark.slow
@pytest.mark.parametrize("family", ["FLUX.2", "PixArt-Sigma"])
def test_a_four_bit_encoder_passes_the_check_and_gives_the_pipelines_states(tmp_path, encode, quantised, family):
    pipeline = pipelines.build(family)
    pipeline.text_encoder.load_state_dict(unpacked(quantised(tmp_path / "model", family, **FOUR_BITS)))
    source, fields = kit.write_tars(tmp_path / "in", 1, 2), {"model": tmp_path / "model", "vae": "none"}
    for precision, tolerance in (("fp32", 1e-3), ("bf16", 0.05)):
        out = encode(source, fields, recipe=None, precision=precision)
        assert kit.manifest(out)["runtimes"][0]["precisions"] == {"prompt": precision}
        for sample in kit.samples(out):
            with torch.no_grad():
                exact = pipeline.encode_prompt(sample["txt"], device="cpu")[0][0]
            real = slice(-5, None) if family == "FLUX.2" else slice(len(sample["prompt_hidden"]))  # not the padding
            assert kit.distance(sample["prompt_hidden"][real], exact[real]) < tolerance
