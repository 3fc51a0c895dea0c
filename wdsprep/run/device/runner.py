"""One encoder through a whole run: its checked model, and what happens when that fails or overflows."""

import gc
from collections.abc import Callable

import torch

from wdsprep.dataset.codecs.state_types import STATE_ROLES, is_in_blocks
from wdsprep.dataset.codecs.states import to_blocks
from wdsprep.encoders.forms import LIBRARY
from wdsprep.errors import UsageError, describe
from wdsprep.run.device.chooser import Chooser
from wdsprep.run.device.model import Model, Tensors, TooLarge
from wdsprep.run.device.reference import HostModel, describe_error, error_against, not_finite_error, tolerance
from wdsprep.run.device.tuning import Choice

# The narrow precision is given up once it has overflowed in this many batches, and in this share of all batches.
_OVERFLOWS_TO_GIVE_UP = 3
_SHARE_TO_GIVE_UP = 0.05
_NARROW_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def finite_rows(tensors: Tensors) -> torch.Tensor:
    """For each sample, whether all its values are finite."""
    # NaN and infinity both survive a maximum, which is cheaper than a mask of every value.
    rows = [x.reshape(len(x), -1) for x in tensors.values()]
    peaks = [x.abs().amax(1) if x.is_floating_point() else x[:, 0] for x in rows]
    return torch.stack([peak.float() for peak in peaks]).isfinite().all(0)


class Runner:
    def __init__(self, chooser: Chooser, warn: Callable[[str], None]) -> None:
        self.chooser, self.encoder, self.warn = chooser, chooser.encoder, warn
        columns = self.encoder.columns()
        self._in_blocks = {column.name for column in columns if is_in_blocks(column)}
        self._narrow = {x.name: _NARROW_TYPES[x.dtype] for x in columns if x.dtype in _NARROW_TYPES}
        self._narrow |= dict.fromkeys(self._in_blocks, torch.float16)  # as readers will give them
        self._model: Model | None = None
        self._spares: dict[str, Model] = {}  # by precision, for the samples that overflow
        self._batches = self._overflows = 0
        self.choice = Choice(precision=chooser.first_precision)  # other threads read it, also while models change

    @property
    def model(self) -> Model:
        if not self._model:  # a worker's death cut a change of models short
            self.load(precision=self.choice.precision)
        assert self._model
        return self._model

    def _unload(self) -> None:
        """Before the next model is loaded: a large one does not fit twice."""
        if self._model:
            self._model, self._spares = None, {}
            gc.collect()

    def _use(self, model: Model) -> None:
        self._model, self.chooser.call_size = model, model.call_size
        self.choice = Choice(
            precision=model.precision,
            form=model.form.name,
            raced=sorted(self.chooser.raced),
            call_size=model.call_size if model.call_size < self.chooser.batch_size else None,
        )

    def load(self, samples: int = 0, precision: str | None = None) -> None:
        """Loads and checks the model. `samples` is how many this device is likely to encode."""
        self._unload()
        self._use(self.chooser.choose(precision or self.chooser.first_precision, samples))

    def run(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        """float32 outputs, on the device. A fast form that fails gives way to the next one that passes the check."""
        self._batches += 1
        while True:
            try:
                return self._run_checked(tensors)
            except Exception as error:
                if self.choice.form == LIBRARY.name or isinstance(error, UsageError):
                    raise
                self.chooser.report_broken(self.model.form.name, describe(error)[:300])
            self.load(precision=self.choice.precision)

    def _run_checked(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        model, chooser = self.model, self.chooser
        outputs = model.run(tensors)
        if model.call_size != chooser.call_size:  # memory ran out, and a smaller batch may mean a new graph
            self._use(model)
            if model.form is not LIBRARY:
                error = error_against(model, chooser.probes, chooser.references)
                if error > tolerance(model):
                    raise RuntimeError(f"in batches of {model.call_size} it {describe_error(error)}")
        return outputs

    def for_storage(self, outputs: Tensors) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """The outputs in their stored types, and for each sample whether all its values are finite in those."""
        stored = {name: x.to(self._narrow.get(name, x.dtype)) for name, x in outputs.items()}
        finite = finite_rows(stored)
        return stored | {name: to_blocks(outputs[name]) for name in self._in_blocks & outputs.keys()}, finite

    def redo(self, tensors: Tensors) -> Tensors:
        """Encodes samples whose outputs were not finite again, in a wider type. The outputs are ready to store."""
        self._overflows += 1
        overflows_often = self._overflows >= max(_OVERFLOWS_TO_GIVE_UP, _SHARE_TO_GIVE_UP * self._batches)
        ladder = self.chooser.ladder
        for precision in ladder[ladder.index(self.choice.precision) + 1 :] or ["fp32"]:
            outputs = self._wider_model(precision, stay=overflows_often).run(tensors)
            overflows_often = False
            stored, finite = self.for_storage(outputs)
            if finite.all():
                return stored
        if finite_rows(outputs).all():
            has_states = any(column.role in STATE_ROLES for column in self.encoder.columns())
            raise UsageError(
                f"{self.encoder.name} has values too large for float16; encode into a new folder with "
                f"--set {self.encoder.section}.store={'bfloat16' if has_states else 'float32'}"
            )
        raise not_finite_error(self.encoder)

    def _wider_model(self, precision: str, stay: bool) -> Model:
        """A checked model in `precision` or wider. It replaces the usual one if asked to, or if both do not fit."""
        ladder = self.chooser.ladder
        if ladder.index(self.choice.precision) >= ladder.index(precision):
            return self.model
        if precision not in self._spares and not stay:
            try:
                self._spares[precision] = self.chooser.choose(precision, beside_another=True)
            except TooLarge:
                stay = True
        if stay and not isinstance(self._spares.get(precision), HostModel):
            return self._stay_in(precision)
        return self._spares[precision]

    def _stay_in(self, precision: str) -> Model:
        name, narrow = self.encoder.name, self.choice.precision
        self._batches = self._overflows = 0
        try:
            self.load(precision=precision)
        except TooLarge:
            pass  # loading goes on below, where the error no longer holds on to the device's memory
        else:
            self.warn(f"{name} overflows in {narrow}, so it goes on in {self.choice.precision}")
            return self.model
        hardware = self.chooser.hardware
        if self.encoder.weight_bytes and hardware.placement.ranks_on_host > 1:  # each would hold a copy on the host
            raise TooLarge(hardware.device, f"{name} in {precision}, which it needs since it overflows in {narrow}")
        self.warn(f"{name} does not fit the device in {precision}, so the samples that overflow are redone on the CPU")
        self.load(precision=narrow)
        self._spares[precision] = HostModel(self.encoder, hardware)
        return self._spares[precision]
