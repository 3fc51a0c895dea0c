"""Small diffusers pipelines of every family, with random weights and the real classes.

CLIP's vocabulary is the real one. T5's is t5-small's, and the language models' is SmolLM2's, where those download.
The rest follows the published models where their configs could be had: padding, special tokens, activations and rope.
"""

import functools
import inspect

import diffusers as df
import ftfy
import kit
import models
import pytest
import tokenizers
import torch
import transformers as tf
import video_vaes

WIDTH = 24  # its root is not a whole number, so Gemma's scale shows any rounding
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}{{ c.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
SPECIAL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]


def recent(name):
    """A class that the oldest diffusers that we allow does not have."""
    if not hasattr(df, name):
        pytest.skip(f"diffusers {df.__version__} has no {name}")
    return getattr(df, name)


def _downloaded(name, **options):
    try:
        return tf.AutoTokenizer.from_pretrained(name, **options)
    except Exception:  # the Hub's client has many ways to say that there is no network
        return None


@functools.cache
def t5_tokenizer():
    return _downloaded("google-t5/t5-small") or models.t5_tokenizer()


def _byte_tokenizer(**options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    marks = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, **marks, **options)


@functools.cache
def chat_tokenizer(side="right", length=700, bos=False):
    options = {"padding_side": side, "model_max_length": length, "add_bos_token": bos}
    options["pad_token"] = "<|endoftext|>"  # no published one pads with its end token
    tokenizer = _downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", **options) or _byte_tokenizer(**options)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = CHAT
    return tokenizer


@functools.cache
def umt5_tokenizer():
    return models.umt5_tokenizer(t5_tokenizer())


def _language(layers=4, **more):
    """The table of embeddings is longer than the vocabulary, as Qwen's and T5's are."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    return sizes | {"head_dim": 12, "num_hidden_layers": layers, "vocab_size": len(chat_tokenizer()) + 9} | more


def _rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | more}


def t5(kind="T5", width=WIDTH, vocabulary=None):
    sizes = {"vocab_size": vocabulary or len(t5_tokenizer()) + 28, "d_model": width, "d_kv": 8, "d_ff": 16}
    config = getattr(tf, f"{kind}Config")(**sizes, num_layers=2, num_heads=2, feed_forward_proj="gated-gelu")
    return getattr(tf, f"{kind}EncoderModel")(config)


def _gemma():
    return tf.Gemma2Model(tf.Gemma2Config(**_language(sliding_window=8)))


def _qwen3(kind, layers):
    return kind(tf.Qwen3Config(**_language(layers, **_rope(1e6))))


def _qwen25_vl():
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    marks = {"image_token_id": "<|image_pad|>", "vision_start_token_id": "<|vision_start|>"}
    ids = {name: chat_tokenizer().convert_tokens_to_ids(mark) for name, mark in marks.items()}
    text = _language(**_rope(1e6, mrope_section=[2, 2, 2]))
    return tf.Qwen2_5_VLForConditionalGeneration(tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids))


def _qwen3_vl(kind):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    image = chat_tokenizer().convert_tokens_to_ids("<|image_pad|>")
    text = _language(**_rope(5e6, mrope_section=[2, 2, 2], mrope_interleaved=True))
    return kind(tf.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=image))


def _mistral(kind, layers, model_type="mistral"):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = _language(layers, model_type=model_type, sliding_window=None)
    vision["model_type"] = "pixtral"
    return kind(tf.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False))


def _cleaning(tokenizer):
    """CLIP's tokenizer in transformers 4 first passed a text through ftfy. This one does too, until it is saved."""

    class CLIPTokenizer(tf.CLIPTokenizer):
        __module__ = tf.CLIPTokenizer.__module__

        def __call__(self, text, **options):
            return tokenizer(ftfy.fix_text(text) if isinstance(text, str) else [*map(ftfy.fix_text, text)], **options)

    cleaning = object.__new__(CLIPTokenizer)
    vars(cleaning).update(vars(tokenizer))
    return cleaning


def _clips(*projected, positions=77):
    """The published configs have wrong ids for the special tokens, which makes CLIP pool at the highest id."""
    parts, config = {}, {"max_position_embeddings": positions, "bos_token_id": 0, "eos_token_id": 2}
    for number, projection in enumerate(projected):
        suffix, activation = (f"_{number + 1}", "gelu") if number else ("", "quick_gelu")
        parts[f"text_encoder{suffix}"] = models.clip_text(projection, number, hidden_act=activation, **config)
        parts[f"tokenizer{suffix}"] = _cleaning(models.clip_tokenizer("!" if number else "<|endoftext|>"))
    return parts


def _kl(**config):
    return kit.small_vae(**{"scaling_factor": 0.4} | config)


def _shifted_kl():
    return _kl(shift_factor=0.2)


_STATISTICS = {"latents_mean": [0.3, -0.2, 0.1, 0.6], "latents_std": [1.5, 0.7, 2.0, 0.9]}
_VIDEO = {"base_dim": 4, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 1, **_STATISTICS}


def _flux2_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = df.AutoencoderKLFlux2(block_out_channels=(8,) * 4, latent_channels=2, norm_num_groups=4, **blocks)
    vae.bn.running_mean, vae.bn.running_var = torch.linspace(-1, 1, 8), torch.linspace(0.001, 3, 8)
    return vae


def qwen21_vae():
    return recent("AutoencoderKLQwenImage21")(**_VIDEO | {"decoder_base_dim": 4, "dim_mult": [1] * 5})


def hunyuan_vae():
    return df.AutoencoderKLHunyuanImage(3, 3, 4, (32, 32, 32), 1, 4, sample_size=64, scaling_factor=0.7)


def _dc():
    config = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 4, "qkv_multiscales": ((),) * 4}
    both = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in config.items()}
    return df.AutoencoderDC(latent_channels=4, scaling_factor=0.41, **both)


