"""How a dataset's models ran on one kind of device, kept so that a resumed run does the same."""

import contextlib
import re

from pydantic import BaseModel, ValidationError

from wdsprep.dataset import layout
from wdsprep.dataset.migrations.tunings import earlier_tuning
from wdsprep.storage import Folder


class Choice(BaseModel, frozen=True):
    """How one encoder runs."""

    precision: str
    form: str | None = None
    raced: list[str] = []  # the forms that need no further try: they lost, or the user named another
    call_size: int | None = None  # if a whole batch did not fit the device


class Tuning(BaseModel, frozen=True):
    batch_size: int
    choices: dict[str, Choice] = {}  # by encoder

    def with_batch_size(self, batch_size: int) -> "Tuning":
        """A batch size that the user names also clears what was learnt from running out of memory."""
        choices = {name: choice.model_copy(update={"call_size": None}) for name, choice in self.choices.items()}
        return Tuning(batch_size=batch_size, choices=choices)


class TuningRecord:
    """A tuning's file. Asking for another precision, or running on another kind of device, is tuned afresh."""

    def __init__(self, folder: Folder, device: str, precision: str) -> None:
        kind = re.sub(r"\W+", "-", device.lower())
        self._folder, self.name = folder, f"{layout.TUNING}/{kind}-{precision}.json"
        self._saved: Tuning | None = None

    def load(self) -> Tuning | None:
        with contextlib.suppress(ValidationError):
            self._saved = Tuning.model_validate_json(
                self._folder.read(self.name) or earlier_tuning(self._folder, self.name)
            )
        return self._saved

    def save(self, tuning: Tuning) -> None:
        """If it has changed."""
        if tuning != self._saved:
            self._folder.write(self.name, tuning.model_dump_json().encode())
            self._saved = tuning
