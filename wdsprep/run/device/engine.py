"""All encoders on one device. A batch is launched while the one before it is still on its way back."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from wdsprep.dataset.columns import numbered
from wdsprep.encoders import texts
from wdsprep.encoders.base import ON_HOST, Arrays, Encoder
from wdsprep.encoders.each_caption import by_caption
from wdsprep.records import Batch
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Tensors, padded_to, to_device
from wdsprep.run.device.repeats import CaptionMemory, CaptionResult, gathered
from wdsprep.run.device.runner import Runner


@dataclass(frozen=True, slots=True)
class _Call:
    """What a model was given, and its outputs, in host memory that the device may still be writing."""

    inputs: Tensors
    outputs: Tensors
    finite: torch.Tensor  # for each sample


@dataclass(frozen=True, slots=True)
class _Turn:
    """One encoder's part of a batch. A text encoder has one for each of a sample's captions."""

    runner: Runner
    caption: int
    prepared: Mapping[str, Any]  # the tensors that the encoder's `finish` needs
    call: _Call | None  # None if no caption was new
    results: Sequence[CaptionResult] = ()  # each sample's, if not all were in the call


@dataclass(frozen=True, slots=True)
class Flight:
    """A launched batch."""

    batch: Batch  # without its tensors
    turns: Sequence[_Turn]
    done: Any  # a CUDA event; None where launching already waits for the outputs

    def has_arrived(self) -> bool:
        """Never waits."""
        return self.done is None or self.done.query()


@dataclass(frozen=True, slots=True)
class Landed:
    """A batch whose outputs are on the host, and finite."""

    batch: Batch
    arrays: Callable[[], Arrays]  # pads and quantises them, which is work for the writer's threads


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so its bits are stored."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _finish(landed: Sequence[tuple[Encoder, int, Tensors, Mapping[str, Any]]]) -> Arrays:
    arrays: Arrays = {}
    for encoder, caption, outputs, prepared in landed:
        columns = encoder.finish({name: _as_array(tensor) for name, tensor in outputs.items()}, prepared)
        arrays |= {numbered(name, caption): column for name, column in columns.items()}
    return arrays


def has_input(encoder: Encoder, tensors: Mapping[str, Any]) -> bool:
    """It has none for an absent view, or if all its results are reused. One with a view skips the empty caption."""
    if encoder.view:
        return encoder.pixels_tensor in tensors
    return any(name.startswith(f"{encoder.name}/") for name in tensors)


def runs_on(encoder: Encoder, batch: Batch) -> bool:
    captions = range(len(by_caption(batch.tensors, encoder.name)))
    return has_input(encoder, batch.tensors) and not all(batch.part.spares(encoder.name, n) for n in captions)


class Engine:
    def __init__(self, runners: Sequence[Runner], hardware: Hardware) -> None:
        self.runners, self.hardware, self.device = runners, hardware, hardware.device
        self._is_cuda = self.device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(self.device) if self._is_cuda else None
        self._memories: dict[int, dict[str, CaptionMemory]] = {}  # by open unit and by encoder

    def begin_unit(self, unit: int) -> None:
        """From here on, the unit's captions are remembered. Otherwise only those of one batch are."""
        self._memories[unit] = defaultdict(CaptionMemory)

    def end_unit(self, unit: int) -> None:
        self._memories.pop(unit, None)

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

    def _call(self, runner: Runner, inputs: Tensors) -> _Call:
        stored, finite = runner.for_storage(runner.run(inputs))
        outputs = {name: self._to_host(tensor) for name, tensor in stored.items()}
        return _Call(inputs, outputs, self._to_host(finite))

    def _call_on_new_captions(
        self, runner: Runner, prepared: Mapping[str, Any], inputs: Tensors, memory: CaptionMemory
    ) -> tuple[_Call | None, Sequence[CaptionResult]]:
        """`inputs` are the `prepared` tensors on the device."""
        captions = texts.as_bytes(prepared[runner.encoder.captions_tensor])
        rows, call = memory.new_rows(captions), None
        all_are_new = len(rows) == len(captions)
        if rows:
            if not all_are_new:
                own = [name for name in prepared if name.startswith(f"{runner.encoder.name}/")]
                inputs = self._upload({name: prepared[name][rows] for name in own})
            call = self._call(runner, inputs)
            memory.add([captions[row] for row in rows], call.outputs)
        results = memory.recall(captions)
        return call, () if all_are_new else results

    def _turns(self, runner: Runner, batch: Batch, inputs: Tensors, memory: CaptionMemory) -> Iterator[_Turn]:
        encoder = runner.encoder
        pairs = zip(by_caption(batch.tensors, encoder.name), by_caption(inputs, encoder.name), strict=True)
        for caption, (prepared, on_device) in enumerate(pairs):
            if batch.part.spares(encoder.name, caption):
                continue
            kept = {name: prepared[name] for name in encoder.finish_needs}
            if encoder.view or encoder.captions_tensor not in prepared:
                yield _Turn(runner, caption, kept, self._call(runner, on_device))
            else:
                yield _Turn(runner, caption, kept, *self._call_on_new_captions(runner, prepared, on_device, memory))

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Flight:
        """Queues all of a batch's work. On CUDA, nothing here waits for the device."""
        inputs, turns = self._upload(batch.tensors), list[_Turn]()
        memories = self._memories.get(batch.unit, defaultdict(CaptionMemory))
        for runner in self.runners:
            if runner.encoder.view and runner.encoder.pixels_tensor not in inputs:  # absent, or the empty caption
                continue
            turns += self._turns(runner, batch, inputs, memories[runner.encoder.name])
        done = None
        if self._is_cuda:
            done = torch.cuda.Event(blocking=True)
            done.record()
        return Flight(dataclasses.replace(batch, tensors={}), turns, done)

    @torch.inference_mode()
    def land(self, flight: Flight) -> Landed:
        """Waits for a batch's outputs, and redoes those that are not finite. Flights must land in their order."""
        if not flight.has_arrived():
            flight.done.synchronize()
        notes, landed = Counter(flight.batch.notes), []
        for turn in flight.turns:
            encoder, call = turn.runner.encoder, turn.call
            if call and not call.finite.all():
                notes[f"{encoder.name}_widened"] += self._redo(turn.runner, call)
            outputs = call.outputs if call and not turn.results else gathered(turn.results)
            notes.update(encoder.count(outputs))
            landed.append((encoder, turn.caption, outputs, turn.prepared))
        return Landed(dataclasses.replace(flight.batch, notes=notes), functools.partial(_finish, landed))

    def _redo(self, runner: Runner, call: _Call) -> int:
        """In place, so that a caption's repeats get the new result too."""
        rows = (~call.finite).nonzero()[:, 0]
        again = runner.redo({name: tensor[rows.to(tensor.device)] for name, tensor in call.inputs.items()})
        for name, tensor in again.items():
            call.outputs[name][rows] = padded_to(tensor.cpu(), call.outputs[name].shape[1:])
        return len(rows)

    def encode(self, batch: Batch) -> Arrays:
        """One batch from start to end, with nothing overlapped."""
        return self.land(self.launch(batch)).arrays()
