"""A VAE from a single file, where it is alone or a part of a whole checkpoint."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wdsprep.encoders import weights_file
from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.errors import UsageError

if TYPE_CHECKING:
    import torch

_PREFIXES = ("first_stage_model.", "vae.")
_ENCODER_HALF = ("encoder.", "quant_conv.")
_CLASSES = ("AutoencoderKL", "AutoencoderDC", "AutoencoderKLWan")  # those that have a `from_single_file`


def _prefix(path: str) -> str:
    """What the names of the VAE's tensors begin with. It is empty in a file that holds nothing else."""
    found = weights_file.find_prefix(path, tuple(f"{prefix}encoder." for prefix in (*_PREFIXES, "")))
    if not found:
        raise UsageError(f"{path} holds no VAE; name one with --vae, which takes a file, a folder or a Hub repository")
    return found.removesuffix("encoder.")


def find_vae_file(
    path: str, base: str | None, subfolder: str | None, revision: str | None, usual: Sequence[str]
) -> Checkpoint:
    """With no `base`, the file must be a whole checkpoint, whose denoiser shows which model it is."""
    _prefix(path)
    if not base:
        kind = weights_file.kind_of(path)
        if not kind:
            raise UsageError(
                f"{path} does not say how its latents are scaled: the VAEs of SD and SDXL look alike in a file, and so "
                "do those of FLUX.1 and SD3. Add --model, or name the model that it is for after an @, as in "
                f"--vae {path}@stabilityai/sdxl-vae or --vae {path}@stabilityai/sd-vae-ft-mse"
            )
        base = kind.base
    checkpoint = Checkpoint.find_base(path, base, subfolder, revision, usual, "config.json")
    if (name := checkpoint.json().get("_class_name")) not in _CLASSES:
        raise UsageError(
            f"the VAE of {base} is a {name or 'model of no known class'}, and diffusers reads only "
            f"{', '.join(_CLASSES)} from a single file; name a diffusers folder, as in --vae {base}"
        )
    return checkpoint


def _count_values(tensors: dict[str, "torch.Tensor"]) -> int:
    return sum(tensor.numel() for name, tensor in tensors.items() if name.startswith(_ENCODER_HALF))


def _misfit(checkpoint: Checkpoint, amount: str) -> UsageError:
    return UsageError(
        f"the VAE in {checkpoint.weights} has {amount} weights than that of {checkpoint.model}; check the file, or "
        f"name the model that it is for, as in {checkpoint.weights}@MODEL"
    )


def load_vae_file(kind: Any, checkpoint: Checkpoint, dtype: "torch.dtype") -> Any:
    """diffusers says nothing if the file and the config differ in their layers, so that is checked here."""
    path, config = checkpoint.weights, checkpoint.file("config.json")
    assert path and config
    tensors = weights_file.read_tensors(path, _prefix(path))
    if weights_file.is_quantised(tensors):
        raise UsageError(f"the VAE in {path} is quantised; name one in full or half precision with --vae")
    in_the_file = _count_values(tensors)
    with loading(checkpoint.name):
        try:
            vae = kind.from_single_file(tensors, config=str(config.parent), torch_dtype=dtype)
        except NotImplementedError:  # torch's answer when a weight that was never filled is moved
            raise _misfit(checkpoint, "fewer") from None
    if any(tensor.is_meta for tensor in vae.parameters()):
        raise _misfit(checkpoint, "fewer")
    if in_the_file > _count_values(vae.state_dict()):
        raise _misfit(checkpoint, "more")
    return vae
