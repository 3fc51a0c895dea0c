"""Runs in .venv/trainers, with musubi-tuner on its path: `in_musubi.py JOB RESULT`. See test_own_code.py.

Only the loading of the models is ours, since the trainer's own loaders take none but the published sizes.
"""

import argparse
import importlib
import json
import multiprocessing
import tempfile
import types
from pathlib import Path
from unittest import mock

import outside_kit as kit
import torch
import torchvision
from musubi_tuner import cache_latents, cache_text_encoder_outputs
from musubi_tuner.dataset import config_utils
from musubi_tuner.training.parser_common import setup_parser_common
from safetensors.torch import load_file

CPU = torch.device("cpu")


def module(name):
    with mock.patch("torch.cuda.current_device", lambda: 0):  # Wan's text encoder asks at import
        return importlib.import_module(f"musubi_tuner.{name}")


def bare(kind, **attributes):
    """An instance whose own constructor would load published weights."""
    instance = object.__new__(kind)
    if isinstance(instance, torch.nn.Module):
        torch.nn.Module.__init__(instance)
    for name, value in attributes.items():
        setattr(instance, name, value)
    return instance


def video_vae_config(pipeline):
    names = "base_dim", "z_dim", "dim_mult", "num_res_blocks", "latents_mean", "latents_std"
    return {name: pipeline.vae_config[name] for name in names}


def qwen_vae(pipeline):
    vae = module("qwen_image.qwen_image_autoencoder_kl").AutoencoderKLQwenImage(**video_vae_config(pipeline))
    vae.load_state_dict(pipeline.vae_weights)
    return vae.eval()


def qwen_image(pipeline, arguments, latents, text):
    module("qwen_image.qwen_image_utils").resolve_model_version_args(arguments)
    vae, encoder, tokenizer = qwen_vae(pipeline), pipeline.encoder(), pipeline.tokenizer()
    processor = pipeline.processor("processor") if arguments.is_edit else None
    return (
        "qie" if arguments.is_edit else "qi",
        lambda batch: latents(vae, batch, False),
        lambda batch: text(tokenizer, encoder, processor, arguments.model_version, batch, CPU, None),
    )


def krea2(pipeline, arguments, latents, text):
    vae, tokenizer = qwen_vae(pipeline), pipeline.tokenizer()
    kind, layers = module("krea2.krea2_encoder").Qwen3VLConditioner, pipeline.index["text_encoder_select_layers"]
    encoder = kind(pipeline.encoder(), tokenizer, tokenizer, select_layers=layers)
    return "kr2", lambda batch: latents(vae, batch), lambda batch: text(encoder, batch)


def zimage(pipeline, arguments, latents, text):
    vae = module("zimage.zimage_autoencoder").AutoencoderKL(**pipeline.vae_config)
    vae.load_state_dict(pipeline.vae_weights)
    tokenizer, encoder = pipeline.tokenizer(), pipeline.encoder()
    return "zi", lambda batch: latents(vae.eval(), batch), lambda batch: text(tokenizer, encoder, batch, CPU)


def flux_2(pipeline, arguments, latents, text):
    models, utils = module("flux_2.flux2_models"), module("flux_2.flux2_utils")
    vae = pipeline.into(models.AutoEncoder(models.AutoEncoderParams(**pipeline.original_vae_config)))
    if arguments.model_version == "dev":
        encoder = bare(utils.Mistral3Embedder, mistral3=pipeline.encoder(), tokenizer=pipeline.processor("tokenizer"))
    else:
        encoder = utils.Qwen3Embedder(pipeline.tokenizer(), pipeline.encoder())
    info = utils.FLUX2_MODEL_INFO[arguments.model_version]
    name = info.architecture_full
    return info.architecture, lambda batch: latents(vae, batch, name), lambda batch: text(encoder, batch, CPU, name)


def flux_kontext(pipeline, arguments, latents, text):
    vae = pipeline.flux_vae(module("flux.flux_models"))
    parts = pipeline.tokenizer("_2"), pipeline.encoder("_2"), pipeline.tokenizer(), pipeline.encoder()
    return "fk", lambda batch: latents(vae, batch), lambda batch: text(*parts, batch, CPU)


def wan_vae(pipeline):
    config, own = pipeline.vae_config, module("wan.modules.vae")
    downsampling = config["temperal_downsample"]
    model = own.WanVAE_(config["base_dim"], config["z_dim"], config["dim_mult"], temperal_downsample=downsampling)
    names = module("qwen_image.qwen_image_utils").convert_comfyui_state_dict({x: x for x in model.state_dict()})
    model.load_state_dict({theirs: pipeline.vae_weights[name] for name, theirs in names.items()})
    scale = [torch.tensor(config["latents_mean"]), 1 / torch.tensor(config["latents_std"])]
    return bare(own.WanVAE, model=model.eval(), scale=scale, device=CPU, dtype=torch.float32)


def wan_text_encoder(pipeline):
    config, own = pipeline.encoder().config, module("wan.modules.t5")
    sizes = config.d_model, config.d_kv * config.num_heads, config.d_ff, config.num_heads, config.num_layers
    model = own.T5Encoder(config.vocab_size, *sizes, config.relative_attention_num_buckets, shared_pos=False)
    names = {
        "shared": "token_embedding",
        "encoder.final_layer_norm": "norm",
        "encoder.block": "blocks",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        "layer.0.layer_norm": "norm1",
        "layer.1.layer_norm": "norm2",
        "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
        "layer.1.DenseReluDense.wi_1": "ffn.fc1",
        "layer.1.DenseReluDense.wo": "ffn.fc2",
    }
    weights = load_file(pipeline.folder / "text_encoder/model.safetensors")
    weights.pop("encoder.embed_tokens.weight", None)
    for ours, theirs in names.items():
        weights = {name.replace(ours, theirs): value for name, value in weights.items()}
    model.load_state_dict(weights)
    tokenizer = own.HuggingfaceTokenizer(str(pipeline.folder / "tokenizer"), 512, "whitespace")
    return bare(own.T5EncoderModel, model=model.eval(), tokenizer=tokenizer)