def _unet(width, **more):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1, "attention_head_dim": 2}
    return df.UNet2DConditionModel(sample_size=8, cross_attention_dim=width, **blocks, **sizes, **more)


_HEADS = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
_FLUX = _HEADS | {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 2, 2)}


def _sd():
    parts = {"unet": _unet(16), "scheduler": df.DDIMScheduler(steps_offset=1, clip_sample=False)}
    return df.StableDiffusionPipeline, _clips(False) | parts | {"vae": _kl()}


def _sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    unet = _unet(32, **added, projection_class_embeddings_input_dim=24)
    parts = {"unet": unet, "scheduler": df.EulerDiscreteScheduler(), "vae": _kl(force_upcast=False, **_STATISTICS)}
    return df.StableDiffusionXLPipeline, _clips(False, True) | parts


def _sd3():
    widths = {"joint_attention_dim": 40, "caption_projection_dim": 16, "pooled_projection_dim": 24}
    transformer = df.SD3Transformer2DModel(8, in_channels=4, out_channels=4, **_HEADS, **widths)
    parts = {"text_encoder_3": t5(width=40), "tokenizer_3": t5_tokenizer(), "transformer": transformer}
    return df.StableDiffusion3Pipeline, _clips(True, True) | parts | {"vae": _shifted_kl()}


def _flux():
    parts = {"text_encoder_2": t5(), "tokenizer_2": t5_tokenizer(), "vae": _shifted_kl()}
    parts["transformer"] = df.FluxTransformer2DModel(**_FLUX, pooled_projection_dim=16)
    return df.FluxPipeline, _clips(False) | parts


def _parts(text_encoder, tokenizer, vae, transformer, **more):
    return {"text_encoder": text_encoder, "tokenizer": tokenizer, "vae": vae, "transformer": transformer} | more


def _flux2_transformer(**more):
    config = {"in_channels": 8, "joint_attention_dim": 3 * WIDTH, "axes_dims_rope": (2, 2, 2, 2)}
    return df.Flux2Transformer2DModel(**_FLUX | config, timestep_guidance_channels=8, **more)


def _flux2():
    tokenizer = chat_tokenizer("left", 800, bos=True)  # not Sana's, whose pipeline changes its side
    processor = tf.PixtralProcessor(tf.PixtralImageProcessor(), tokenizer, chat_template=CHAT)
    encoder = _mistral(tf.Mistral3ForConditionalGeneration, 33)
    return df.Flux2Pipeline, _parts(encoder, processor, _flux2_vae(), _flux2_transformer())


def _klein():
    encoder, transformer = _qwen3(tf.Qwen3ForCausalLM, 30), _flux2_transformer(guidance_embeds=False)
    return df.Flux2KleinPipeline, _parts(encoder, chat_tokenizer(), _flux2_vae(), transformer, is_distilled=True)


def _qwen():
    config = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": WIDTH, "axes_dims_rope": (4, 2, 2)}
    transformer = df.QwenImageTransformer2DModel(**_HEADS, **config)
    return df.QwenImagePipeline, _parts(
        _qwen25_vl(), chat_tokenizer(), df.AutoencoderKLQwenImage(**_VIDEO), transformer
    )


