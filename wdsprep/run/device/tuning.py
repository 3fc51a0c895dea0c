"""Checks the fast path against fp32, tries compiling, and remembers the outcome for the next run."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Sequence

import torch
from pydantic import BaseModel, ValidationError

from wdsprep.format import layout
from wdsprep.run.device.engine import Engine
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.runner import Runner, Tensors, TooLarge
from wdsprep.run.options import Options
from wdsprep.storage import Folder

_WORTH_COMPILING_SECONDS = 600  # of eager work per device: compiling takes a minute or two
_MIN_GAIN = 1.03
_FP32_TOLERANCE = 1e-4


class Tuning(BaseModel, frozen=True):
    batch_size: int
    precisions: dict[str, str] = {}
    variants: dict[str, str] = {}


def tuning_name(hardware: Hardware, options: Options) -> str:
    """Asking for another precision, or running on another kind of device, is tuned afresh."""
    device = re.sub(r"\W+", "-", hardware.name.lower())
    return f"{layout.STATE}/tuning/{device}-{hardware.precisions[0]}-compile-{options.compile}.json"


def load_tuning(folder: Folder, name: str) -> Tuning | None:
    try:
        return Tuning.model_validate_json(folder.read(name) or b"")
    except ValidationError:
        return None


def worst_error(outputs: Sequence[Tensors], references: Sequence[Tensors]) -> float:
    """The largest relative L2 distance of any sample in any column."""
    errors = [
        (ours[name] - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1).clamp_min(1e-12)
        for ours, reference in zip(outputs, references, strict=True)
        for name, exact in reference.items()
    ]
    return float(torch.cat(errors).nan_to_num(torch.inf, torch.inf).max())


def _references(runner: Runner, probes: Sequence[Tensors]) -> list[Tensors]:
    """On the device or, for a model that fits it only in half precision, on the CPU."""
    with contextlib.suppress(TooLarge) if runner.precision != "fp32" else contextlib.nullcontext():
        return [runner.run(tensors, "fp32") for tensors in probes]
    runner.unload("fp32")
    host = Runner(runner.encoder, dataclasses.replace(runner.hardware, device=torch.device("cpu")), runner.warn)
    outputs = [host.run({name: x.cpu() for name, x in tensors.items()}, "fp32") for tensors in probes]
    return [{name: x.to(runner.hardware.device) for name, x in output.items()} for output in outputs]


def _check_precision(runner: Runner, probes: Sequence[Tensors], references: Sequence[Tensors], cpu_form: bool) -> None:
    """Widens the runner until it is close to fp32. The CPU's own form is the more exact one, so it is what counts."""
    if runner.precision != "fp32":
        runner.unload("fp32")  # a large text model does not fit twice
    while True:
        if cpu_form:
            runner.use_cpu_form()
        if runner.precision == "fp32" or not probes:
            return
        error = worst_error([runner.run(tensors) for tensors in probes], references)
        if error <= runner.encoder.tolerance:
            return
        fault = "is not finite" if error == torch.inf else f"is {error:.1%} away from fp32"
        runner.warn(f"{runner.encoder.name} {fault} in {runner.precision}, so it runs in {runner.wider[0]}")
        runner.unload(runner.precision)
        runner.run_eagerly()
        runner.precision = runner.wider[0]


def seconds_per_batch(runner: Runner, batch: Tensors, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):  # the first call warms up
        start = time.perf_counter()
        next(iter(runner.run(batch).values())).cpu()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _try_compiling(runner: Runner, probe: Tensors, batch_size: int, one_size: bool, samples: int) -> None:
    count = len(probe["pixels"])
    batch = {name: x[torch.arange(batch_size, device=x.device) % count] for name, x in probe.items()}
    eager = seconds_per_batch(runner, batch)
    if eager * samples / batch_size >= _WORTH_COMPILING_SECONDS:
        runner.compile(batch_size, one_size)
        if seconds_per_batch(runner, batch) * _MIN_GAIN > eager:
            runner.run_eagerly()


def tune(
    engine: Engine, probes: Sequence[Tensors], start: Tuning, compile: str, one_size: bool, samples: int
) -> Tuning:
    """Loads the models. What `start` records is checked but not tried again. `samples` is per device."""
    for runner in engine.runners:
        name, ladder = runner.encoder.name, runner.ladder
        recorded = start.precisions.get(name)
        runner.precision = recorded if recorded in ladder else ladder[0] if probes else "fp32"
        references: list[Tensors] = []
        if runner.precision != "fp32" or runner.encoder.convolutional:
            references = _references(runner, probes)
        variant, device = start.variants.get(name), engine.hardware.device.type
        fast, compiled = runner.encoder.convolutional, variant == "compiled" or compile == "on"
        _check_precision(runner, probes, references, fast and device == "cpu" and not compiled and variant != "")
        if fast and compiled:
            runner.compile(start.batch_size, one_size)
        elif fast and variant is None and compile == "auto" and probes and device == "cuda":
            _try_compiling(runner, probes[0], start.batch_size, one_size, samples)
        if runner.variant not in ("", "fused") and probes:
            error = worst_error([runner.run(tensors) for tensors in probes], references)
            if error > (_FP32_TOLERANCE if runner.precision == "fp32" else runner.encoder.tolerance):
                runner.warn(f"the {runner.variant} form of {name} is {error:.2%} away from fp32, and is not used")
                runner.run_eagerly()
        runner.checked = True
        if runner.variant:
            runner.unload(runner.precision)
        else:
            runner.net(runner.precision)
    return Tuning(
        batch_size=start.batch_size,
        precisions={runner.encoder.name: runner.precision for runner in engine.runners},
        variants={runner.encoder.name: runner.variant for runner in engine.runners},
    )
