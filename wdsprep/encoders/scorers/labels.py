"""Which of a classifier's classes a scorer's `label` means."""

import difflib
from collections.abc import Sequence

from wdsprep.errors import UsageError
from wdsprep.text import first_few

_SHOWN = 12


def _matches(word: str, labels: Sequence[str]) -> list[int]:
    """ImageNet's labels list synonyms, as in "tabby, tabby cat". One of them will do, and so will another case."""
    exact = [number for number, label in enumerate(labels) if label == word]
    plain = word.strip().casefold()
    return exact or [
        number
        for number, label in enumerate(map(str.casefold, labels))
        if plain == label or plain in map(str.strip, label.split(","))
    ]


def find_class(label: str | int | None, labels: Sequence[str], model: str, name: str) -> int:
    """`name` is the scorer's. It stands in for a label that is not given."""
    if label is None and len(labels) == 1:
        return 0
    word, fix = name if label is None else str(label), f"--set scorers.{name}.label="
    found = _matches(word, labels)
    if len(found) == 1:
        return found[0]
    if isinstance(label, int) and 0 <= label < len(labels):
        return label
    if found and label is not None:
        choices = first_few([f"{number} ({labels[number]})" for number in found], _SHOWN)
        raise UsageError(
            f"{model} has several classes called {word}: {choices}. Choose by number, with {fix}{found[0]}"
        )
    has = f"its labels are {first_few(list(map(repr, labels)), _SHOWN)}"
    if label is None:
        raise UsageError(f"{model} has {len(labels):,} classes, and {has}. Say which one to score, with {fix}LABEL")
    close = difflib.get_close_matches(word.casefold(), [x.strip() for y in labels for x in y.casefold().split(",")], 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Name one of them, or its number from 0, with {fix}LABEL"
    raise UsageError(f"{model} has no label {label!r}; {has}. {hint}")
