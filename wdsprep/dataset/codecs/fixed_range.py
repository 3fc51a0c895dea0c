"""The fixed-range uint8 mapping of older scripts. It clips and is biased: prefer `vae.store: uint8`."""

from typing import Any

import numpy as np


def _like(original: Any, result: np.ndarray) -> Any:
    if not hasattr(original, "detach"):
        return result
    import torch

    return torch.from_numpy(result).to(original.device)


def _values(array: Any) -> np.ndarray:
    return array.detach().float().cpu().numpy() if hasattr(array, "detach") else np.asarray(array, np.float32)


def to_fixed_uint8(latents: Any, bound: float = 20.0) -> Any:
    """Clips an array or tensor to [-bound, bound] and maps that onto 0..255, truncating."""
    if np.isnan(values := _values(latents)).any():
        raise ValueError("the latents hold NaN, which has no place in the range")
    return _like(latents, ((values.clip(-bound, bound) + bound) / (2 * bound) * 255).astype(np.uint8))


def from_fixed_uint8(codes: Any, bound: float = 20.0) -> Any:
    """The inverse of `to_fixed_uint8`, as float16."""
    return _like(codes, (_values(codes) / 255 * (2 * bound) - bound).astype(np.float16))
