"""A Qwen-Image pipeline of the published size with random weights, made with no download.

Its language model would take 15 GB of disk, so the folder has only its config, and the weights are drawn on the
device. Its tokenizer makes one token of each word, mark and line break. That gives the template's start the 34
tokens that it has with Qwen's own.
"""

import json
import random
from pathlib import Path
from typing import Any

import torch

from benchmarks.launches import qwen_image_architecture

_WORDS = ["a", "1", *(f"word{number}" for number in range(200))]
_MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# The text half of Qwen2.5-VL 7B, and how it shares a head's rotary channels among time, rows and columns.
_LANGUAGE_MODEL = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
_LANGUAGE_MODEL |= {"num_attention_heads": 28, "num_key_value_heads": 4}
_ROTARY_SHARES = [16, 24, 24]
_SMALL_LANGUAGE_MODEL = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 256}
_SMALL_LANGUAGE_MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_SMALL_ROTARY_SHARES = [2, 2, 2]


def _tokenizer() -> Any:
    import tokenizers
    import transformers

    vocabulary = {token: number for number, token in enumerate([*_MARKS, "<unknown>", *_WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\w+|[^\w ]"), "removed", invert=True)
    inner.add_special_tokens(_MARKS)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token=_MARKS[0])


def language_config(small: bool) -> Any:
    """Captions never reach the image tower, so that is as small as can be."""
    import transformers

    sizes, shares = (_SMALL_LANGUAGE_MODEL, _SMALL_ROTARY_SHARES) if small else (_LANGUAGE_MODEL, _ROTARY_SHARES)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": shares}
    text = sizes | {"rope_parameters": rope, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, dtype=torch.bfloat16)


def write_pipeline(folder: Path, small: bool) -> str:
    import diffusers
    from safetensors.torch import save_file

    vae = diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1) if small else qwen_image_architecture()
    vae.save_pretrained(folder / "vae")
    _tokenizer().save_pretrained(folder / "tokenizer")
    language_config(small).save_pretrained(folder / "text_encoder")
    # wdsprep looks in this file for the type that the weights are stored in.
    save_file({"placeholder": torch.zeros(1, dtype=torch.bfloat16)}, folder / "text_encoder/model.safetensors")
    index = {
        "_class_name": "QwenImagePipeline",
        "vae": ["diffusers", "AutoencoderKLQwenImage"],
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    return str(folder)


def random_language_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """The same weights at every call. They are drawn in bf16, as the published ones are stored."""
    import transformers

    torch.manual_seed(0)
    with device:
        model = transformers.Qwen2_5_VLForConditionalGeneration._from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.eval().requires_grad_(False)


def made_up_captions(count: int, words: int, seed: int) -> list[str]:
    """Of between half and one and a half times that many words."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(_WORDS, k=chance.randint(words // 2, words * 3 // 2))) for _ in range(count)]
