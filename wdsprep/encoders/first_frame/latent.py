"""A clip's first frame through the VAE. It runs on the same weights, in the same form, as the clip's own latent."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch

from wdsprep.dataset.columns import CUT_FROM, CUT_STEP, FRAME, TIME, TIME_STRIDE, Column
from wdsprep.dataset.noise import latent_noise
from wdsprep.encoders.base import Inputs, Rows
from wdsprep.encoders.first_frame import FirstLatent
from wdsprep.encoders.vae.encoder import VaeEncoder

_ZERO_LEVEL = 127.5  # the VAE takes this for 0. No uint8 has it, and float16 has all levels and this one too.
_NOISE_STREAM = "first"  # no view has this name, since its latent would be `first_latent` too


def _without_time(column: Column) -> Column:
    shape = tuple(size for axis, size in zip(column.axes, column.shape, strict=True) if axis != TIME)
    axes = tuple(axis for axis in column.axes if axis != TIME)
    settings = {name: x for name, x in column.settings.items() if name not in (TIME_STRIDE, CUT_STEP, CUT_FROM)}
    return dataclasses.replace(column, shape=shape, axes=axes, settings=settings | {FRAME: "first"})


class FirstLatentEncoder(VaeEncoder):
    spec: FirstLatent

    @property
    def _stored_content(self) -> str:
        """The shared net gives what `vae.latent` asks for, and the mean can be had from each of those."""
        return self.content if self.spec.kind == "alone" else "mean"

    @property
    def _rescale(self) -> float:
        """CogVideoX 1.5's pipeline divides the first frame's latent by the factor that multiplies a clip's."""
        is_inverted = self.spec.normalize and self.config.get("invert_scale_latents")
        return self.config["scaling_factor"] ** -2 if is_inverted else 1.0

    def _as_stored(self, column: Column) -> Column:
        normalization = {"shift": self.shift, "scale": [scale * self._rescale for scale in self.scale]}
        settings = {**column.settings, "content": self._stored_content, "normalization": normalization}
        channels = self.family.channels * (2 if self._stored_content == "moments" else 1)
        column = dataclasses.replace(column, shape=(channels, *column.shape[1:]), settings=settings)
        return column if self.spec.kind == "padded" else _without_time(column)

    def _latent_columns(self) -> list[Column]:
        return [self._as_stored(column) for column in super()._latent_columns()]

    def prepare(self, rows: Rows) -> Inputs:
        inputs = Inputs()
        if self._stored_content == "sample":
            shape = self.family.channels, *self._cells(1, rows.size[1], rows.size[0])
            for flipped, column in enumerate(self._latent_columns()):
                draws = [latent_noise(seed, _NOISE_STREAM, bool(flipped), shape) for seed in rows.seeds]
                inputs.tensors[f"{column.name}/noise"] = np.stack(draws)
        return inputs

    def _pixels(self, clips: torch.Tensor) -> torch.Tensor:
        if self.spec.kind != "padded":
            return clips[:, :1].contiguous()
        padded = torch.full(clips.shape, _ZERO_LEVEL, dtype=torch.float16, device=clips.device)
        padded[:, 0] = clips[:, 0]
        return padded

    def _finished(self, latents: torch.Tensor) -> torch.Tensor:
        if self._stored_content == "mean":
            latents = latents[:, : self.family.channels]
        return (latents if self.spec.kind == "padded" else latents[:, :, 0]) * self._rescale

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = super().encode(net, {**tensors, self.view.tensor: self._pixels(tensors[self.view.tensor])})
        return {name: self._finished(latents) for name, latents in outputs.items()}