def _qwen_edit(kind):
    images, videos = tf.Qwen2VLImageProcessor(), tf.Qwen2VLVideoProcessor()
    return kind, _qwen()[1] | {"processor": tf.Qwen2VLProcessor(images, chat_tokenizer(), videos, chat_template=CHAT)}


def _qwen21():
    config = {"in_channels": 4, "out_channels": 4, "context_in_dim": WIDTH, "axes_dims_rope": (4, 2, 2)}
    images, videos = tf.Qwen2VLImageProcessor(patch_size=16), tf.Qwen3VLVideoProcessor()
    return recent("QwenImage21Pipeline"), {
        "text_encoder": _qwen3_vl(tf.Qwen3VLForConditionalGeneration),
        "processor": tf.Qwen3VLProcessor(images, chat_tokenizer(), videos, chat_template=CHAT),
        "vae": qwen21_vae(),
        "transformer": df.QwenImage21Transformer2DModel(**_HEADS, **config),
    }


def _z_image():
    sizes = {"in_channels": 4, "dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    transformer = df.ZImageTransformer2DModel(**sizes, cap_feat_dim=WIDTH, axes_dims=[4, 2, 2])
    transformer.x_pad_token.data.normal_(), transformer.cap_pad_token.data.normal_()
    return df.ZImagePipeline, _parts(_qwen3(tf.Qwen3Model, 4), chat_tokenizer(), _shifted_kl(), transformer)


def _sana():
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    transformer = df.SanaTransformer2DModel(4, 4, **_HEADS, **cross, caption_channels=WIDTH, sample_size=8)
    return df.SanaPipeline, _parts(_gemma(), chat_tokenizer("left", bos=True), _dc(), transformer)


def _pixart(kind):
    config = {"cross_attention_dim": 16, "sample_size": 8, "caption_channels": WIDTH}
    transformer = df.PixArtTransformer2DModel(**_HEADS, **config)
    return kind, _parts(t5(), t5_tokenizer(), _kl(), transformer, scheduler=df.DDIMScheduler())


def _lumina():
    sizes = {"hidden_size": 16, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
    config = {"in_channels": 4, "multiple_of": 8, "axes_dim_rope": (4, 2, 2), "cap_feat_dim": WIDTH}
    transformer = df.Lumina2Transformer2DModel(8, **sizes, **config)
    return df.Lumina2Pipeline, _parts(_gemma(), chat_tokenizer("left", bos=True), _shifted_kl(), transformer)


def _hidream():
    config = {"caption_channels": [WIDTH, WIDTH], "text_emb_dim": 24, "axes_dims_rope": (4, 2, 2)}
    transformer = df.HiDreamImageTransformer2DModel(
        2, 4, 4, num_single_layers=1, **_HEADS, **config, max_resolution=(128, 128), llama_layers=(0, 2)
    )
    parts = {"text_encoder_3": t5(), "tokenizer_3": t5_tokenizer(), "tokenizer_4": chat_tokenizer(bos=True)}
    parts |= {"text_encoder_4": tf.LlamaForCausalLM(tf.LlamaConfig(**_language())), "transformer": transformer}
    return df.HiDreamImagePipeline, _clips(True, True, positions=248) | parts | {"vae": _shifted_kl()}


def _chroma():
    approximator = {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1}
    transformer = df.ChromaTransformer2DModel(**_FLUX, **approximator)
    return df.ChromaPipeline, _parts(t5(), t5_tokenizer(), _shifted_kl(), transformer)


def _aura():
    transformer = df.AuraFlowTransformer2DModel(8, 2, 4, 1, 1, 8, 2, WIDTH, 16, 4, 256)
    return df.AuraFlowPipeline, _parts(t5("UMT5"), t5_tokenizer(), _kl(), transformer)


def _hunyuan():
    config = {"text_embed_dim": WIDTH, "text_embed_2_dim": 16, "rope_axes_dim": (4, 4)}
    transformer = df.HunyuanImageTransformer2DModel(4, 4, **_HEADS, num_single_layers=1, num_refiner_layers=1, **config)
    glyphs = {"text_encoder_2": t5(width=16, vocabulary=384), "tokenizer_2": tf.ByT5Tokenizer()}
    return df.HunyuanImagePipeline, _parts(_qwen25_vl(), chat_tokenizer(), hunyuan_vae(), transformer, **glyphs)


def _wan_transformer(**more):
    config = {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 8, "ffn_dim": 8}
    return df.WanTransformer3DModel(**_HEADS | {"attention_head_dim": 12}, **config | more)


def _wan():
    transformer = _wan_transformer()
    return df.WanPipeline, _parts(t5("UMT5"), umt5_tokenizer(), df.AutoencoderKLWan(**_VIDEO), transformer)


def _wan_i2v():
    encoder = tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**models.TINY, image_size=28, patch_size=14))
    parts = {"image_encoder": encoder, "image_processor": tf.CLIPImageProcessor(size=28, crop_size=28)}
    parts["transformer"] = _wan_transformer(in_channels=12, image_dim=16, added_kv_proj_dim=24)
    return df.WanImageToVideoPipeline, _wan()[1] | parts


