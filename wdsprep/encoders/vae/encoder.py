"""Pixels to latents."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pixel_unshuffle

from wdsprep.encoders.base import Arrays, Encoder, Prepared, Rows, with_flips
from wdsprep.encoders.checkpoint import Checkpoint, check_complete, loading
from wdsprep.encoders.vae import VaeSpec
from wdsprep.encoders.vae.cpu.fused import FusedEncoder, can_fuse
from wdsprep.encoders.vae.cpu.winograd import replace_blocks
from wdsprep.encoders.vae.families import FAMILIES, Family, normalization
from wdsprep.errors import UsageError
from wdsprep.format.arrays import quantize
from wdsprep.images.spec import ImageSpec
from wdsprep.records import Column


def load_vae(checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype = torch.float32) -> Any:
    """The whole model, on the CPU."""
    import diffusers

    config = checkpoint.json()
    remote = trust_remote_code and "auto_map" in config
    diffusers.utils.logging.set_verbosity_error()
    with loading(checkpoint.model):
        if remote:
            module, name = config["auto_map"]["AutoModel"].rsplit(".", 1)
            loader = diffusers.utils.get_class_from_dynamic_module(
                checkpoint.model,
                module_file=f"{module}.py",
                class_name=name,
                **checkpoint.arguments,
                trust_remote_code=True,
            )
        else:
            loader = getattr(diffusers, config["_class_name"])
        vae, report = loader.from_pretrained(
            checkpoint.model, **checkpoint.arguments, torch_dtype=dtype, output_loading_info=True
        )
    check_complete(checkpoint.model, [*report["missing_keys"], *report["mismatched_keys"]])
    return vae.eval().requires_grad_(False)


def _raw_latents(vae: Any, x: torch.Tensor, time_axis: bool) -> torch.Tensor:
    """[B, C, h, w] or, from a posterior, the means and then the log variances as [B, 2C, h, w]."""
    result = vae.encode(x[:, :, None] if time_axis else x, return_dict=False)[0]
    raw = getattr(result, "parameters", result)
    return raw[:, :, 0] if time_axis else raw


class _Net(torch.nn.Module):
    shift: torch.Tensor
    scale: torch.Tensor

    def __init__(self, vae: Any, encoder: "VaeEncoder", dtype: torch.dtype) -> None:
        super().__init__()
        self.vae, self.family, self.spec, self.dtype = vae, encoder.family, encoder.spec, dtype
        self.input_dtype, self.memory_format = dtype, torch.contiguous_format
        for name, values in (("shift", encoder.shift), ("scale", encoder.scale)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32)[:, None, None])

    def use_channels_last(self) -> None:
        if not self.family.time_axis:
            self.memory_format = torch.channels_last
            for module in self.vae.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    def use_cpu_form(self, dtype: torch.dtype) -> str:
        """Rebuilds the fp32 model to run fast in `dtype`. Returns the form's name, or "" if it has none."""
        if self.spec.trust_remote_code:
            return ""
        if dtype == torch.float32:
            return "winograd" if replace_blocks(self.vae) else ""
        if not can_fuse(self.vae.encoder):
            return ""
        self.vae.encoder, self.dtype = FusedEncoder(self.vae.encoder), dtype
        return "fused"

    def forward(self, pixels: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        x = pixels.permute(0, 3, 1, 2).float()
        x = x / 127.5 - 1 if self.spec.input_range == "signed" else x / 255
        x = x.to(self.input_dtype, memory_format=self.memory_format)
        raw = _raw_latents(self.vae, x, self.family.time_axis).float().contiguous()
        if self.family.patch > 1:
            raw = pixel_unshuffle(raw, self.family.patch)
        if not self.family.posterior:
            return (raw - self.shift) * self.scale
        mean, log_variance = raw.chunk(2, 1)
        std = torch.exp(0.5 * log_variance.clamp(-30, 20))
        if self.spec.latent == "moments":
            return torch.cat([(mean - self.shift) * self.scale, std * self.scale.abs()], 1)
        return ((mean if noise is None else mean + std * noise) - self.shift) * self.scale


class VaeEncoder(Encoder):
    name, section = "latent", "vae"
    convolutional = True

    def __init__(self, spec: VaeSpec, image: ImageSpec, pinned: str | None) -> None:
        self.spec, self.image = spec, image
        self.checkpoint = Checkpoint.find(spec.model, spec.subfolder, pinned or spec.revision, ("", "vae"))
        config = self.checkpoint.json()
        self.family = self._family(config)
        self.model = self.checkpoint.record() | {"class": config.get("_class_name")}
        self.multiple = self.family.stride
        shift, scale = (self.family.shift, self.family.scale) if spec.normalize else (0.0, 1.0)
        with loading(spec.model):
            self.shift, self.scale = (np.broadcast_to(x, self.family.channels).tolist() for x in (shift, scale))
        if spec.latent == "moments" and not self.family.posterior:
            raise UsageError(f"{spec.model} has no posterior, so it has no moments; use vae.latent=mean")
        for width, height in image.sizes:
            if width % self.multiple or height % self.multiple:
                field = "image.buckets" if image.buckets else "image.size"
                raise UsageError(
                    f"{spec.model} needs sides that divide by {self.multiple}, and {width}x{height} does not; "
                    f"change {field}"
                )

    def _family(self, config: dict[str, Any]) -> Family:
        import diffusers

        name = config.get("_class_name")
        if self.spec.trust_remote_code and "auto_map" in config:
            return self._measured_family(config)
        if "auto_map" in config and name not in FAMILIES:
            raise UsageError(
                f"{self.spec.model} brings its own code; if you trust it, add --set vae.trust_remote_code=true"
            )
        if name not in FAMILIES:
            raise UsageError(f"{self.spec.model} is a {name or 'model of no known class'}; the supported VAE "
                             f"classes are {', '.join(FAMILIES)}")  # fmt: skip
        with loading(self.spec.model):
            # Old configs leave out what was then no setting, sd-vae-ft-mse its scaling factor for one.
            parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
            defaults = {key: parameter.default for key, parameter in parameters.items()}
            return FAMILIES[name](defaults | config, self.checkpoint)

    def _measured_family(self, config: dict[str, Any]) -> Family:
        """Remote code is known only by what it does."""
        vae = load_vae(self.checkpoint, True)
        with loading(self.spec.model), torch.inference_mode():
            result = vae.encode(torch.zeros(1, 3, 256, 256), return_dict=False)[0]
            posterior = hasattr(result, "parameters")
            _, channels, rows, _ = (result.mean if posterior else result).shape
        return Family(channels, 256 // rows, *normalization({**config, **vae.config}), posterior=posterior)

    @property
    def _names(self) -> list[str]:
        return ["latent", "latent_flip"] if self.image.flip else ["latent"]

    def columns(self) -> list[Column]:
        family, sizes = self.family, self.image.sizes
        channels = family.channels * (2 if self.spec.latent == "moments" else 1)
        cells = [side // family.stride for side in sizes[0][::-1]] if len(sizes) == 1 else [None, None]
        info = {
            "content": self.spec.latent if family.posterior else "mean",
            "normalization": {"shift": self.shift, "scale": self.scale},
            "stride": family.stride,
            "patch": family.patch,
            "time_axis": family.time_axis,
            "input_range": self.spec.input_range,
        }
        columns = [Column(f"{name}.npy", self.spec.store, (channels, *cells), info) for name in self._names]
        if self.spec.store == "uint8":
            columns += [Column(f"{name}_range.npy", "float32", (channels, 2)) for name in self._names]
        return columns

    def prepare(self, rows: Rows) -> Prepared:
        if self.spec.latent != "sample" or not self.family.posterior:
            return Prepared()
        shape = (self.family.channels, *(side // self.family.stride for side in rows.size[::-1]))
        noise = {
            f"{name}/noise": np.stack(
                [np.random.default_rng([*seed, flip]).standard_normal(shape, np.float32) for seed in rows.seeds]
            )
            for flip, name in enumerate(self._names)
        }
        return Prepared(noise)

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        vae = load_vae(self.checkpoint, self.spec.trust_remote_code, dtype)
        if not self.family.time_axis and not self.spec.trust_remote_code:
            vae.decoder = None
        elif self.family.time_axis:  # these count the decoder's layers on every call
            vae.decoder = torch.nn.Identity()
        return _Net(vae, self, dtype).to(device)

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        views = with_flips(self.image.flip, self.name, tensors["pixels"])
        return {name: net(pixels, tensors.get(f"{name}/noise")) for name, pixels in views}

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        arrays: Arrays = dict(outputs)
        for name in self._names if self.spec.store == "uint8" else ():
            arrays[name], arrays[f"{name}_range"] = quantize(outputs[name])
        return arrays
