"""An encoder's weights on a device, in one form and one precision."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from wdsprep.encoders.base import ON_HOST, Encoder, is_out_of_memory
from wdsprep.encoders.forms import Form
from wdsprep.errors import UsageError
from wdsprep.run.device.hardware import DTYPES, Hardware

Tensors = Mapping[str, torch.Tensor]  # each with the batch axis first


class TooLarge(UsageError):
    """The device cannot hold the model, or a single sample in it."""

    def __init__(self, device: torch.device, what: str, advice: str = Encoder.memory_advice) -> None:
        super().__init__(f"{device} runs out of memory on {what}; free the device, or {advice}")


def to_device(arrays: Mapping[str, Any], device: torch.device) -> Tensors:
    tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
    return {name: x if name.endswith(ON_HOST) else x.to(device) for name, x in tensors.items()}


def padded_to(batch: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A call's states end with its longest caption, so those of two calls may differ in length."""
    if batch.shape[1:] == tuple(shape):
        return batch
    padded = batch.new_zeros(len(batch), *shape)
    padded[:, : batch.shape[1]] = batch
    return padded


def stacked(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    """The outputs of several calls as those of one."""
    longest = max(piece.shape[1:] for piece in pieces)
    return torch.cat([padded_to(piece, longest) for piece in pieces])


def _joined(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    whole = stacked(pieces)
    if whole.is_floating_point():
        return whole.float()
    return whole


def count_samples(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def repeated(tensors: Tensors, size: int) -> Tensors:
    """The same samples, round and round, until there are `size` of them."""
    return {name: x[torch.arange(size, device=x.device) % len(x)] for name, x in tensors.items()}


class Model:
    def __init__(
        self,
        encoder: Encoder,
        form: Form,
        precision: str,
        hardware: Hardware,
        call_size: int,
        warn: Callable[[str], None],
        twin: "Model | None" = None,
    ) -> None:
        """`twin` holds the same weights in the same form and precision, for another view."""
        self.encoder, self.form, self.precision, self.hardware = encoder, form, precision, hardware
        self.call_size = call_size  # the most samples in one call; it is halved when memory runs out
        # Clips go through in chunks, so their length hardly matters. But a chunk has room for several stills.
        self._most_stills = call_size * encoder.chunk_frames
        self.warn = warn
        try:
            if twin:
                self.net: torch.nn.Module = form.share(twin.net, encoder)
            else:
                self.net = form.build(encoder, hardware.device, DTYPES[precision])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise TooLarge(hardware.device, f"the weights of {encoder.name} in {precision}") from None

    def _most_per_call(self, tensors: Tensors) -> int:
        encoder, most, frames_at_once = self.encoder, self.call_size, 1
        if encoder.takes_clips:
            frames_at_once = min(tensors[encoder.pixels_tensor].shape[1], encoder.chunk_frames)
            most = most if frames_at_once > 1 else self._most_stills
        if encoder.view and encoder.convolutional and not self.hardware.kind.needs_large_batches:
            *_, height, width, _ = tensors[encoder.pixels_tensor].shape
            return min(most, self.hardware.images_per_call(frames_at_once * height * width))
        return most

    def _halve(self, size_that_failed: int) -> None:
        name = self.encoder.name
        if size_that_failed == 1:
            raise TooLarge(self.hardware.device, f"a single sample in {name}", self.encoder.memory_advice) from None
        half = (size_that_failed + 1) // 2
        self.call_size, self._most_stills = min(self.call_size, half), min(self._most_stills, half)
        self.warn(f"out of memory: {name} goes on in batches of {half}")

    @torch.inference_mode()
    def run(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        """Encodes a batch in as many calls as it takes. The outputs are on the device, and floats are fp32."""
        total, done = count_samples(tensors), 0
        pieces = []
        while done < total:
            most = self._most_per_call(tensors)
            count = min(total - done, most)
            size = self.form.padded_size(self.encoder, count, most)
            piece: Tensors = {name: tensor[done : done + count] for name, tensor in tensors.items()}
            try:
                if size != count:
                    piece = repeated(piece, size)
                outputs = self.encoder.encode(self.net, piece)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(size)
                continue
            pieces.append({name: tensor[:count] for name, tensor in outputs.items()})
            done += count
        return {name: _joined([piece[name] for piece in pieces]) for name in pieces[0]}
