"""All encoders on one device. A batch is launched while the one before it is still on its way back."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wdsprep.encoders.base import Arrays, Encoder
from wdsprep.errors import UsageError
from wdsprep.records import Batch
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.runner import Runner, Tensors


@dataclass(frozen=True, slots=True)
class Flight:
    """A launched batch. Its outputs may be read once `done` has passed."""

    batch: Batch
    inputs: Tensors
    outputs: Sequence[tuple[Tensors, torch.Tensor]]  # per runner, on the host, with whether all are finite
    done: Any


def _all_finite(tensors: Tensors) -> torch.Tensor:
    # NaN and infinity both survive a maximum, which is cheaper than a mask of every value.
    return torch.stack([tensor.abs().amax().float() for tensor in tensors.values()]).isfinite().all()


class Engine:
    def __init__(self, encoders: Sequence[Encoder], hardware: Hardware, warn: Callable[[str], None]) -> None:
        self.hardware, self.device = hardware, hardware.device
        self.runners = [Runner(encoder, hardware, warn) for encoder in encoders if encoder.has_weights]
        self._halves = {c.name for encoder in encoders for c in encoder.columns() if c.dtype == "float16"}
        self._cuda = self.device.type == "cuda"
        self._copies = torch.cuda.Stream(self.device) if self._cuda else None

    def upload(self, tensors: Mapping[str, Any]) -> Tensors:
        """On CUDA, the copy has its own stream and so overlaps the batch before.

        Pinned here, because the DataLoader's pinning thread waits for ever for a worker that was killed.
        """
        inputs = {name: torch.as_tensor(x) for name, x in tensors.items()}
        with torch.cuda.stream(self._copies) if self._copies else contextlib.nullcontext():
            for name, x in inputs.items():
                inputs[name] = (x.pin_memory() if self._cuda else x).to(self.device, non_blocking=self._cuda)
        if self._copies:
            compute = torch.cuda.current_stream(self.device)
            compute.wait_stream(self._copies)
            for tensor in inputs.values():
                tensor.record_stream(compute)
        return inputs

    def _runners_for(self, inputs: Tensors) -> list[Runner]:
        """The empty caption comes with no pixels."""
        return [runner for runner in self.runners if "pixels" in inputs or not runner.encoder.needs_pixels]

    def _for_storage(self, outputs: Tensors) -> Tensors:
        return {name: x.half() if name in self._halves else x for name, x in outputs.items()}

    def launch(self, batch: Batch) -> Flight:
        inputs, outputs = self.upload(batch.tensors), []
        for runner in self._runners_for(inputs):
            stored = self._for_storage(runner.run(inputs))
            on_host = {name: tensor.to("cpu", non_blocking=self._cuda) for name, tensor in stored.items()}
            outputs.append((on_host, _all_finite(stored).to("cpu", non_blocking=self._cuda)))
        done = torch.cuda.Event(blocking=True) if self._cuda else None
        if done:
            done.record()
        return Flight(batch, inputs, outputs, done)

    def _widened(self, runner: Runner, inputs: Tensors) -> Tensors:
        name = runner.encoder.name
        for precision in runner.wider or ["fp32"]:
            outputs = runner.run(inputs, precision)
            if _all_finite(stored := self._for_storage(outputs)):
                return {column: tensor.cpu() for column, tensor in stored.items()}
        if _all_finite(outputs):
            raise UsageError(
                f"{name} has values too large for float16; "
                f"encode into a new folder with --set {runner.encoder.section}.store=float32"
            )
        raise UsageError(f"{name} is not finite even in fp32; check the weights of {runner.encoder.model['model']}")

    def land(self, flight: Flight) -> tuple[Arrays, Counter[str]]:
        """The batch's finite arrays, and notes on them."""
        if flight.done:
            flight.done.synchronize()
        arrays: Arrays = {}
        notes: Counter[str] = Counter()
        for runner, (outputs, finite) in zip(self._runners_for(flight.inputs), flight.outputs, strict=True):
            if not finite:
                outputs = self._widened(runner, flight.inputs)
                notes[f"{runner.encoder.name}_widened"] += len(flight.batch.keys)
            host = {name: tensor.numpy() for name, tensor in outputs.items()}
            arrays |= runner.encoder.finish(host, flight.batch.tensors)
        return arrays, notes
