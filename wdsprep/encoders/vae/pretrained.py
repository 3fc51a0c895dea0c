"""diffusers' VAEs: finding one, reading its traits from its config, and loading it."""

from typing import Any

import torch

from wdsprep.encoders.checkpoint import Checkpoint, check_complete, loading
from wdsprep.encoders.vae import VaeSpec, find_vae
from wdsprep.encoders.vae.clips import ClipEncoder
from wdsprep.encoders.vae.families import FAMILIES, VaeFamily, normalization, with_defaults
from wdsprep.encoders.vae.latents import LatentEncoder
from wdsprep.encoders.vae.net import DiffusersEncoder, LatentNet
from wdsprep.encoders.vae.single_file import load_vae_file
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View

STAND_IN_KEY = "_wdsprep_stand_in"  # in the config of a model with random weights, which `make encode` falls back on


def load_vae(checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype = torch.float32) -> Any:
    """The whole model, on the CPU."""
    import diffusers

    config = checkpoint.json()
    remote = trust_remote_code and "auto_map" in config
    diffusers.utils.logging.set_verbosity_error()
    if checkpoint.weights:
        return load_vae_file(getattr(diffusers, config["_class_name"]), checkpoint, dtype).requires_grad_(False)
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
        variant = checkpoint.fetch_weights("diffusion_pytorch_model")
        vae, report = loader.from_pretrained(
            checkpoint.model, **checkpoint.arguments, variant=variant, torch_dtype=dtype, output_loading_info=True
        )
    check_complete(checkpoint.model, [*report["missing_keys"], *report["mismatched_keys"]])
    return vae.eval().requires_grad_(False)


class PretrainedVae(LatentEncoder):
    def __init__(self, name: str, spec: VaeSpec, view: View, pinned: str | None) -> None:
        super().__init__(name, spec, view)
        self.checkpoint = find_vae(spec.model, spec.subfolder, pinned or spec.revision)
        self.config = self.checkpoint.json()
        family = self._family(self.config)
        if view.has_time and not family.time:
            raise self.refusal_of_clips(f"an {self.config.get('_class_name')}")
        self.model = self.checkpoint.record() | {"class": self.config.get("_class_name")}
        if self.config.get(STAND_IN_KEY):
            self.model["stand_in"] = True
        with loading(spec.model):
            self.set_family(family)

    def _family(self, config: dict[str, Any]) -> VaeFamily:
        name = config.get("_class_name")
        if self.spec.trust_remote_code and "auto_map" in config:
            return self._measured_family(config)
        if "auto_map" in config and name not in FAMILIES:
            raise UsageError(
                f"{self.spec.model} brings its own code; if you trust it, add --set vae.trust_remote_code=true"
            )
        if name not in FAMILIES and self.view.has_time:
            raise self.refusal_of_clips(f"an {name}" if name else "a model of no known class")
        if name not in FAMILIES:
            raise UsageError(f"{self.spec.model} is a {name or 'model of no known class'}; the supported VAE "
                             f"classes are {', '.join(FAMILIES)}")  # fmt: skip
        with loading(self.spec.model):
            self.config = with_defaults(config) | self.spec.config
            return FAMILIES[name](self.config, self.checkpoint)

    def _measured_family(self, config: dict[str, Any]) -> VaeFamily:
        """Remote code is known only by what it does."""
        vae = load_vae(self.checkpoint, True)
        with loading(self.spec.model), torch.inference_mode():
            result = vae.encode(torch.zeros(1, 3, 256, 256), return_dict=False)[0]
            posterior = hasattr(result, "parameters")
            _, channels, rows, _ = (result.mean if posterior else result).shape
        return VaeFamily(
            channels, 256 // rows, *normalization({**config, **vae.config, **self.spec.config}), posterior=posterior
        )

    def load_encoder_half(self, dtype: torch.dtype) -> Any:
        """diffusers' model without its decoder, on the CPU."""
        vae = load_vae(self.checkpoint, self.spec.trust_remote_code, dtype)
        if not self.family.time_axis and not self.spec.trust_remote_code:
            vae.decoder = vae.decoder_unet = None  # the latter is the consistency decoder
        elif self.family.time_axis:  # these count the decoder's layers on every call
            vae.decoder = torch.nn.Identity()
        if self.family.time:
            vae.use_tiling = self.spec.tiling
        return vae

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        # Even for stills: diffusers' own attention in HunyuanVideo 1.5 fails on more than one sample at a time.
        is_streamed = self.family.time and not self.family.time.has_own_chunks
        if self.view.has_time or is_streamed:
            return LatentNet(ClipEncoder(self.load_encoder_half(dtype), self, dtype), self, dtype).to(device)
        # On a GPU, channels-last would slow torch's own GroupNorm down.
        channels_last = device.type == "cpu" and not self.family.time_axis
        raw = DiffusersEncoder(self.load_encoder_half(dtype), self, dtype, channels_last)
        return LatentNet(raw, self, dtype).to(device)
