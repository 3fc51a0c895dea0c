"""All of a rank's models: their check at the start, and the record of how they run."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np

from wdsprep.encoders.base import Encoder
from wdsprep.errors import UsageError
from wdsprep.records import Batch
from wdsprep.run.coordination.messages import Check
from wdsprep.run.device.chooser import Chooser
from wdsprep.run.device.engine import Engine, runs_on
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model, TooLarge
from wdsprep.run.device.probes import SAMPLES_IN_A_PROBE, clip_probe, probes_in_a_clip, shared_probes
from wdsprep.run.device.reference import Probe, compute_references
from wdsprep.run.device.runner import Runner
from wdsprep.run.device.tuning import Tuning
from wdsprep.run.options import Options


class Models:
    def __init__(
        self,
        encoders: Sequence[Encoder],
        hardware: Hardware,
        options: Options,
        start: Tuning,
        warn: Callable[[str], None],
        two_passes: Callable[[], str] = str,
    ) -> None:
        """Loads nothing yet. `start` is what an earlier run recorded, or only a batch size.

        `two_passes` says how to run the models on pixels apart from those on captions.
        """
        self._hardware, self._batch_size, self._two_passes = hardware, start.batch_size, two_passes
        loaded = defaultdict[str, weakref.WeakSet[Model]](weakref.WeakSet)  # by the recipe's section
        self._runners, self._views = [], [view for encoder in encoders for view in encoder.views]
        has_clips = any(encoder.takes_clips for encoder in encoders)
        for encoder in (encoder.of_one_caption for encoder in encoders if encoder.has_weights):
            recorded = start.choices.get(encoder.name)
            # Beside clips, a batch of stills has many times the batch size, and a large text encoder should gain by it.
            call_size = max(start.batch_size, encoder.least_batch if has_clips else 0)
            chooser = Chooser(encoder, hardware, options, call_size, recorded, warn, loaded[encoder.section])
            self._runners.append(Runner(chooser, warn))
        self.engine = Engine(list(self._runners), hardware)
        self._recorded, self._deferred = start.choices, list[Runner]()
        self._first_views: dict[str, Runner] = {}  # by the recipe's section. Only they race, and the others follow.

    def needed_by(self, batch: Batch) -> set[str]:
        """The encoders whose models run on this batch."""
        return {runner.encoder.name for runner in self.engine.runners if runs_on(runner.encoder, batch)}

    @property
    def deferred(self) -> list[str]:
        return [runner.encoder.name for runner in self._deferred]

    def defer(self, encoders: Collection[str]) -> None:
        """These models are neither loaded nor checked until a batch needs them, which may be never."""
        self._deferred = [runner for runner in self.engine.runners if runner.encoder.name in encoders]
        self._runners = [runner for runner in self.engine.runners if runner not in self._deferred]

    def load_for(self, batch: Batch) -> None:
        """Loads the deferred models that the batch needs, and checks them on its first samples."""
        if due := [runner for runner in self._deferred if runs_on(runner.encoder, batch)]:
            first = {name: np.array(np.asarray(tensor)[:SAMPLES_IN_A_PROBE]) for name, tensor in batch.tensors.items()}
            self._load_in_order(due, self._with_no_references(due, [first], 0))
            self.defer(set(self.deferred) - {runner.encoder.name for runner in due})

    def _with_no_references(self, runners: Sequence[Runner], first_samples: Sequence[Probe], samples: int) -> Check:
        encoders, is_slow = [runner.encoder for runner in runners], self._hardware.kind.is_slow
        probes = shared_probes(first_samples, encoders, self._views)
        clips = {x.name: clip_probe(first_samples, x, is_slow) for x in encoders if x.takes_clips}
        return Check.model_validate({"probes": probes, "clips": clips, "references": {}, "samples": samples})

    def make_check(self, first_samples: Sequence[Probe] = (), samples: int = 0) -> Check:
        """Computes the fp32 references, which is done once for all ranks. `samples` is each device's likely share."""
        if not self._runners:
            return Check(probes=[], references={}, samples=samples)
        check = self._with_no_references(self._runners, first_samples, samples)
        references = {
            runner.encoder.name: compute_references(runner.encoder, self._hardware, check.of(runner.encoder.name))
            for runner in self._runners
            if runner.chooser.needs_references
        }
        return Check.model_validate({**dict(check), "references": references})

    def preload(self) -> None:
        for runner in self._runners:
            runner.chooser.preload()

    def load(self, check: Check) -> None:
        """Checks each model against its references, and races its forms."""
        self._load_in_order(self._runners, check)

    def _load_in_order(self, runners: Sequence[Runner], check: Check) -> None:
        # Text comes first, so that the VAE's need for memory is checked with those weights on the device.
        in_order = sorted(runners, key=lambda runner: bool(runner.encoder.view))
        try:
            self._load(in_order, check)
        except TooLarge as error:
            if in_order[0].encoder.view or not in_order[-1].encoder.view:
                raise
            raise UsageError(f"{error}. {self._two_passes()}") from None

    def _load(self, runners: Sequence[Runner], check: Check) -> None:
        for runner in runners:
            encoder, chooser = runner.encoder, runner.chooser
            first = self._first_views.setdefault(encoder.section, runner)
            if first is not runner:
                chooser.follow(first.choice)
            chooser.probes, chooser.references = check.of(encoder.name), check.references.get(encoder.name, [])
            if chooser.needs_references and not chooser.references:  # deferred, or rank 0's device is another
                chooser.references = compute_references(encoder, self._hardware, chooser.probes)
            samples = check.samples if first is runner else 0
            if encoder.view and encoder.takes_clips:  # the race times the probe, and so counts the job in those
                samples = round(samples * probes_in_a_clip(chooser.probes[0], encoder.view))
            runner.load(samples)

    @property
    def tuning(self) -> Tuning:
        choices = {name: choice for name, choice in self._recorded.items() if name in self.deferred}
        choices |= {runner.encoder.name: runner.choice for runner in self._runners}
        return Tuning(batch_size=self._batch_size, choices=choices)

    def adopt(self, tuning: Tuning) -> None:
        """Runs the models as rank 0 does. A close race may have gone the other way here."""
        for runner in self._runners:
            ours, theirs = runner.choice, tuning.choices[runner.encoder.name]
            if (ours.precision, ours.form) != (theirs.precision, theirs.form):
                given_up = [*theirs.raced, ours.form] if ours.form != theirs.form else theirs.raced
                runner.chooser.adopt(theirs.model_copy(update={"raced": given_up}))
                runner.load()
