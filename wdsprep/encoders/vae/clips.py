"""diffusers' VAEs on clips."""

from typing import Any

import torch

from wdsprep.encoders.vae.latents import LatentEncoder
from wdsprep.encoders.vae.pixels import in_range
from wdsprep.encoders.vae.streaming import Streamed
from wdsprep.errors import UsageError

_CLOSE_IN_FP32 = 1e-4


class ClipEncoder(torch.nn.Module):
    """From uint8 [B, T, H, W, 3] to the means and then the log variances, as [B, 2C, T', h, w].

    Only the chunk that enters the model's layers becomes floats. The levels may also come as floats, and stills with
    no axis for time.
    """

    def __init__(self, vae: Any, encoder: LatentEncoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.vae, self.dtype, self.input_range = vae, dtype, encoder.input_range
        vae.encoder.register_forward_pre_hook(self._as_floats)
        if not encoder.time.has_own_chunks:
            self._stream(encoder)

    def _as_floats(self, layers: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        chunk, *others = inputs
        return in_range(chunk.float(), self.input_range).to(self.dtype).contiguous(), *others

    def _stream(self, encoder: LatentEncoder) -> None:
        """Streaming leans on the library's layers, which may change.

        So the model in fp32, which all else is held to, must first show on a tiny clip that its result is the same.
        """
        side, time = 2 * encoder.family.stride, encoder.time
        shape = 1, 1 + 2 * time.step, side, side, 3
        pixels = torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        at_once = self(pixels) if self.dtype == torch.float32 else None
        self.vae.encoder = Streamed(self.vae.encoder, time.stride)
        if at_once is not None and (self(pixels) - at_once).norm() > _CLOSE_IN_FP32 * at_once.norm():
            raise UsageError(
                f"this version of diffusers has changed the layers of {encoder.spec.model}, and wdsprep cannot "
                "encode clips with them; upgrade wdsprep, or install diffusers 0.43"
            )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if pixels.ndim == 4:
            return self(pixels[:, None])[:, :, 0]
        try:
            return self.vae.encode(pixels.movedim(-1, 1), return_dict=False)[0].parameters
        finally:
            if hasattr(self.vae, "clear_cache"):  # or Wan would hold its last frames after running out of memory
                self.vae.clear_cache()
