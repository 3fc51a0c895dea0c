"""Small random-weight models of the real classes, saved as their libraries save them."""

import copy
import functools
import json

import tokenizers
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


def umt5_tokenizer(t5):
    """A T5's vocabulary, with the special tokens and the rules of UMT5's published tokenizer.json."""
    pad, end, unknown, *pieces = map(tuple, json.loads(t5.backend_tokenizer.to_str())["model"]["vocab"])
    vocabulary = [pad, end, ("<s>", 0.0), unknown, *(x for x in pieces if not x[0].startswith("<extra_id_"))]
    tokenizer = tf.T5Tokenizer(vocab=vocabulary, extra_ids=0, bos_token="<s>")
    tokenizer.backend_tokenizer.model = tokenizers.models.Unigram(vocabulary, unk_id=3)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return tokenizer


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


def captioner(path):
    """A vision-language model of SmolVLM's class. Its few words follow from the picture and from the prompt."""
    special = ["<pad>", "<unk>", "<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    words = [*special, "User", "Assistant", *(f"{start}{end}" for start in "bdklmnst" for end in "aeiou")]
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>", unk_token="<unk>")
    template = (
        "{% for message in messages %}User {% for part in message['content'] %}"
        "{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}<end_of_utterance>{% endfor %}Assistant"
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    pictures = tf.Idefics3ImageProcessor(do_image_splitting=False, **sizes)
    processor = tf.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=template)
    torch.manual_seed(0)
    text = {"model_type": "llama", "vocab_size": len(words), "pad_token_id": 0, "initializer_range": 0.3, **TINY}
    vision = {"image_size": 32, "patch_size": 8, "initializer_range": 0.3, **TINY}
    config = tf.Idefics3Config(vision_config=vision, text_config=text, image_token_id=4, pad_token_id=0, scale_factor=2)
    config.initializer_range = 0.3
    model = tf.Idefics3ForConditionalGeneration(config)
    model.generation_config.eos_token_id, model.generation_config.min_new_tokens = [3, 9, 10, 11], 3
    model.generation_config.suppress_tokens = [0, 1, 2, 4, 5, 6]
    return save(path, model, processor)


def decoder(kind):
    """Gemma 2's window is shorter than the captions, so a mask that forgot it would show."""
    torch.manual_seed(0)
    config = TINY | {"vocab_size": 48, "num_key_value_heads": 1, "head_dim": 8}
    window = {"sliding_window": 3} if kind == "Gemma2" else {}
    return shaken(getattr(tf, f"{kind}Model")(getattr(tf, f"{kind}Config")(**config, **window)))


def classifier(path, labels=("normal", "nsfw"), **config):
    torch.manual_seed(0)
    settings = tf.ViTConfig(**TINY, image_size=32, patch_size=8, id2label=dict(enumerate(labels)), **config)
    return save(path, shaken(tf.ViTForImageClassification(settings)), tf.ViTImageProcessor(size=32))


def timm_classifier(path):
    import timm

    torch.manual_seed(0)
    model = shaken(timm.create_model("test_resnet", num_classes=2))
    timm.models.save_for_hf(model, path, {"label_names": ["clean", "watermark"]}, safe_serialization=True)
    return model


def clip_with_processor(path):
    return save(path, whole_clip(), clip_tokenizer(), tf.CLIPImageProcessor(size=28, crop_size=28))


def siglip_with_processor(path):
    torch.manual_seed(0)
    config = tf.SiglipConfig(text_config=TINY | {"vocab_size": 48}, vision_config=TINY | {"image_size": 32})
    tokenizer = copy.deepcopy(t5_tokenizer())
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids"]  # as the real one's
    processor = tf.SiglipImageProcessor(size={"height": 32, "width": 32})
    return save(path, shaken(tf.SiglipModel(config)), tokenizer, processor)


def _timm_vit(path):
    import timm

    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    torch.save(timm.create_model("vit_tiny_patch16_224", **arguments).state_dict(), path.with_suffix(".pth"))
    return {"model": f"timm:vit_tiny_patch16_224/{path}.pth", "family": "dino", "timm_arguments": arguments}


def _open_clip(path):
    open_clip_folder(path)
    return f"open_clip:{path}"


def _vision(kind, config, patch):
    def build(path):
        return str(save(path, getattr(tf, kind)(getattr(tf, config)(**TINY, image_size=4 * patch, patch_size=patch))))

    return "vision.v", build


def _text(model, tokenizer=t5_tokenizer, **settings):
    return "text.t", lambda path: {"model": str(save(path, model(), tokenizer())), "max_length": 12, **settings}


def _vae(kind, **config):
    def build(path):
        import diffusers

        return str(save(path, getattr(diffusers, kind)(**config)))

    return "vae", build


_PLUGINS = """
import torch

class Codes(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 8, 8)

    def forward(self, x):
        y = super().forward(x)
        return {"features": y, "best": y.mean((2, 3)).argmax(1)}

class Vae(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 8, 8)

    def encode(self, x):
        return self(x), self(x).exp()
"""


def _plugin(name):
    def build(path):
        path.with_suffix(".py").write_text(_PLUGINS)
        return {"use": f"{path}.py:{name}"}

    return build


_KL = {"block_out_channels": (8, 8), "norm_num_groups": 4}
_KL |= {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
_VIDEO = {"base_dim": 4, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1}
_VIDEO |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
_DC = {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in (("block_out_channels", (8, 16)), ("layers_per_block", (1, 1)), ("qkv_multiscales", ((), ())))
}
# A recipe's field, and a function that saves a model at a path and gives the field's value.
EVERY_KIND = {
    "kl": _vae("AutoencoderKL", **_KL),
    "flux2": _vae("AutoencoderKLFlux2", **_KL, latent_channels=2),
    "tiny": _vae("AutoencoderTiny", encoder_block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4),
    "dc": _vae("AutoencoderDC", **_DC, latent_channels=4),
    "qwen-image": _vae("AutoencoderKLQwenImage", **_VIDEO),
    "wan": _vae("AutoencoderKLWan", **_VIDEO),
    "clip text": _text(clip_text, clip_tokenizer),
    "masked clip text": _text(clip_text, clip_tokenizer, attention_mask=True),
    "siglip text": _text(lambda: tf.SiglipTextModel(tf.SiglipTextConfig(**TINY, vocab_size=48))),
    "t5 text": _text(t5),
    "qwen3 text": _text(lambda: decoder("Qwen3")),
    "unmasked qwen3 text": _text(lambda: decoder("Qwen3"), attention_mask=False),
    "gemma2 text": _text(lambda: decoder("Gemma2"), padding="computed"),
    "open_clip text": ("text.t", _open_clip),
    "dinov2": _vision("Dinov2Model", "Dinov2Config", 14),
    "dinov2 with registers": _vision("Dinov2WithRegistersModel", "Dinov2WithRegistersConfig", 14),
    "dino": _vision("ViTModel", "ViTConfig", 8),
    "mae": _vision("ViTMAEModel", "ViTMAEConfig", 8),
    "ijepa": _vision("IJepaModel", "IJepaConfig", 14),
    "clip": _vision("CLIPVisionModel", "CLIPVisionConfig", 7),
    "siglip": _vision("SiglipVisionModel", "SiglipVisionConfig", 4),
    "plug-in": ("custom.c", _plugin("Codes")),
    "plug-in vae": ("vae", _plugin("Vae")),
    "timm": ("vision.v", _timm_vit),
    "open_clip": ("vision.v", _open_clip),
    "int8 states": _text(t5, store="int8"),
    "bfloat16 states": _text(t5, store="bfloat16"),
    "classifier": ("scorers.nsfw", lambda path: str(classifier(path))),
    "clip fit": ("scorers.fit", lambda path: str(clip_with_processor(path))),
    "siglip fit": ("scorers.fit", lambda path: str(siglip_with_processor(path))),
    "open_clip fit": ("scorers.fit", _open_clip),
}


def encoder_fields(kind, path):
    """Adds that encoder to a recipe."""
    field, build = EVERY_KIND[kind]
    return {field: build(path)}


def fields_for(kind, path):
    """For a recipe with that one encoder."""
    return {"vae": "none", "image.size": 32, "image.flip": True} | encoder_fields(kind, path)
