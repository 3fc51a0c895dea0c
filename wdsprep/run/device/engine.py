"""All encoders on one device. A batch is launched while the one before it is still on its way back."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wdsprep.encoders.base import ON_HOST, Arrays, Encoder
from wdsprep.records import Batch
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Tensors, padded_to, to_device
from wdsprep.run.device.runner import Runner, finite_rows


@dataclass(frozen=True, slots=True)
class _Returning:
    """One encoder's outputs, in host memory that the device may still be writing."""

    runner: Runner
    outputs: Tensors
    finite: torch.Tensor  # for each sample


@dataclass(frozen=True, slots=True)
class Flight:
    """A launched batch."""

    batch: Batch  # with only those tensors that the encoders' `finish` needs
    inputs: Tensors  # on the device
    returning: Sequence[_Returning]
    done: Any  # a CUDA event; None where launching already waits for the outputs

    def has_arrived(self) -> bool:
        """Never waits."""
        return self.done is None or self.done.query()


@dataclass(frozen=True, slots=True)
class Landed:
    """A batch whose outputs are on the host, and finite."""

    batch: Batch
    arrays: Callable[[], Arrays]  # pads and quantises them, which is work for the writer's threads


def _finish(outputs: Sequence[tuple[Encoder, Tensors]], tensors: Mapping[str, Any]) -> Arrays:
    arrays: Arrays = {}
    for encoder, columns in outputs:
        arrays |= encoder.finish({name: tensor.numpy() for name, tensor in columns.items()}, tensors)
    return arrays


class Engine:
    def __init__(self, runners: Sequence[Runner], hardware: Hardware) -> None:
        self.runners, self.hardware, self.device = runners, hardware, hardware.device
        self._is_cuda = self.device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(self.device) if self._is_cuda else None

    def _upload(self, arrays: Mapping[str, Any]) -> Tensors:
        """On CUDA, the copy has its own stream and so overlaps the batch before.

        Pinned here, because the DataLoader's pinning thread waits for ever for a worker that was killed.
        """
        if not self._copy_stream:
            return to_device(arrays, self.device)
        tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
        to_upload = [name for name in tensors if not name.endswith(ON_HOST)]
        with torch.cuda.stream(self._copy_stream):
            tensors |= {name: tensors[name].pin_memory().to(self.device, non_blocking=True) for name in to_upload}
        compute_stream = torch.cuda.current_stream(self.device)
        compute_stream.wait_stream(self._copy_stream)
        for name in to_upload:
            tensors[name].record_stream(compute_stream)
        return tensors

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=self._is_cuda)

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Flight:
        """Queues all of a batch's work. On CUDA, nothing here waits for the device."""
        inputs, returning = self._upload(batch.tensors), []
        for runner in self.runners:
            if runner.encoder.view and runner.encoder.view.tensor not in inputs:  # the empty caption has no pixels
                continue
            stored = runner.for_storage(runner.run(inputs))
            outputs = {name: self._to_host(tensor) for name, tensor in stored.items()}
            returning.append(_Returning(runner, outputs, self._to_host(finite_rows(stored))))
        done = None
        if self._is_cuda:
            done = torch.cuda.Event(blocking=True)
            done.record()
        kept = {name: batch.tensors[name] for part in returning for name in part.runner.encoder.finish_needs}
        return Flight(dataclasses.replace(batch, tensors=kept), inputs, returning, done)

    @torch.inference_mode()
    def land(self, flight: Flight) -> Landed:
        """Waits for a batch's outputs, and redoes the samples whose outputs are not finite."""
        if not flight.has_arrived():
            flight.done.synchronize()
        notes = Counter(flight.batch.notes)
        for part in flight.returning:
            notes.update(part.runner.encoder.count(part.outputs))
            if not part.finite.all():
                notes[f"{part.runner.encoder.name}_widened"] += self._redo(part, flight.inputs)
        outputs = [(part.runner.encoder, part.outputs) for part in flight.returning]
        batch = dataclasses.replace(flight.batch, tensors={}, notes=notes)
        return Landed(batch, functools.partial(_finish, outputs, flight.batch.tensors))

    def _redo(self, part: _Returning, inputs: Tensors) -> int:
        rows = (~part.finite).nonzero()[:, 0]
        again = part.runner.redo({name: tensor[rows.to(tensor.device)] for name, tensor in inputs.items()})
        for name, tensor in again.items():
            part.outputs[name][rows] = padded_to(tensor.cpu(), part.outputs[name].shape[1:])
        return len(rows)

    def encode(self, batch: Batch) -> Arrays:
        """One batch from start to end, with nothing overlapped."""
        return self.land(self.launch(batch)).arrays()
