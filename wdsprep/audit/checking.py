"""`wdsprep verify`: which checks are made, and what is said of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.audit import verification
from wdsprep.audit.state import State
from wdsprep.audit.verification import Faults
from wdsprep.dataset.migrations.runs import how_to_mend, known_faults
from wdsprep.jobs.console import Console
from wdsprep.jobs.progress import counting
from wdsprep.run.options import Options
from wdsprep.run.reporting.summary import describe_size
from wdsprep.text import first_few


def _command(state: State) -> str:
    return "`wdsprep remix`" if state.manifest.remix else "`wdsprep encode`"


@dataclass(frozen=True, kw_only=True)
class Checking:
    deep: bool
    repair: bool
    sources: Sequence[str]
    options: Options
    trusted: bool
    seed: int
    console: Console

    def _report(self, faults: Faults) -> None:
        for name, fault in sorted(faults.items()):
            self.console.say(f"Bad: {name}: {fault}")

    def _deep_faults(self, state: State, bad: set[str]) -> Faults:
        if state.manifest.remix and not (state.plan and state.plan.is_revised):
            from wdsprep.audit.copies import verify_copies

            faults, count = verify_copies(state, bad, self.sources, self.seed)
            summary = f"Compared {count} samples with the datasets that they were copied from."
        else:
            from wdsprep.audit.recomputation import verify_deeply

            faults, count, worst = verify_deeply(state, bad, self.sources, self.options, self.trusted, self.seed)
            summary = f"Encoded {count} samples again: the largest error is {worst:.2%}."
        self._report(faults)
        self.console.say(summary)
        return faults

    def _without_bad_indexes(self, state: State, faults: Faults, indexes: Sequence[str]) -> Faults:
        """A bad index loses nothing, since its tar tells all that it holds."""
        if indexes and self.repair:
            verification.mend_indexes(state, indexes)
            self.console.say(f"Written again: {first_few(list(indexes))}.")
        elif indexes:
            self.console.say("To have the bad indexes written again from their shards, add --repair.")
        return {name: fault for name, fault in faults.items() if name not in indexes}

    def _redo(self, state: State, units: int) -> None:
        self.console.say(f"Units to do again: {units}. Run the {_command(state)} command again.")

    def _handle_wrong_columns(self, state: State, is_sound: bool) -> None:
        can_be_redone = bool(state.plan and not (state.complete or state.plan.copies_known_faults))
        if self.repair and can_be_redone:
            self._redo(state, verification.start_over(state))
        else:
            self.console.say(how_to_mend(state.reader.url, state.complete and is_sound, can_be_redone))

    def _handle_faults(self, state: State, faults: Faults) -> None:
        if lost := verification.irreplaceable(state, faults):
            self.console.say(f"--repair cannot make {first_few(lost)} again, so restore that from a copy.")
        if len(lost) == len(faults):
            return
        if self.repair:
            self._redo(state, verification.repair(state, {x: y for x, y in faults.items() if x not in lost}))
        else:
            advice = f"To have the bad shards made again, add --repair, then run the {_command(state)} command again."
            self.console.say(advice)

    def is_good(self, state: State) -> bool:
        """Checks one dataset. It is good if it is complete and, after any repair, has no fault."""
        if state.is_being_revised:
            self.console.say("`add` or `drop` has not finished. Wait for it or, if it has stopped, run it again.")
            return False
        with counting(self.console, len(state.manifest.shards), "shards") as advance:
            faults: Faults = verification.verify(state, advance)
        self._report(faults)
        indexes = verification.indexes(state, faults)
        faults = self._without_bad_indexes(state, faults, indexes)
        if self.deep:
            faults = {**faults, **self._deep_faults(state, set(faults))}
        if wrong_columns := known_faults(state.manifest.models):
            self._report({encoder: f"{fault}." for encoder, fault in wrong_columns.items()})
            self._handle_wrong_columns(state, not faults)
            return False
        if faults:
            self._handle_faults(state, faults)
        if faults or (indexes and not self.repair):
            return False
        unfinished = "" if state.complete else " The job is not complete."
        self.console.say("\n".join([f"Good: {describe_size(state.manifest)}.{unfinished}", *state.remarks()]))
        return state.complete
