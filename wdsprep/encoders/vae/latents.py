"""What every VAE shares, whoever wrote its model: the columns, the noise, and storage as uint8."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.dataset.codecs.arrays import quantize
from wdsprep.dataset.columns import CUT_FROM, CUT_STEP, TIME_STRIDE, Column, Role
from wdsprep.dataset.noise import latent_noise
from wdsprep.encoders.base import Arrays, Encoder, Inputs, Rows, flips
from wdsprep.encoders.vae import VaeSpec
from wdsprep.encoders.vae.families import TimeRule, VaeFamily
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View

_VIDEO_VAES = "Wan, HunyuanVideo 1.5, LTX or CogVideoX"
_CLIP_TOO_LARGE = (
    "choose a smaller --size, or --set vae.tiling=true, which changes the latents and so needs a new folder. "
    "Fewer frames would hardly help, since a clip already goes through in chunks"
)


class LatentEncoder(Encoder):
    section = "vae"
    convolutional = True
    takes_form_flag = True
    view: View

    def __init__(self, name: str, spec: VaeSpec, view: View) -> None:
        self.name, self.spec, self.view = name, spec, view
        self.input_range: str = spec.input_range

    def _on_its_grid(self, family: VaeFamily) -> VaeFamily:
        """Such a model would squeeze any other shape into a square."""
        sizes = self.view.sizes
        if len(sizes) != 1 or sizes[0][0] != sizes[0][1] or sizes[0][0] % family.grid:
            raise UsageError(
                f"{self.spec.model} takes squares of one size, whose side divides by {family.grid}; "
                f"use --size {family.grid * family.stride}, with {self.view.section}.buckets=false"
            )
        if not self.spec.normalize or self.spec.config:
            raise UsageError(f"{self.spec.model} normalises its latents itself; leave vae.normalize and vae.config out")
        return dataclasses.replace(family, stride=sizes[0][0] // family.grid)

    def refusal_of_clips(self, what: str) -> UsageError:
        return UsageError(
            f"{self.spec.use or self.spec.model} is {what}, which wdsprep does not run on clips; "
            f"use the VAE of {_VIDEO_VAES}, or --set video=none to encode only pictures"
        )

    def _check_lengths(self, lengths: Sequence[int]) -> None:
        model, time = self.spec.model, self.time
        if not lengths:
            raise UsageError(
                f"{model} alone does not say how long clips should be; give their lengths, as in --frames 17,49,81"
            )
        for length in itertools.filterfalse(time.allows, lengths):
            below, above = time.nearest(length)
            raise UsageError(
                f"{model} takes clips of {time.step}k+1 frames, and {length} is not one; "
                f"use {below} or {above} in --frames"
            )

    @property
    def time(self) -> TimeRule:
        """Only of a VAE that is supported for clips."""
        assert self.family.time
        return self.family.time

    def set_family(self, family: VaeFamily) -> None:
        """Takes the model's traits, and refuses a recipe that does not suit them."""
        model = self.spec.use or self.spec.model
        if family.grid:
            family = self._on_its_grid(family)
        if family.input_range and self.spec.input_range not in ("signed", family.input_range):
            raise UsageError(f"{model} has its own range of pixels; leave vae.input_range out")
        self.family, self.multiple, self.input_range = family, family.stride, family.input_range or self.input_range
        if self.spec.tiling and not family.time:
            raise UsageError(f"vae.tiling is for the VAE of {_VIDEO_VAES}, and {model} is another; leave it out")
        if self.view.video and self.view.has_time:
            self._check_lengths(self.view.video.frames)
            self.chunk_frames = self.time.step
            self.frames_to_check = 1 + 2 * self.time.step  # so that one whole chunk follows another
            if not self.spec.tiling:
                self.memory_advice = _CLIP_TOO_LARGE
        shift, scale = family.shift, family.scale
        if not self.spec.normalize:
            shift, scale = 0.0, 1.0
        self.shift, self.scale = (np.broadcast_to(x, family.channels).tolist() for x in (shift, scale))
        if self.spec.latent == "moments" and not family.posterior:
            raise UsageError(f"{model} has no posterior, so it has no moments; use vae.latent=mean")
        for width, height in self.view.spec.sizes:
            if width % self.multiple or height % self.multiple:
                field = self.view.section + (".buckets" if self.view.spec.buckets else ".size")
                raise UsageError(
                    f"{model} needs sides that divide by {self.multiple}, and {width}x{height} does not; change {field}"
                )

    @property
    def content(self) -> str:
        """What is stored. A model with no posterior has only a mean."""
        return self.spec.latent if self.family.posterior else "mean"

    def _latent_columns(self) -> list[Column]:
        family, sizes = self.family, self.view.sizes
        channels = family.channels
        if self.content == "moments":
            channels *= 2
        height = width = None
        if len(sizes) == 1:
            width, height = (side // family.stride for side in sizes[0])
        settings: dict[str, Any] = {
            "content": self.content,
            "normalization": {"shift": self.shift, "scale": self.scale},
            "stride": family.stride,
            "patch": family.patch,
            "time_axis": family.time_axis,
            "input_range": self.input_range,
        }
        if self.spec.tiling:
            settings["tiling"] = True
        shape: tuple[int | None, ...] = channels, height, width
        if self.view.has_time:  # any video dataset may hold stills, so the length is never fixed
            shape = channels, None, height, width
            first_cut = 0 if self.time.first_frame_alone else 1
            settings |= {TIME_STRIDE: self.time.stride, CUT_STEP: self.time.step, CUT_FROM: first_cut}
        return self.with_mirrors([self.column(self.name, Role.LATENT, self.spec.store, shape, settings=settings)])

    def _range_column(self, latent: Column) -> Column:
        mirrors = latent.mirrors and f"{latent.mirrors}_range"
        shape = latent.shape[0], 2
        return self.column(f"{latent.name}_range", Role.RANGE, "float32", shape, range_of=latent.name, mirrors=mirrors)

    def columns(self) -> list[Column]:
        latents = self._latent_columns()
        if self.spec.store == "uint8":
            return [*latents, *map(self._range_column, latents)]
        return latents

    def _cells(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        """The shape of one channel of a latent."""
        grid = height // self.family.stride, width // self.family.stride
        return (self.time.cells(frames), *grid) if self.view.has_time else grid

    def prepare(self, rows: Rows) -> Inputs:
        """Each sample's noise comes from its own seed, so it does not depend on the batch."""
        inputs = Inputs()
        if self.content == "sample":
            shape = self.family.channels, *self._cells(rows.frames, rows.size[1], rows.size[0])
            for flipped, column in enumerate(self._latent_columns()):
                draws = [latent_noise(seed, self.view.name, bool(flipped), shape) for seed in rows.seeds]
                inputs.tensors[f"{column.name}/noise"] = np.stack(draws)
        return inputs

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = {}
        for suffix, pixels in flips(self.view, tensors[self.view.tensor]):
            outputs[self.name + suffix] = self.latents(net, pixels, tensors.get(f"{self.name}{suffix}/noise"), tensors)
        return outputs

    def _check_cells(self, pixels: torch.Tensor, latents: torch.Tensor) -> None:
        """diffusers' tiles do not add up at every size."""
        frames, height, width = pixels.shape[1:4]
        if latents.shape[2:] != self._cells(frames, height, width):
            fix = "leave vae.tiling out" if self.spec.tiling else "check the strides in its config"
            raise UsageError(
                f"{self.spec.model} makes {list(latents.shape[2:])} cells of a clip of {width}x{height}x{frames}, "
                f"and should make {list(self._cells(frames, height, width))}; {fix}"
            )

    def latents(
        self, net: Any, pixels: torch.Tensor, noise: torch.Tensor | None, tensors: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        if not self.view.has_time:
            return net(pixels, noise)
        self._check_lengths([pixels.shape[1]])  # diffusers would drop surplus frames without a word
        latents = net(pixels, noise)
        self._check_cells(pixels, latents)
        return latents

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        arrays: Arrays = dict(outputs)
        if self.spec.store == "uint8":
            for name, latents in outputs.items():
                arrays[name], arrays[f"{name}_range"] = quantize(latents)
        return arrays