def _wan_a14b(kind, channels):
    experts = {name: _wan_transformer(in_channels=channels) for name in ("transformer", "transformer_2")}
    return kind, _wan()[1] | experts | {"boundary_ratio": 0.1}


def _wan_5b():
    return df.WanPipeline, _wan()[1] | {"vae": video_vaes.build("wan 2.2"), "expand_timesteps": True}


def _hunyuan_video():
    config = {"text_embed_dim": WIDTH, "text_embed_2_dim": 16, "image_embed_dim": 16, "rope_axes_dim": (4, 2, 2)}
    transformer = df.HunyuanVideo15Transformer3DModel(9, 4, **_HEADS, num_refiner_layers=1, **config)
    encoder = tf.Qwen2_5_VLTextModel(_qwen25_vl().config.text_config)
    more = {"text_encoder_2": t5(width=16, vocabulary=384), "tokenizer_2": tf.ByT5Tokenizer()}
    more["guider"] = df.ClassifierFreeGuidance(6.0)
    vae = video_vaes.build("hunyuanvideo 1.5")
    return df.HunyuanVideo15Pipeline, _parts(encoder, chat_tokenizer(), vae, transformer, **more)


def _hunyuan_video_i2v():
    encoder = tf.SiglipVisionModel(tf.SiglipVisionConfig(**models.TINY, image_size=32, patch_size=14))
    parts = {"image_encoder": encoder, "feature_extractor": tf.SiglipImageProcessor(size={"height": 32, "width": 32})}
    return df.HunyuanVideo15ImageToVideoPipeline, _hunyuan_video()[1] | parts


def _ltx(kind, vae):
    transformer = df.LTXVideoTransformer3DModel(4, 4, **_HEADS, cross_attention_dim=16, caption_channels=WIDTH)
    return kind, _parts(t5(), t5_tokenizer(), video_vaes.build(vae), transformer)


def _cogvideox(kind, vae="cogvideox", **more):
    """Its own size is 96x64."""
    config = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": WIDTH}
    config |= {"sample_width": 12, "sample_height": 8, "sample_frames": 17} | more
    transformer = df.CogVideoXTransformer3DModel(**_HEADS | {"attention_head_dim": 16}, **config)
    noise = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    scheduler = df.CogVideoXDDIMScheduler(clip_sample=False, **noise)
    return kind, _parts(t5(), t5_tokenizer(), video_vaes.build(vae), transformer, scheduler=scheduler)


_ROTARY = {"use_rotary_positional_embeddings": True}
_COGVIDEOX_I2V = _ROTARY | {"in_channels": 8, "use_learned_positional_embeddings": True}
_COGVIDEOX_15 = _ROTARY | {"vae": "cogvideox 1.5", "patch_size_t": 2}
_COGVIDEOX_15_I2V = _COGVIDEOX_15 | {"in_channels": 8, "ofs_embed_dim": 8, "sample_width": 20, "sample_height": 20}


def _krea():
    text = {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 8}
    text |= {"text_hidden_dim": WIDTH, "num_text_layers": 3}
    config = {"num_key_value_heads": 1, "intermediate_size": 8, "timestep_embed_dim": 8, "axes_dims_rope": (4, 2, 2)}
    transformer = recent("Krea2Transformer2DModel")(16, **_HEADS, **text, **config)
    parts = _parts(_qwen3_vl(tf.Qwen3VLModel), chat_tokenizer(), df.AutoencoderKLQwenImage(**_VIDEO), transformer)
    return df.Krea2Pipeline, parts | {"text_encoder_select_layers": (1, 2, 3)}


