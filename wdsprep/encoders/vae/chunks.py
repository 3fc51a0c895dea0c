"""How the fast forms go through a clip: the first frame as a still, and then a few frames at a time.

A causal convolution sees each frame and the few before it. So each such layer keeps those from one chunk to the next,
and memory does not grow with the clip's length. Within a chunk, frames lie where a batch's images do: [T, H, W, C].
"""

import itertools
from collections.abc import Callable

import torch

STEP = 4  # after its first frame, a clip of Wan's is made of groups of so many


class Past:
    """What the layers remember of one clip. Before its first frame there are zeros."""

    def __init__(self) -> None:
        self.at_start = True
        self._frames: dict[object, torch.Tensor] = {}

    def frames(self, layer: object) -> torch.Tensor:
        """The last frames that the layer saw. Whoever takes them brings them up to date."""
        return self._frames[layer]

    def window(
        self, layer: object, x: torch.Tensor, count: int, write: Callable[[torch.Tensor], object] | None = None
    ) -> torch.Tensor:
        """The `count` frames before this chunk and then the chunk or, at the start, the first frame alone.

        The chunk is `x`, or what `write` puts in a tensor of that shape, which spares a copy. The result is only read.
        """
        write = write or (lambda out: out.copy_(x))
        if self.at_start:
            self._frames[layer] = x.new_zeros(count, *x.shape[1:])
            write(window := self._frames[layer][-1:])
            return window
        window = x.new_empty(count + len(x), *x.shape[1:])
        window[:count].copy_(self._frames[layer])
        write(window[count:])
        self._frames[layer].copy_(window[-count:])
        return window


def as_volume(frames: torch.Tensor) -> torch.Tensor:
    """[T, H, W, C] as a 3-D convolution takes it: a channels-last view of the shape [1, C, T, H, W]."""
    return frames.unsqueeze(0).permute(0, 4, 1, 2, 3)


def as_frames(volume: torch.Tensor) -> torch.Tensor:
    """The way back. A convolution's result is channels-last already, so nothing is copied."""
    return volume.squeeze(0).permute(1, 2, 3, 0).contiguous()


# From uint8 [N, H, W, 3] to [n, 2C, h, w]. With no past, they are N stills.
Encode = Callable[[torch.Tensor, Past | None], torch.Tensor]


def _one_clip(encode: Encode, clip: torch.Tensor, chunk_frames: int) -> torch.Tensor:
    past = Past()
    moments = [encode(clip[:1], past)]
    past.at_start = False
    # The first chunk is always short, so that the nine frames of a job's check pass from one chunk to the next.
    starts = [1, *range(1 + STEP, len(clip), chunk_frames), len(clip)]
    moments += [encode(clip[start:end], past) for start, end in itertools.pairwise(starts)]
    return torch.cat(moments).transpose(0, 1)


def in_chunks(encode: Encode, pixels: torch.Tensor, chunk_frames: int = STEP) -> torch.Tensor:
    """From uint8 [B, T, H, W, 3] to [B, 2C, t, h, w]. `chunk_frames` is a multiple of `STEP`.

    The pixels may also be levels from 0 to 255 in floating point.
    """
    frames = pixels.shape[1]
    if frames % STEP != 1:
        raise ValueError(f"this VAE takes clips of {STEP}k+1 frames, and not of {frames}")
    if frames == 1:
        return encode(pixels.squeeze(1), None).unsqueeze(2)
    return torch.stack([_one_clip(encode, clip, chunk_frames) for clip in pixels.unbind()])
