"""All of a rank's models: their check at the start, and the record of how they run."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
from PIL import Image

from wdsprep.encoders.base import Encoder, Rows
from wdsprep.errors import UsageError
from wdsprep.records import Batch
from wdsprep.run.coordination.messages import Check
from wdsprep.run.device.chooser import Chooser
from wdsprep.run.device.engine import Engine, has_input, runs_on
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model, TooLarge
from wdsprep.run.device.reference import Probe, compute_references
from wdsprep.run.device.runner import Runner
from wdsprep.run.device.tuning import Tuning
from wdsprep.run.options import Options

_SAMPLES_IN_A_PROBE = 3


def _made_up_probe(encoders: Sequence[Encoder]) -> Probe:
    """For a run that has no sample at hand. No model runs unchecked."""
    coarse, tensors = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)), {}
    for encoder in encoders:
        size, images = (256, 256), []
        if encoder.view:
            size = next(iter(encoder.view.spec.sizes), size)
            images = [np.array(coarse.resize(size, Image.Resampling.BICUBIC))]
            if encoder.sees_whole_pictures:
                images = list(map(encoder.from_whole_picture, images))
            else:
                tensors[encoder.view.tensor] = np.stack(images)
        pictures = {view.name: images for view in encoder.views}
        rows = Rows(size, ["Soft patches of colour."], [(0, 0, 0)], images, ["a made-up sample"], pictures=pictures)
        tensors |= encoder.prepare(rows).tensors
    return tensors


def _with_every_input(probe: Probe, encoders: Sequence[Encoder]) -> Probe:
    """The first samples may lack an optional view, or need no text encoder. Its model must be checked all the same."""
    lacking = [encoder for encoder in encoders if not has_input(encoder, probe)]
    count = len(next(iter(probe.values()), [0]))
    return {**{name: np.repeat(x, count, 0) for name, x in _made_up_probe(lacking).items()}, **probe}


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
        self._runners = []
        for encoder in (encoder.of_one_caption for encoder in encoders if encoder.has_weights):
            recorded = start.choices.get(encoder.name)
            chooser = Chooser(encoder, hardware, options, start.batch_size, recorded, warn, loaded[encoder.section])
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
            probe = {name: np.array(np.asarray(tensor)[:_SAMPLES_IN_A_PROBE]) for name, tensor in batch.tensors.items()}
            self._load_in_order(due, Check(probes=[probe], references={}, samples=0))
            self.defer(set(self.deferred) - {runner.encoder.name for runner in due})

    def make_check(self, probes: Sequence[Probe] = (), samples: int = 0) -> Check:
        """Computes the fp32 references, which is done once for all ranks. `samples` is each device's likely share."""
        if not self._runners:
            return Check(probes=[], references={}, samples=samples)
        encoders = [runner.encoder for runner in self._runners]
        probes = [_with_every_input(probe, encoders) for probe in probes] or [_made_up_probe(encoders)]
        references = {
            runner.encoder.name: compute_references(runner.encoder, self._hardware, probes)
            for runner in self._runners
            if runner.chooser.needs_references
        }
        return Check.model_validate({"probes": probes, "references": references, "samples": samples})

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
            chooser, first = runner.chooser, self._first_views.setdefault(runner.encoder.section, runner)
            if first is not runner:
                chooser.follow(first.choice)
            chooser.probes, chooser.references = check.probes, check.references.get(runner.encoder.name, [])
            if chooser.needs_references and not chooser.references:  # deferred, or rank 0's device is another
                chooser.references = compute_references(runner.encoder, self._hardware, check.probes)
            runner.load(check.samples if first is runner else 0)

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
