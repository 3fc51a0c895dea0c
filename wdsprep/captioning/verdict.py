"""When so many answers are no captions that the settings must be wrong, and what to say then."""

from collections import Counter
from collections.abc import Iterable

from wdsprep.encoders.captioner.answers import Answer, Fault, Question
from wdsprep.errors import UsageError

_ENOUGH_TO_JUDGE = 16
_FIXES = {
    Fault.UNFINISHED: "reach max_tokens{example}. Raise {section}.max_tokens, or ask for fewer words in its prompt",
    Fault.LOOPING: "repeat themselves{example}. Try another prompt or model, or --precision fp32",
    Fault.EMPTY: "are empty{example}. Try another prompt or model, or --precision fp32",
    Fault.REFUSED: "are refused{example}. If the pictures are too large for the model, lower {section}.size",
}


class Verdict:
    """Of one rank's answers."""

    def __init__(self, section: str, is_strict: bool, sees_all: bool) -> None:
        """`sees_all` says that they are all the answers of a new dataset."""
        self._section, self._is_strict, self._sees_all = section, is_strict, sees_all
        self._captions, self._faults, self._examples = 0, Counter[str](), dict[str, str]()

    def note(self, question: Question, answer: Answer) -> None:
        if not answer.fault:
            self._captions += 1
            return
        self._faults[answer.fault] += 1
        self._examples.setdefault(answer.fault, f"{question.name}: {answer.detail}".removesuffix(": "))

    def note_known(self, answers: Iterable[Answer]) -> None:
        """Those of an earlier run. Without its captions, what it has left for this one might all be faults."""
        self._captions += sum(bool(answer.text) for answer in answers)

    @property
    def is_in_doubt(self) -> bool:
        return self._is_strict and self._faults.total() > self._captions

    def _refuse(self) -> None:
        ((fault, count),) = self._faults.most_common(1)
        what = _FIXES[Fault(fault)].format(section=self._section, example=f" (as for {self._examples[fault]})")
        raise UsageError(
            f"{count:,} of the first {self._captions + self._faults.total():,} answers of {self._section} {what}. "
            "To go on with these captions missing, add --set limits.skipped=1"
        )

    def check(self) -> None:
        if self.is_in_doubt and self._faults.total() >= _ENOUGH_TO_JUDGE:
            self._refuse()

    def conclude(self) -> None:
        """A small dataset has too few samples for `check`."""
        if self.is_in_doubt and self._sees_all:
            self._refuse()