def wan_clip(pipeline):
    folder, own = pipeline.folder / "image_encoder", module("wan.modules.clip")
    config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    names = "image_size", "patch_size", "hidden_size", "projection_dim", "num_attention_heads", "num_hidden_layers"
    side, patch, width, *more = map(config.get, names)
    model = own.VisionTransformer(side, patch, width, config["intermediate_size"] / width, *more)
    names = {
        "vision_model.": "",
        "embeddings.class_embedding": "cls_embedding",
        "embeddings.position_embedding.weight": "pos_embedding",
        "embeddings.patch": "patch",
        "pre_layrnorm": "pre_norm",
        "post_layernorm": "post_norm",
        "visual_projection.weight": "head",
        "encoder.layers": "transformer",
        "layer_norm": "norm",
        "self_attn.out_proj": "attn.proj",
        "self_attn.q_proj": "attn.to_qkv",
        "fc1": "0",
        "fc2": "2",
    }
    for name in [name for name in stored if "q_proj" in name]:
        stored[name] = torch.cat([stored.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"])
    for ours, theirs in names.items():
        stored = {name.replace(ours, theirs): value for name, value in stored.items()}
    model.load_state_dict({name: stored[name].reshape(x.shape) for name, x in model.state_dict().items()})
    processor = json.loads((pipeline.folder / "image_processor/preprocessor_config.json").read_text())
    steps = [torchvision.transforms.Normalize(processor["image_mean"], processor["image_std"])]
    in_float32 = torch.autocast("cpu", enabled=False)(model.eval().forward)  # the trainer asks for float16
    whole = types.SimpleNamespace(image_size=side, visual=in_float32)
    return bare(own.CLIPModel, model=whole, transforms=torchvision.transforms.Compose(steps), device=CPU)


def wan(pipeline, arguments, latents, text):
    """What is cached follows from the printed task, as it does in training."""
    vae, encoder, is_i2v = wan_vae(pipeline), wan_text_encoder(pipeline), "i2v" in arguments.task
    clip = wan_clip(pipeline) if is_i2v and not module("wan.configs").WAN_CONFIGS[arguments.task].v2_2 else None
    return "wan", lambda batch: latents(vae, clip, is_i2v, batch), lambda batch: text(encoder, batch, CPU, None)


def datasets_of(config, architecture, training):
    generator = config_utils.BlueprintGenerator(config_utils.ConfigSanitizer())
    blueprint = generator.generate(config, argparse.Namespace(), architecture=architecture)
    epoch = multiprocessing.Value("i", 0)
    return config_utils.generate_dataset_group_by_blueprint(blueprint.dataset_group, training, shared_epoch=epoch)


def batches(config, architecture):
    """Each batch as a list of its items, each with its name."""
    config["general"]["batch_size"] = 2
    for dataset in datasets_of(config, architecture, training=True).datasets:
        manager = dataset.batch_manager
        for number, (bucket, place) in enumerate(manager.bucket_batch_indices):
            batch, items = dataset[number], manager.buckets[bucket][2 * place : 2 * place + 2]
            del batch["timesteps"]
            yield [(x.item_key, {name: rows[at].numpy() for name, rows in batch.items()}) for at, x in enumerate(items)]


def cached_by_itself(job, architecture, encode_latents, encode_text):
    with tempfile.TemporaryDirectory() as cache:
        own = [{"image_jsonl_file": job["listing"], "cache_directory": cache}]
        if "videos" in job:
            longest = {"frame_extraction": "full", "max_frames": 9, "source_fps": 16.0}
            own.append({"video_jsonl_file": job["videos"], "cache_directory": f"{cache}/videos"} | longest)
        config = {"general": {"resolution": job["size"], "enable_bucket": True}, "datasets": own}
        datasets = datasets_of(config, architecture, training=False).datasets
        options = argparse.Namespace(num_workers=4, skip_existing=False, batch_size=None, keep_cache=False)
        cache_latents.encode_datasets(datasets, encode_latents, options)
        known = cache_text_encoder_outputs.prepare_cache_files_and_paths(datasets)
        process = cache_text_encoder_outputs.process_text_encoder_batches
        process(4, False, None, datasets, *known, encode_text, requires_content=architecture == "qie")
        return list(batches(config, architecture))


def run(job):
    script, *words = job["command"]
    name = Path(script).name.removesuffix("_train_network.py")
    trainer = module(Path(script).stem)
    (add_arguments,) = [x for n, x in vars(trainer).items() if n.endswith("_setup_parser")]
    arguments = add_arguments(setup_parser_common()).parse_args(words)
    module(arguments.network_module)
    steps = [module(f"{name}_cache_{x}").encode_and_save_batch for x in ("latents", "text_encoder_outputs")]
    architecture, *encoders = globals()[name](kit.Pipeline(job["pipeline"]), arguments, *steps)
    ours = list(batches(config_utils.load_user_config(arguments.dataset_config), architecture))
    return ours, kit.with_each_noise(lambda: cached_by_itself(job, architecture, *encoders), job["draws"])


if __name__ == "__main__":
    kit.main(run)