def _ernie():
    transformer = df.ErnieImageTransformer2DModel(16, 2, 1, 8, 8, 8, text_in_dim=WIDTH, rope_axes_dim=(4, 2, 2))
    encoder = _mistral(tf.Mistral3Model, 4, "ministral3")  # whose default rope is the published YaRN
    return df.ErnieImagePipeline, _parts(encoder, chat_tokenizer(bos=True), _flux2_vae(), transformer)


def _prx():
    from transformers.models.t5gemma import modeling_t5gemma

    half = _language(sliding_window=4096)  # longer than any caption; transformers 4 and 5 disagree on its last place
    encoder = modeling_t5gemma.T5GemmaEncoder(
        tf.T5GemmaConfig(encoder=half, decoder=half, vocab_size=half["vocab_size"]).encoder
    )
    transformer = df.PRXTransformer2DModel(4, 2, WIDTH, 16, 2.0, 2, 1, [4, 4])
    parts = _parts(encoder, chat_tokenizer("left", 256, bos=True), _shifted_kl(), transformer)
    return df.PRXPipeline, parts | {"default_sample_size": 256}


BUILDERS = {
    "SD 1.5": _sd,
    "SDXL": _sdxl,
    "SD3": _sd3,
    "FLUX.1": _flux,
    "FLUX.2": _flux2,
    "FLUX.2 Klein": _klein,
    "Qwen-Image": _qwen,
    "Qwen-Image 2.1": _qwen21,
    "Z-Image": _z_image,
    "Sana": _sana,
    "PixArt-Alpha": lambda: _pixart(df.PixArtAlphaPipeline),
    "PixArt-Sigma": lambda: _pixart(df.PixArtSigmaPipeline),
    "Lumina 2": _lumina,
    "HiDream": _hidream,
    "Chroma": _chroma,
    "AuraFlow": _aura,
    "HunyuanImage": _hunyuan,
    "Wan": _wan,
    "Krea 2": _krea,
    "ERNIE-Image": _ernie,
    "PRX": _prx,
}
EDITORS = {
    "FLUX.1 Kontext": lambda: (df.FluxKontextPipeline, _flux()[1]),
    "Qwen-Image-Edit": lambda: _qwen_edit(df.QwenImageEditPipeline),
    "Qwen-Image-Edit Plus": lambda: _qwen_edit(df.QwenImageEditPlusPipeline),
}
# One for each family that makes videos. "Wan" also serves the tests of stills.
VIDEO = {
    "Wan": _wan,
    "Wan I2V": _wan_i2v,
    "HunyuanVideo 1.5": _hunyuan_video,
    "HunyuanVideo 1.5 I2V": _hunyuan_video_i2v,
    "LTX": lambda: _ltx(df.LTXPipeline, "ltx"),
    "LTX Condition": lambda: _ltx(df.LTXConditionPipeline, "ltx 0.9.5"),
    "CogVideoX": lambda: _cogvideox(df.CogVideoXPipeline),
    "CogVideoX I2V": lambda: _cogvideox(df.CogVideoXImageToVideoPipeline, **_COGVIDEOX_I2V),
}
# The published models of those families that differ in more than their width and depth.
VIDEO_VARIANTS = {
    "Wan 2.2 A14B": lambda: _wan_a14b(df.WanPipeline, 4),
    "Wan 2.2 A14B I2V": lambda: _wan_a14b(df.WanImageToVideoPipeline, 12),
    "Wan 2.2 5B": _wan_5b,
    "CogVideoX 5B": lambda: _cogvideox(df.CogVideoXPipeline, **_ROTARY),
    "CogVideoX 1.5": lambda: _cogvideox(df.CogVideoXPipeline, **_COGVIDEOX_15),
    "CogVideoX 1.5 I2V": lambda: _cogvideox(df.CogVideoXImageToVideoPipeline, **_COGVIDEOX_15_I2V),
}


def build(family, **replaced):
    torch.manual_seed(0)
    kind, parts = (BUILDERS | EDITORS | VIDEO | VIDEO_VARIANTS)[family]()
    parts = {"scheduler": df.FlowMatchEulerDiscreteScheduler()} | parts | replaced
    required = [name for name, x in inspect.signature(kind).parameters.items() if x.default is x.empty]
    for name, part in parts.items():
        is_shaken = name == "vae" and name not in replaced and not next(part.parameters()).requires_grad  # video_vaes'
        if isinstance(part, torch.nn.Module) and not is_shaken:
            models.shaken(part).requires_grad_(False)
    pipeline = kind(**dict.fromkeys(required) | parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def saved(path, family, **replaced):
    build(family, **replaced).save_pretrained(path)
    return path
