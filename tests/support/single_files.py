"""Writes small pipelines as single files, under the names that the original programs give their tensors."""

import re

import torch
from safetensors.torch import save_file

_DENOISER = "model.diffusion_model."
_READS_TEXT = f"{_DENOISER}input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight"
# Of the denoiser, only the tensors by which a model is recognised, in their published shapes.
_MARKS = {
    "SD 1.5": {_READS_TEXT: (320, 768)},
    "SD 2": {_READS_TEXT: (320, 1024)},
    "SDXL": {f"{_DENOISER}label_emb.0.0.bias": (1280,)},
    "SD3": {
        f"{_DENOISER}joint_blocks.0.context_block.adaLN_modulation.1.bias": (9216,),
        f"{_DENOISER}pos_embed": (1, 36864, 1),
    },
    "FLUX.1": {f"{_DENOISER}double_blocks.0.img_attn.norm.key_norm.scale": (128,)},
}


def _renamed(tensors, rules):
    for old, new in rules:
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def _under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def vae_tensors(vae):
    last = len(vae.config.block_out_channels) - 1
    rules = [
        (r"up_blocks\.(\d)", lambda match: f"up.{last - int(match[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"(down|up)samplers\.0", r"\1sample"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"to_([qkv])", r"\1"),
        (r"to_out\.0", "proj_out"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
    ]
    tensors = _renamed(vae.state_dict(), rules)
    return {name: x[:, :, None, None] if x.ndim == 2 else x for name, x in tensors.items()}


def clip_tensors(model):
    return _renamed(model.state_dict(), [(r"^(?!text_model|text_projection)", "text_model.")])


def _open_clip_tensors(model):
    rules = [
        (r"^text_model\.", ""),
        (r"embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"embeddings\.", ""),
        (r"encoder\.layers", "transformer.resblocks"),
        ("final_layer_norm", "ln_final"),
        ("layer_norm", "ln_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("self_attn", "attn"),
    ]
    tensors = _renamed(model.state_dict(), rules)
    for name in [name for name in tensors if "q_proj" in name]:
        joined = torch.cat([tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"])
        tensors[name.replace("q_proj.", "in_proj_")] = joined
    if "text_projection.weight" in tensors:
        tensors["text_projection"] = tensors.pop("text_projection.weight").T
    return tensors


def _text_tensors(family, pipeline):
    if family == "SD 1.5":
        return _under("cond_stage_model.transformer.", clip_tensors(pipeline.text_encoder))
    if family == "SD 2":
        return _under("cond_stage_model.model.", _open_clip_tensors(pipeline.text_encoder))
    if family == "SDXL":
        first = _under("conditioner.embedders.0.transformer.", clip_tensors(pipeline.text_encoder))
        return first | _under("conditioner.embedders.1.model.", _open_clip_tensors(pipeline.text_encoder_2))
    tensors = _under("text_encoders.clip_l.transformer.", clip_tensors(pipeline.text_encoder))
    if family == "FLUX.1":
        return tensors | _under("text_encoders.t5xxl.transformer.", pipeline.text_encoder_2.state_dict())
    tensors |= _under("text_encoders.clip_g.transformer.", clip_tensors(pipeline.text_encoder_2))
    return tensors | _under("text_encoders.t5xxl.transformer.", pipeline.text_encoder_3.state_dict())


def checkpoint_tensors(family, pipeline):
    marks = {name: torch.zeros(shape) for name, shape in _MARKS[family].items()}
    vae = _under("vae." if family == "FLUX.1" else "first_stage_model.", vae_tensors(pipeline.vae))
    return marks | vae | _text_tensors(family, pipeline)


def whole_sd_tensors(pipeline):
    """With its UNet of one level, and so without the marks of a published one."""
    resnet = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    resnet |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
    rules = [
        (r"(resnets\.\d\.)(\w+)", lambda match: match[1] + resnet[match[2]]),
        (r"time_embedding\.linear_(\d)", lambda match: f"time_embed.{2 * int(match[1]) - 2}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"middle_block.{2 * int(match[1])}"),
        (r"mid_block\.attentions\.0", "middle_block.1"),
        (r"down_blocks\.0\.resnets\.0", "input_blocks.1.0"),
        (r"down_blocks\.0\.attentions\.0", "input_blocks.1.1"),
        (r"up_blocks\.0\.resnets\.(\d)", r"output_blocks.\1.0"),
        (r"up_blocks\.0\.attentions\.(\d)", r"output_blocks.\1.1"),
        ("conv_in", "input_blocks.0.0"),
        ("conv_norm_out", "out.0"),
        ("conv_out", "out.2"),
    ]
    rest = {name: x for name, x in checkpoint_tensors("SD 1.5", pipeline).items() if name != _READS_TEXT}
    return rest | _under(_DENOISER, _renamed(pipeline.unet.state_dict(), rules))


def write(path, tensors):
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    if path.suffix == ".safetensors":
        save_file(tensors, path)
    else:
        torch.save({"state_dict": tensors, "global_step": 7}, path)
    return path
