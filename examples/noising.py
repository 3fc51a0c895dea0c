"""Adds noise to latents, and says what a denoiser should make of the result. A pipeline's scheduler decides both."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import diffusers
import torch
from torch import Tensor


class Noised(NamedTuple):
    noisy: Tensor  # in the latents' own type
    timesteps: Tensor  # as a scheduler counts them: from 0 for no noise to 1,000 for nothing but noise
    target: Tensor  # in float32


class AddNoise(Protocol):
    def __call__(self, latents: Tensor, patch: int = 2) -> Noised:
        """A token of the denoiser covers `patch` by `patch` cells of a latent."""


@dataclass
class Diffusion:
    """The denoiser predicts the noise, the velocity or the clean latents. Every timestep is equally likely."""

    scheduler: diffusers.DDPMScheduler

    def __call__(self, latents: Tensor, patch: int = 2) -> Noised:
        clean, config = latents.float(), self.scheduler.config
        noise = torch.randn_like(clean)
        timesteps = torch.randint(config.num_train_timesteps, (len(clean),), device=clean.device)
        velocity = self.scheduler.get_velocity(clean, noise, timesteps)
        target = {"epsilon": noise, "v_prediction": velocity, "sample": clean}[config.prediction_type]
        return Noised(self.scheduler.add_noise(clean, noise, timesteps).to(latents.dtype), timesteps, target)


@dataclass
class FlowMatching:
    """The latents move to the noise on a straight line, and the denoiser predicts that line's direction."""

    config: Any  # the scheduler's
    span: tuple[float, float] = (0, 1)  # the least and the greatest share of noise that the denoiser is for

    def shift(self, tokens: int) -> float:
        """The factor by which the scheduler raises the odds of noise. A larger picture needs more noise to hide it."""
        config = self.config
        if config.get("use_flow_sigmas"):
            return config.flow_shift
        if not config.get("use_dynamic_shifting"):
            return config.shift
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        mu = config.base_shift + slope * (tokens - config.base_image_seq_len)
        return mu if config.time_shift_type == "linear" else math.exp(mu)

    def __call__(self, latents: Tensor, patch: int = 2) -> Noised:
        """The log of the odds is normal, as in SD3's training, and the shift moves its mean."""
        clean = latents.float()
        noise = torch.randn_like(clean)
        mean = math.log(self.shift(clean[0, 0].numel() // patch**2))
        low, high = torch.tensor(self.span, dtype=torch.float32).logit(1e-6).tolist()
        shares = torch.nn.init.trunc_normal_(clean.new_empty(len(clean)), mean, 1, low, high).sigmoid()
        noisy = torch.lerp(clean, noise, shares.view(-1, *[1] * (clean.ndim - 1)))
        return Noised(noisy.to(latents.dtype), shares * self.config.num_train_timesteps, noise - clean)


def noising_for(scheduler: Any, span: tuple[float, float] = (0, 1)) -> AddNoise:
    """`scheduler` is the one that the pipeline samples with."""
    name = type(scheduler).__name__
    if name.startswith("FlowMatch") or scheduler.config.get("use_flow_sigmas"):
        return FlowMatching(scheduler.config, span)
    if name.startswith("CogVideoX"):  # DDPM's scheduler would not shift the share of noise as these do
        return Diffusion(scheduler)
    if name.startswith("EDM") or "beta_schedule" not in scheduler.config:
        raise ValueError(f"this example cannot add the noise of a model that samples with {name}; see noising.py")
    config = {**scheduler.config, "_use_default_values": []}  # or DDPM's defaults would replace the scheduler's
    return Diffusion(diffusers.DDPMScheduler.from_config(config))
