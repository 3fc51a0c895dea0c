"""Between 8-bit pixels and the values that a VAE takes and gives."""

import torch

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each channel's mean and deviation


def with_alpha(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 [B, H, W, 3] with a fourth channel. It is opaque, since transparency has been laid on the background."""
    return torch.nn.functional.pad(pixels, (0, 1), value=255)


def to_input(pixels: torch.Tensor, input_range: str) -> torch.Tensor:
    """uint8 [B, H, W, C] to float32 [B, C, H, W]."""
    return in_range(pixels.permute(0, 3, 1, 2).float(), input_range)


def in_range(x: torch.Tensor, input_range: str) -> torch.Tensor:
    """From levels of 0 to 255, with the channels on the second axis."""
    if input_range == "signed":
        return x / 127.5 - 1
    if input_range == "unit":
        return x / 255
    # With plain numbers, since making a tensor of them would wait for the device.
    return torch.stack([(x[:, n] / 255 - mean) / std for n, (mean, std) in enumerate(zip(*_IMAGENET, strict=True))], 1)


def from_output(x: torch.Tensor, input_range: str) -> torch.Tensor:
    """[B, 3, H, W] to the range from 0 to 1."""
    if input_range == "signed":
        return (x + 1) / 2
    if input_range == "unit":
        return x
    mean, std = torch.tensor(_IMAGENET, device=x.device)[..., None, None]
    return x * std + mean
