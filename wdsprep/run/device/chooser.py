"""Which forms and precisions an encoder may run in, and the choice among them."""

import weakref
from collections.abc import Callable, Sequence

from wdsprep.encoders.base import Encoder
from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.errors import UsageError
from wdsprep.run.device.hardware import DTYPES, Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.device.race import Outcome, check_and_race
from wdsprep.run.device.reference import Probe, Reference, describe_error
from wdsprep.run.device.tuning import Choice
from wdsprep.run.options import VAE_FORMS, Options


class Chooser:
    """Gives checked models. `probes` and `references` must be set before the first one is asked for."""

    def __init__(
        self,
        encoder: Encoder,
        hardware: Hardware,
        options: Options,
        batch_size: int,
        recorded: Choice | None,
        warn: Callable[[str], None],
        loaded: "weakref.WeakSet[Model] | None" = None,
    ) -> None:
        """`loaded` holds the models that are on the device. The choosers of one model's views share it."""
        self._loaded = weakref.WeakSet[Model]() if loaded is None else loaded
        self.encoder, self.hardware, self.warn = encoder, hardware, warn
        self.probes: Sequence[Probe] = ()
        self.references: Sequence[Reference] = ()
        self.ladder = [
            name for name in hardware.precisions if name == hardware.asked or name not in encoder.unsafe_precisions
        ]
        self.broken: set[str] = set()  # the forms that have raised in this run
        self._forms = {form.name: form for form in encoder.forms}
        self._named = self._forms.get(options.form)
        if encoder.takes_form_flag and options.form in VAE_FORMS and not self._named:
            raise UsageError(f"--form {options.form} cannot run: it does not serve a plug-in. Leave --form out")
        if self._named and hardware.asked == "auto":  # some forms are made for one precision
            suited = [x for x in self.ladder if not self._named.unsuited(encoder, hardware.device, DTYPES[x])]
            self.ladder = suited or self.ladder
        self.batch_size = batch_size
        self._preloaded: Model | None = None
        self.adopt(recorded)

    def adopt(self, recorded: Choice | None) -> None:
        """Starts from what an earlier run or rank 0 chose."""
        self._recorded = recorded or Choice(precision=self.ladder[0])
        self.raced = set(self._recorded.raced)
        self.call_size = min(self.batch_size, self._recorded.call_size or self.batch_size)
        self.first_precision = self._recorded.precision
        if self.first_precision not in self.ladder:
            self.first_precision = self.ladder[0]

    def _automatic_forms(self) -> list[Form]:
        """In the order in which they are tried."""
        first = self._recorded.form
        forms = [
            form
            for form in self.encoder.forms
            if (form.name == first or self.hardware.kind.name in form.automatic_on) and form.name not in self.broken
        ]
        sure_winners = [form for form in forms if form.needs_no_race and form.name not in self.raced]
        return sorted(forms, key=lambda form: (form not in sure_winners, form.name != first))

    def candidates(self, precision: str) -> list[Form]:
        device, dtype = self.hardware.device, DTYPES[precision]
        if named := self._named:
            if obstacle := named.unsuited(self.encoder, device, dtype) or named.missing(device):
                raise UsageError(f"--form {named.name} cannot run: {obstacle}. --form auto takes a form that can")
            return [named]
        usable = []
        for form in self._automatic_forms():
            if form.unsuited(self.encoder, device, dtype):
                continue
            if not (missing := form.missing(device)):
                usable.append(form)
            elif not usable:  # it would have been the first choice
                self.warn(f"the {form.name} form of {self.encoder.name} is not used: {missing}")
        return usable

    @property
    def needs_references(self) -> bool:
        return self.first_precision != "fp32" or self.candidates("fp32") != [LIBRARY]

    def _build(self, form: Form, precision: str) -> Model:
        preloaded, self._preloaded = self._preloaded, None
        if preloaded and (preloaded.form, preloaded.precision) == (form, precision):
            return preloaded
        del preloaded
        self.hardware.free_cached_memory()
        twin = next((x for x in self._loaded if (x.form, x.precision) == (form, precision) and self._is_twin(x)), None)
        model = Model(self.encoder, form, precision, self.hardware, self.call_size, self.warn, twin)
        self._loaded.add(model)
        return model

    def _is_twin(self, model: Model) -> bool:
        return model.encoder is not self.encoder and model.encoder.model == self.encoder.model

    def follow(self, choice: Choice) -> None:
        """Takes the form and the precision of another view of the same model, so that the two can share it."""
        own_call_size = {"call_size": self._recorded.call_size}
        self.adopt(choice.model_copy(update=own_call_size))

    def preload(self) -> None:
        """Loads the likeliest model while rank 0 still computes the references. `choose` reports any fault."""
        form = self.candidates(self.first_precision)[0]
        try:
            self._preloaded = self._build(form, self.first_precision)
        except Exception:
            self._preloaded = None

    def report_broken(self, form: str, error: str) -> None:
        if self._named:
            raise UsageError(f"--form {form} failed ({error}). --form auto takes a form that works")
        if form != LIBRARY.name:  # that is the last resort
            self.broken.add(form)
        what = "torch.compile" if form == "compiled" else f"the {form} form"
        self.warn(f"{what} failed, so {self.encoder.name} runs in another form ({error})")

    def _race(self, precision: str, samples: int, beside_another: bool) -> Outcome:
        outcome = check_and_race(
            self.candidates(precision),
            lambda form: self._build(form, precision),
            self.probes,
            self.references,
            samples,
            self.raced,
            must_fit=beside_another or bool(self._named),
        )
        for form, error in outcome.broken.items():
            self.report_broken(form, error)
        return outcome

    def choose(self, precision: str, samples: int = 0, beside_another: bool = False) -> Model:
        """The fastest accurate form, in `precision` or else in a wider one.

        `samples` is what is left to encode. `beside_another` says that a copy of the model is on the device already.
        """
        name, precisions = self.encoder.name, self.ladder[self.ladder.index(precision) :]
        for tried, wider in zip(precisions, [*precisions[1:], None], strict=True):
            outcome = self._race(tried, samples, beside_another)
            if outcome.winner:
                for form, error in outcome.inaccurate.items():
                    self.warn(f"the {form} form of {name} {describe_error(error)}, and is not used")
                self.raced |= outcome.raced
                if self._named:  # so that a resumed run keeps to it
                    self.raced |= set(self._forms)
                self.raced.discard(outcome.winner.form.name)
                self.hardware.free_cached_memory()
                return outcome.winner
            fault = describe_error(min(outcome.inaccurate.values()))
            if wider:
                self.warn(f"{name} {fault} in {tried}, so it runs in {wider}")
        if self._named and self._named is not LIBRARY:
            raise UsageError(f"in the {self._named.name} form, {name} {fault}. --form auto takes a form that is right")
        raise UsageError(
            f"{name} in fp32 does not give what it gave at the start, or on rank 0; "
            f"check the device, and this machine's copy of {self.encoder.model['model']}"
        )
