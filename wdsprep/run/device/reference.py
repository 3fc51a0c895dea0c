"""What an encoder gives in fp32 for a few samples, and how far another form or precision is from that.

References live on the host as arrays, so that rank 0 can send them to the others, and so that no device tensor
is alive when the workers fork.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from wdsprep.encoders.base import Encoder
from wdsprep.encoders.distance import column_distances
from wdsprep.encoders.forms import LIBRARY
from wdsprep.errors import UsageError
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model, Tensors, TooLarge, count_samples, repeated, to_device
from wdsprep.text import human_bytes

Probe = Mapping[str, np.ndarray]  # a small batch of inputs
Reference = Mapping[str, np.ndarray]  # an encoder's outputs for one probe
_FP32_TOLERANCE = 1e-4


class HostModel(Model):
    """The library's form in fp32 on the CPU, for a model that fits its device only in half precision."""

    def __init__(self, encoder: Encoder, hardware: Hardware) -> None:
        host = dataclasses.replace(hardware, device=torch.device("cpu"), threads=hardware.placement.cores)
        with _torch_threads(host.threads):
            super().__init__(encoder, LIBRARY, "fp32", host, 8, lambda _: None)
        self._device = hardware.device

    def run(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        with _torch_threads(self.hardware.threads):
            outputs = super().run({name: tensor.cpu() for name, tensor in tensors.items()})
        return {name: tensor.to(self._device) for name, tensor in outputs.items()}


@contextlib.contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """A GPU's rank runs torch on one thread, which would make a large model take minutes."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _outputs(model: Model, device: torch.device, probes: Sequence[Probe]) -> list[Reference]:
    outputs = [{name: x.cpu().numpy() for name, x in model.run(to_device(probe, device)).items()} for probe in probes]
    if not all(np.isfinite(array).all() for output in outputs for array in output.values()):
        raise not_finite_error(model.encoder)
    return list(outputs)


def compute_references(encoder: Encoder, hardware: Hardware, probes: Sequence[Probe]) -> list[Reference]:
    """On the device or, if the model does not fit it in fp32, on the CPU."""
    if hardware.memory and encoder.weight_bytes > hardware.memory:  # it fits in no precision, so fetch no weights
        raise TooLarge(hardware.device, f"the {human_bytes(encoder.weight_bytes)} of weights of {encoder.name}")
    with contextlib.suppress(TooLarge):
        return _outputs(Model(encoder, LIBRARY, "fp32", hardware, 8, lambda _: None), hardware.device, probes)
    hardware.free_cached_memory()
    return _outputs(HostModel(encoder, hardware), hardware.device, probes)


def as_in_the_run(arrays: Mapping[str, np.ndarray], model: Model) -> Tensors:
    """On the model's device, and on a GPU repeated to a whole batch.

    The check then meets the kernels, the graph and the need for memory that the run will meet.
    """
    tensors = to_device(arrays, model.hardware.device)
    if not model.hardware.kind.needs_large_batches:
        return tensors
    return repeated(tensors, max(model.call_size, count_samples(tensors)))


def error_against(model: Model, probes: Sequence[Probe], references: Sequence[Reference]) -> float:
    """The largest relative L2 distance of any sample in any column. Infinite if a value is not finite."""
    worst, columns = 0.0, {column.name: column for column in model.encoder.columns()}
    for probe, reference in zip(probes, references, strict=True):
        outputs = model.run(as_in_the_run(probe, model))
        count = count_samples(outputs)
        left_out = repeated(model.encoder.arbitrary_tokens(probe), count)
        for name, exact in repeated(to_device(reference, model.hardware.device), count).items():
            errors = column_distances(columns.get(name), outputs[name], exact, left_out.get(name))
            worst = max(worst, float(errors.max()))
    return worst


def tolerance(model: Model) -> float:
    if model.precision == "fp32" and model.form is not LIBRARY:
        return _FP32_TOLERANCE
    return model.encoder.tolerance


def not_finite_error(encoder: Encoder) -> UsageError:
    return UsageError(f"{encoder.name} is not finite even in fp32; check the model {encoder.model['model']}")


def describe_error(error: float) -> str:
    return "is not finite" if error == torch.inf else f"is {error:.2%} away from fp32"
