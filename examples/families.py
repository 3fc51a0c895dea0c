"""A function for each family of pipelines, from a Loader's batch to the denoiser's prediction and its target.

Each gives the denoiser what its pipeline would. Both results have the shape of `batch["latent"]`, so a loss mask fits
them. The batch comes from `batches.on_device`, and `add_noise` from `noising.noising_for`. Read only your family's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from batches import Batch
from noising import AddNoise
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

Pair = tuple[Tensor, Tensor]  # the prediction and its target

# A distilled model is told a guidance scale, and predicts as if it were guided. Real photos are what 1 stands for.
GUIDANCE = 1.0


def unwrapped(denoiser: Module) -> Any:
    """DDP's wrapper hides the model's config."""
    return getattr(denoiser, "module", denoiser)


def guidance_for(denoiser: Module, timesteps: Tensor) -> Tensor | None:
    return torch.full_like(timesteps, GUIDANCE) if unwrapped(denoiser).config.guidance_embeds else None


def grid(latents: Tensor, patch: int) -> tuple[int, int]:
    """The rows and the columns of a picture's tokens."""
    return latents.shape[2] // patch, latents.shape[3] // patch


def as_tokens(pictures: Sequence[Tensor], patch: int) -> Tensor:
    """Latents of [B, C, h, w] become [B, tokens, C * patch * patch], row by row and one picture after the other."""
    return torch.cat([pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2) for latents in pictures], 1)


def as_latents(tokens: Tensor, like: Tensor, patch: int) -> Tensor:
    """The first picture of `tokens`, in the shape of `like`."""
    rows, columns = grid(like, patch)
    return pixel_shuffle(tokens[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), patch)


def positions(pictures: Sequence[Tensor], patch: int) -> Tensor:
    """[tokens, 3]: the number of each token's picture, its row and its column."""
    places = [
        torch.cartesian_prod(torch.tensor([number]), *map(torch.arange, grid(latents, patch)))
        for number, latents in enumerate(pictures)
    ]
    return torch.cat(places).to(pictures[0].device)


