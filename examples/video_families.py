"""As families.py, for the pipelines that make videos. A batch's `latent` is [B, C, T, h, w] for all of them."""

import functools
from collections.abc import Callable

import batches
import families
import torch
from batches import Batch, Manifest
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from families import Pair, unwrapped
from noising import AddNoise
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

Predict = Callable[[Module, Batch, AddNoise], Pair]


def first_frame(batch: Batch) -> Tensor:
    """[B, C, 1, h, w]. It has a column of its own only where the start of `latent` is not what the pipeline takes."""
    return batch["first_latent"][:, :, None] if "first_latent" in batch else batch["latent"][:, :, :1]


def then_zeros(first: Tensor, like: Tensor) -> Tensor:
    """As many frames as `like` has."""
    return pad(first, (0, 0, 0, 0, 0, like.shape[2] - 1))


def first_frame_mask(like: Tensor, channels: int = 1) -> Tensor:
    """Ones in the first frame, and zeros in all others."""
    return then_zeros(like.new_ones(len(like), channels, 1, *like.shape[3:]), like)


def starting_with(first: Tensor, clips: Tensor) -> Tensor:
    return torch.cat([first[:, :, :1].to(clips.dtype), clips[:, :, 1:]], 2)


def wan(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    return denoiser(noisy, timesteps, batch["prompt_hidden"]).sample, target


def wan_i2v(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """Wan 2.1 and 2.2 A14B. The mask has a channel for each of a cell's four frames. Only 2.1 has CLIP's states."""
    if unwrapped(denoiser).config.in_channels == batch["latent"].shape[1]:
        return wan_5b_i2v(denoiser, batch, add_noise)
    noisy, timesteps, target = add_noise(batch["latent"])
    inputs = torch.cat([noisy, first_frame_mask(noisy, 4), batch["first_latent"]], 1)
    return denoiser(inputs, timesteps, batch["prompt_hidden"], batch.get("first_hidden")).sample, target


def wan_5b_i2v(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """The first frame stays clean, and its tokens have the timestep 0. It is given, so it has no loss."""
    noisy, timesteps, target = add_noise(batch["latent"])
    is_noisy = 1 - first_frame_mask(noisy)[:, :, :, ::2, ::2].flatten(1)
    output = denoiser(starting_with(first_frame(batch), noisy), timesteps[:, None] * is_noisy, batch["prompt_hidden"])
    return starting_with(target, output.sample.float()), target


def hunyuan_video(denoiser: Module, batch: Batch, add_noise: AddNoise, from_first_frame: bool = False) -> Pair:
    """With no first frame, it gets zeros in the place of that frame's latent, its mask and its states."""
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    config, timesteps = unwrapped(denoiser).config, timesteps.to(noisy.dtype)
    if from_first_frame:
        first, mask, states = then_zeros(first_frame(batch), noisy), first_frame_mask(noisy), batch["first_hidden"]
    else:
        first, mask = torch.zeros_like(noisy), torch.zeros_like(noisy[:, :1])
        states = noisy.new_zeros(len(noisy), 1, config.image_embed_dim)  # it masks them out, however many they are
    output = denoiser(
        hidden_states=torch.cat([noisy, first, mask], 1),
        timestep=timesteps,
        timestep_r=timesteps if config.use_meanflow else None,
        image_embeds=states,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_attention_mask=batch["prompt_mask"],
        encoder_hidden_states_2=batch["prompt2_hidden"],
        encoder_attention_mask_2=batch["prompt2_mask"],
    )
    return output.sample, target


def ltx(denoiser: Module, batch: Batch, add_noise: AddNoise, from_first_frame: bool = False, lag: int = 0) -> Pair:
    """A token's place is in seconds and pixels. LTXConditionPipeline dates a cell `lag` frames earlier."""
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    timesteps = timesteps[:, None]
    if from_first_frame:  # it stays clean, with the timestep 0
        noisy = starting_with(first_frame(batch), noisy)
        timesteps = timesteps * (1 - first_frame_mask(noisy).flatten(1))
    cells = torch.cartesian_prod(*(torch.arange(size, device=noisy.device) for size in noisy.shape[2:])).T
    seconds = (8 * cells[0] - lag).clamp(min=0) / batch["fps"][:, None]
    output = denoiser(
        hidden_states=noisy.flatten(2).transpose(1, 2),
        timestep=timesteps,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_attention_mask=batch["prompt_mask"],
        video_coords=torch.cat([seconds[:, None], 32 * cells[1:].expand(len(noisy), -1, -1)], 1),
    )
    prediction = output.sample.transpose(1, 2).unflatten(2, noisy.shape[2:])
    return starting_with(target, prediction.float()) if from_first_frame else prediction, target


def cogvideox_positions(denoiser: Module, latents: Tensor) -> tuple[Tensor, Tensor] | None:
    """The 2B model adds its positions itself."""
    config = unwrapped(denoiser).config
    if not config.use_rotary_positional_embeddings:
        return None
    grid = latents.shape[3] // config.patch_size, latents.shape[4] // config.patch_size
    rows, columns = config.sample_height // config.patch_size, config.sample_width // config.patch_size
    embed = functools.partial(get_3d_rotary_pos_embed, config.attention_head_dim, device=latents.device)
    if config.patch_size_t:
        return embed(None, grid, latents.shape[2] // config.patch_size_t, grid_type="slice", max_size=(rows, columns))
    return embed(get_resize_crop_region_for_grid(grid, columns, rows), grid, latents.shape[2])


def cogvideox(denoiser: Module, batch: Batch, add_noise: AddNoise, from_first_frame: bool = False) -> Pair:
    """It takes time before the channels. 1.5 has patches of two frames, so an odd clip's first comes twice."""
    config, latents = unwrapped(denoiser).config, batch["latent"]
    extra = -latents.shape[2] % (config.patch_size_t or 1)
    noisy, timesteps, target = add_noise(torch.cat([latents[:, :, :1]] * extra + [latents], 2))
    inputs = torch.cat([noisy, then_zeros(first_frame(batch), noisy)], 1) if from_first_frame else noisy
    output = denoiser(
        hidden_states=inputs.transpose(1, 2),
        timestep=timesteps,
        encoder_hidden_states=batch["prompt_hidden"],
        image_rotary_emb=cogvideox_positions(denoiser, noisy),
        ofs=noisy.new_full((1,), 2.0) if config.ofs_embed_dim else None,
    )
    return output.sample.transpose(1, 2)[:, :, extra:], target[:, :, extra:]


# By the name in a manifest's `models.prompt.family`.
FAMILIES: dict[str, Predict] = {
    "Wan": wan,
    "Wan I2V": wan_i2v,
    "HunyuanVideo 1.5": hunyuan_video,
    "HunyuanVideo 1.5 I2V": functools.partial(hunyuan_video, from_first_frame=True),
    "LTX": ltx,
    "LTX Condition": functools.partial(ltx, lag=7),
    "CogVideoX": cogvideox,
    "CogVideoX I2V": functools.partial(cogvideox, from_first_frame=True),
}
# For the models that serve both tasks. Of Wan's, that is 2.2 TI2V-5B alone.
FROM_FIRST_FRAME: dict[str, Predict] = {
    "Wan": wan_5b_i2v,
    "LTX": functools.partial(ltx, from_first_frame=True),
    "LTX Condition": functools.partial(ltx, from_first_frame=True, lag=7),
}


def of_stills(predict: Predict, denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """A still is a clip of one frame, at any rate."""
    latents = batch["latent"][:, :, None]
    rates = torch.ones(len(latents), device=latents.device)
    prediction, target = predict(denoiser, batch | {"latent": latents, "fps": rates}, add_noise)
    return prediction[:, :, 0], target[:, :, 0]


def function_for(manifest: Manifest, from_first_frame: bool = False) -> Predict:
    """Of any dataset's family, also one that makes pictures."""
    family, has_clips = batches.family_of(manifest), bool(manifest["recipe"]["video"])
    if from_first_frame and not family.endswith("I2V"):
        is_wan_for_text = family == "Wan" and manifest["columns"]["latent"]["stride"] != 16
        if family not in FROM_FIRST_FRAME or is_wan_for_text or not has_clips:
            raise ValueError("--from-first-frame needs a video dataset, and a model that can start from a picture")
        return FROM_FIRST_FRAME[family]
    if has_clips:
        return FAMILIES[family]
    return families.FAMILIES.get(family) or functools.partial(of_stills, FAMILIES[family])
