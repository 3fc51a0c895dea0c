"""Small random-weight models of the real classes, saved as their libraries save them."""

import functools
import json

import torch
import transformers as tf

TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}


def shaken(model):
    """Fresh norms and biases are ones and zeros, which would hide a missing or doubled one."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


@functools.cache
def clip_tokenizer(pad="<|endoftext|>"):
    """CLIP's real vocabulary, which open_clip ships."""
    from open_clip.tokenizer import SimpleTokenizer

    source, names = SimpleTokenizer(), {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {names.get(token, token): number for token, number in source.encoder.items()}
    return tf.CLIPTokenizer(vocab=vocabulary, merges=list(source.bpe_ranks), pad_token=pad, model_max_length=77)


@functools.cache
def t5_tokenizer():
    letters = [(letter, -1.0) for letter in "▁abcdefghijklmnopqrstuvwxyz0123456789!"]
    return tf.T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters], extra_ids=0)


def clip_text(projection=False, seed=0, **config):
    torch.manual_seed(seed)
    kind = tf.CLIPTextModelWithProjection if projection else tf.CLIPTextModel
    return shaken(kind(tf.CLIPTextConfig(**TINY | {"projection_dim": 12} | config)))


def whole_clip():
    torch.manual_seed(0)
    vision = TINY | {"image_size": 28, "patch_size": 7}
    return shaken(tf.CLIPModel(tf.CLIPConfig(text_config=TINY, vision_config=vision, projection_dim=12)))


def t5(width=32):
    torch.manual_seed(0)
    config = tf.T5Config(vocab_size=48, d_model=width, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    return shaken(tf.T5EncoderModel(config))


def save(path, *parts):
    for part in parts:
        part.save_pretrained(path)
    return path


OPEN_CLIP = {
    "embed_dim": 12,
    "vision_cfg": {"image_size": 28, "layers": 2, "width": 16, "head_width": 8, "patch_size": 7},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 3},
}


def open_clip_folder(path, **config):
    import open_clip
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = shaken(open_clip.CLIP(**OPEN_CLIP | config))
    path.mkdir(parents=True)
    save_file(model.state_dict(), path / "open_clip_model.safetensors")
    (path / "open_clip_config.json").write_text(json.dumps({"model_cfg": OPEN_CLIP | config}))
    return model
