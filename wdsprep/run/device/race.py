"""Checks an encoder's forms against fp32, and races those that pass."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from wdsprep.encoders.devices import kind_of
from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.errors import UsageError, describe
from wdsprep.run.device.model import Model, TooLarge, count_samples
from wdsprep.run.device.reference import Probe, Reference, as_in_the_run, error_against, tolerance

# Trying one more form takes a second or two on a GPU, but up to minutes if it must be compiled or runs on a CPU.
_WORTH_A_QUICK_TRY_SECONDS = 30
_WORTH_A_SLOW_TRY_SECONDS = 600
_MIN_GAIN = 1.03  # a smaller difference is noise, and the earlier form stays


@dataclass
class Outcome:
    winner: Model | None = None
    raced: set[str] = field(default_factory=set)  # the forms that lost, on speed or on accuracy
    inaccurate: dict[str, float] = field(default_factory=dict)  # each one's distance from fp32
    broken: dict[str, str] = field(default_factory=dict)  # each one's error


def seconds_per_sample(model: Model, probe: Probe) -> float:
    """The best of five calls, or of fewer if they are slow. The check has warmed the model up."""
    batch, times = as_in_the_run(probe, model), list[float]()
    while len(times) < 5 and sum(times) < 1:
        start = time.perf_counter()
        next(iter(model.run(batch).values())).cpu()
        times.append(time.perf_counter() - start)
    return min(times) / count_samples(batch)


def _shortest_job_worth(form: Form, device: torch.device) -> float:
    if form.slow_to_build or kind_of(device).is_slow:
        return _WORTH_A_SLOW_TRY_SECONDS
    return _WORTH_A_QUICK_TRY_SECONDS


def check_and_race(
    forms: Sequence[Form],
    build: Callable[[Form], Model],
    probes: Sequence[Probe],
    references: Sequence[Reference],
    samples: int,
    lost_before: Collection[str] = (),
    must_fit: bool = False,
) -> Outcome:
    """Finds the fastest of `forms` that is close to fp32.

    The first form that passes the check leads. A later one is tried only if the job, `samples` on this device,
    is long enough to repay the try, and if it has not lost in an earlier run. With `must_fit`, a lack of memory
    is raised, and does not count against the form.
    """
    outcome = Outcome()
    pace: float | None = None  # the leading form's seconds per sample, once it has been timed
    pace_at_most = 0.0

    def is_worth_a_try(form: Form, leading: Model) -> bool:
        nonlocal pace
        shortest = _shortest_job_worth(form, leading.hardware.device)
        if leading.form.needs_no_race or form.name in lost_before or pace_at_most * samples < shortest:
            return False
        pace = pace or seconds_per_sample(leading, probes[0])
        return pace * samples >= shortest

    for form in forms:
        if outcome.winner and not is_worth_a_try(form, outcome.winner):
            continue
        model = None  # frees a form that lost before the next one is built
        try:
            model = build(form)
            start = time.perf_counter()
            error = error_against(model, probes, references) if references else 0.0
            check_seconds = time.perf_counter() - start
        except Exception as failure:
            if isinstance(failure, TooLarge):
                is_the_forms_fault = not must_fit
            else:
                is_the_forms_fault = not isinstance(failure, UsageError)
            if not is_the_forms_fault or (form is LIBRARY and not outcome.winner):
                raise
            outcome.broken[form.name] = describe(failure)[:300]
            continue
        if error > tolerance(model):
            outcome.inaccurate[form.name] = error
            outcome.raced.add(form.name)
        elif not (outcome.winner and pace):
            outcome.winner = model
            pace_at_most = check_seconds / sum(len(next(iter(probe.values()))) for probe in probes)
        elif (own_pace := seconds_per_sample(model, probes[0])) * _MIN_GAIN < pace:
            outcome.raced.add(outcome.winner.form.name)
            outcome.winner, pace = model, own_pace
        else:
            outcome.raced.add(form.name)
    return outcome