def stable_diffusion(denoiser: Module, batch: Batch, add_noise: AddNoise, **conditions: Any) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    if width := unwrapped(denoiser).config.time_cond_proj_dim:  # LCM's guidance: the sines and cosines of 1 - 1
        conditions["timestep_cond"] = pad(noisy.new_ones(len(noisy), width // 2), (width // 2, 0))
    return denoiser(noisy, timesteps, batch["prompt_hidden"], **conditions).sample, target


def sdxl(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """It is also told the photo's size, where the crop begins, and the bucket's size. Heights come first."""
    (height, width), sizes = batch["size"], []
    for record in batch["json"]:
        (top, left), (main_width, main_height) = record["crop_top_left"], record["size"]
        corner = round(top * height / main_height), round(left * width / main_width)  # the batch may be another size
        sizes.append([record["height"], record["width"], *corner, height, width])
    added = {"text_embeds": batch["prompt_pooled"], "time_ids": torch.tensor(sizes, device=batch["latent"].device)}
    return stable_diffusion(denoiser, batch, add_noise, added_cond_kwargs=added)


def sd3(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    output = denoiser(
        hidden_states=noisy,
        timestep=timesteps,
        encoder_hidden_states=batch["prompt_hidden"],
        pooled_projections=batch["prompt_pooled"],
    )
    return output.sample, target


def flux(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """And Kontext, whose control follows the target as picture 1."""
    noisy, timesteps, target = add_noise(batch["latent"])
    pictures, text = [noisy, *batch["controls"]], batch["prompt_hidden"]
    output = denoiser(
        hidden_states=as_tokens(pictures, 2),
        timestep=timesteps / 1000,
        guidance=guidance_for(denoiser, timesteps),
        encoder_hidden_states=text,
        pooled_projections=batch["prompt_pooled"],
        img_ids=positions(pictures, 2),
        txt_ids=text.new_zeros(text.shape[1], 3, dtype=torch.long),
    )
    return as_latents(output.sample, noisy, 2), target


def flux2(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """Its stored latents are in patches already. Controls are pictures 10, 20 and so on, and text has a fourth axis."""
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    pictures, text = [noisy, *batch["controls"]], batch["prompt_hidden"]
    img_ids = pad(positions(pictures, 1), (0, 1))
    img_ids[:, 0] *= 10
    output = denoiser(
        hidden_states=as_tokens(pictures, 1),
        timestep=timesteps / 1000,
        guidance=guidance_for(denoiser, timesteps),
        encoder_hidden_states=text,
        img_ids=img_ids,
        txt_ids=pad(torch.arange(text.shape[1], device=text.device)[:, None], (3, 0)),
    )
    return as_latents(output.sample, noisy, 1), target


def chroma(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    tokens, text = as_tokens([noisy], 2), batch["prompt_hidden"]
    output = denoiser(
        hidden_states=tokens,
        timestep=timesteps / 1000,
        encoder_hidden_states=text,
        attention_mask=pad(batch["prompt_mask"], (0, tokens.shape[1]), value=1),
        img_ids=positions([noisy], 2),
        txt_ids=text.new_zeros(text.shape[1], 3, dtype=torch.long),
    )
    return as_latents(output.sample, noisy, 2), target


def qwen_image(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """And Edit and Edit Plus, whose controls follow the target."""
    noisy, timesteps, target = add_noise(batch["latent"])
    pictures = [noisy, *batch["controls"]]
    output = denoiser(
        hidden_states=as_tokens(pictures, 2),
        timestep=timesteps / 1000,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_hidden_states_mask=batch["prompt_mask"],
        img_shapes=[[(1, *grid(latents, 2)) for latents in pictures]] * len(noisy),
    )
    return as_latents(output.sample, noisy, 2), target


def qwen_image_21(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """Its target comes last, and its position counts all text before it, padding too. So each sample goes in alone."""
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    pictures, count = [*batch["controls"], noisy], noisy.shape[2] * noisy.shape[3]
    tokens, used = as_tokens(pictures, 1), batch["prompt_mask"].bool()
    is_picture = batch.get("prompt_image_mask", torch.zeros_like(used)).bool()  # each such place stands for 2x2 cells
    outputs = [
        denoiser(
            hidden_states=tokens[row][None],
            timestep=timesteps[row][None] / 1000,
            encoder_hidden_states=batch["prompt_hidden"][row, used[row]][None],
            img_shapes=[[(1, *grid(latents, 1)) for latents in pictures]],
            img_mask=pad(is_picture[row, used[row]], (0, count // 4), value=True)[None],
        ).sample[:, -count:]
        for row in range(len(noisy))
    ]
    return as_latents(torch.cat(outputs), noisy, 1), target


def z_image(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """It takes lists of clips of one frame. Its time runs from the noise to the picture, so its output is negated."""
    noisy, timesteps, target = add_noise(batch["latent"])
    output = denoiser(list(noisy[:, :, None]), 1 - timesteps / 1000, batch["prompt_hidden"])
    return -torch.stack(output.sample)[:, :, 0], target


def sana(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    output = denoiser(
        hidden_states=noisy,
        timestep=timesteps * unwrapped(denoiser).config.timestep_scale,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_attention_mask=batch["prompt_mask"],
    )
    return output.sample[:, : noisy.shape[1]], target  # any further channels are a learned variance


def pixart(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    added: dict[str, Tensor | None] = {"resolution": None, "aspect_ratio": None}
    if unwrapped(denoiser).use_additional_conditions:  # Alpha's model for 1024 px is told the bucket's size
        sizes = torch.tensor([batch["size"]] * len(noisy), device=noisy.device)
        added = {"resolution": sizes, "aspect_ratio": sizes[:, :1] / sizes[:, 1:]}
    output = denoiser(
        hidden_states=noisy,
        timestep=timesteps,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_attention_mask=batch["prompt_mask"],
        added_cond_kwargs=added,
    )
    return output.sample[:, : noisy.shape[1]], target  # the other half is a learned variance, which is not trained


def lumina2(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """Its time runs from the noise to the picture, so its output is negated."""
    noisy, timesteps, target = add_noise(batch["latent"])
    output = denoiser(
        hidden_states=noisy,
        timestep=1 - timesteps / 1000,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_attention_mask=batch["prompt_mask"],
    )
    return -output.sample, target


def hidream(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """Its output is the opposite direction, so it is negated. Gradients pass its experts only in `train()`."""
    noisy, timesteps, target = add_noise(batch["latent"])
    output = denoiser(
        hidden_states=noisy,
        timesteps=timesteps,
        encoder_hidden_states_t5=batch["prompt_hidden"],
        encoder_hidden_states_llama3=batch["prompt2_hidden"],
        pooled_embeds=batch["prompt_pooled"],
    ).sample
    if denoiser.training and not unwrapped(denoiser).config.force_inference_output:  # then it is [B, C, tokens, 4]
        output = as_latents(output.transpose(1, 2).flatten(2), noisy, 2)
    return -output, target


def auraflow(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    return denoiser(noisy, batch["prompt_hidden"], timesteps / 1000).sample, target


def hunyuan_image(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """The distilled model predicts the mean direction up to `timestep_r`. Over no time, that is the plain one."""
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    timesteps, guidance = timesteps.to(noisy.dtype), guidance_for(denoiser, timesteps)
    output = denoiser(
        hidden_states=noisy,
        timestep=timesteps,
        timestep_r=timesteps if unwrapped(denoiser).config.use_meanflow else None,
        guidance=None if guidance is None else guidance * 1000,
        encoder_hidden_states=batch["prompt_hidden"],
        encoder_attention_mask=batch["prompt_mask"],
        encoder_hidden_states_2=batch["prompt2_hidden"],
        encoder_attention_mask_2=batch["prompt2_mask"],
    )
    return output.sample, target


def wan(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    """A still is a clip of one frame."""
    noisy, timesteps, target = add_noise(batch["latent"])
    return denoiser(noisy[:, :, None], timesteps, batch["prompt_hidden"]).sample[:, :, 0], target


def krea2(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    text = batch["prompt_hidden"]
    output = denoiser(
        hidden_states=as_tokens([noisy], 2),
        timestep=timesteps / 1000,
        encoder_hidden_states=text,
        encoder_attention_mask=batch["prompt_mask"],
        position_ids=pad(positions([noisy], 2), (0, 0, text.shape[1], 0)),  # the text comes first, all of it at 0
    )
    return as_latents(output.sample, noisy, 2), target


def ernie_image(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"], patch=1)
    return denoiser(noisy, timesteps, batch["prompt_hidden"], text_lens=batch["prompt_mask"].sum(1)).sample, target


def prx(denoiser: Module, batch: Batch, add_noise: AddNoise) -> Pair:
    noisy, timesteps, target = add_noise(batch["latent"])
    return denoiser(noisy, timesteps / 1000, batch["prompt_hidden"], batch["prompt_mask"]).sample, target


# By the name in a manifest's `models.prompt.family`.
FAMILIES: dict[str, Callable[[Module, Batch, AddNoise], Pair]] = {
    "SD 1.5": stable_diffusion,
    "SDXL": sdxl,
    "SD3": sd3,
    "FLUX.1": flux,
    "FLUX.1 Kontext": flux,
    "FLUX.2": flux2,
    "FLUX.2 Klein": flux2,
    "Chroma": chroma,
    "Qwen-Image": qwen_image,
    "Qwen-Image-Edit": qwen_image,
    "Qwen-Image-Edit Plus": qwen_image,
    "Qwen-Image 2.1": qwen_image_21,
    "Z-Image": z_image,
    "Sana": sana,
    "PixArt-Alpha": pixart,
    "PixArt-Sigma": pixart,
    "Lumina 2": lumina2,
    "HiDream": hidream,
    "AuraFlow": auraflow,
    "HunyuanImage": hunyuan_image,
    "Wan": wan,
    "Krea 2": krea2,
    "ERNIE-Image": ernie_image,
    "PRX": prx,
}
