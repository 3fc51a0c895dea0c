"""Pixels to latents."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from wdsprep.encoders.base import Arrays, Encoder, Prepared, Rows, with_flips
from wdsprep.encoders.checkpoint import Checkpoint, check_complete, loading
from wdsprep.encoders.vae import VaeSpec
from wdsprep.encoders.vae.families import FAMILIES, Family, normalization
from wdsprep.encoders.vae.forms import FORMS
from wdsprep.encoders.vae.net import DiffusersEncoder, LatentNet
from wdsprep.errors import UsageError
from wdsprep.format.arrays import quantize
from wdsprep.images.spec import ImageSpec
from wdsprep.records import Column

STAND_IN_KEY = "_wdsprep_stand_in"  # in the config of a model with random weights, which `make encode` falls back on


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


class VaeEncoder(Encoder):
    name, section = "latent", "vae"
    convolutional = True
    forms = FORMS

    def __init__(self, spec: VaeSpec, image: ImageSpec, pinned: str | None) -> None:
        self.spec, self.image = spec, image
        self.checkpoint = Checkpoint.find(spec.model, spec.subfolder, pinned or spec.revision, ("", "vae"))
        self.config = self.checkpoint.json()
        self.family = self._family(self.config)
        self.model = self.checkpoint.record() | {"class": self.config.get("_class_name")}
        if self.config.get(STAND_IN_KEY):
            self.model["stand_in"] = True
        self.takes_signed_pixels = spec.input_range == "signed"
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
            self.config = defaults | config
            return FAMILIES[name](self.config, self.checkpoint)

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

    def load_encoder_half(self, dtype: torch.dtype) -> Any:
        """diffusers' model without its decoder, on the CPU."""
        vae = load_vae(self.checkpoint, self.spec.trust_remote_code, dtype)
        if not self.family.time_axis and not self.spec.trust_remote_code:
            vae.decoder = None
        elif self.family.time_axis:  # these count the decoder's layers on every call
            vae.decoder = torch.nn.Identity()
        return vae

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        # On a GPU, channels-last would slow torch's own GroupNorm down.
        channels_last = device.type == "cpu" and not self.family.time_axis
        raw = DiffusersEncoder(self.load_encoder_half(dtype), self, dtype, channels_last)
        return LatentNet(raw, self, dtype).to(device)

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        views = with_flips(self.image.flip, self.name, tensors["pixels"])
        return {name: net(pixels, tensors.get(f"{name}/noise")) for name, pixels in views}

    def finish(self, outputs: dict[str, np.ndarray], tensors: Mapping[str, Any]) -> Arrays:
        arrays: Arrays = dict(outputs)
        for name in self._names if self.spec.store == "uint8" else ():
            arrays[name], arrays[f"{name}_range"] = quantize(outputs[name])
        return arrays
