"""What the pass of a captioner asks of its model, wherever that runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from wdsprep.dataset.codecs.members import encode_image
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.answers import Answer, Question
from wdsprep.errors import Unreachable
from wdsprep.sources.references import fill_template

_TEMPERATURE_OF_A_RETRY = 0.7  # greedy decoding would only give the same answer again


class Outage(Unreachable):
    """The model answers nothing any more, which is no sample's fault."""


def as_sent(pixels: np.ndarray, spec: CaptionerSpec) -> np.ndarray | bytes:
    return encode_image(pixels, "jpg") if spec.served else pixels


def trial_question(spec: CaptionerSpec) -> Question:
    """One that any sound model takes. It tells a fault of the model's from one of a sample's."""
    picture = as_sent(np.full((224, 224, 3), (40, 90, 200), np.uint8), spec)
    prompt = fill_template(spec.prompt, dict.fromkeys(spec.quoted_fields, "blue"))
    return Question("", prompt, [picture] * max(1, len(spec.view)), 0, "a made-up sample")


def temperature(spec: CaptionerSpec, attempt: int) -> float:
    return max(spec.temperature, _TEMPERATURE_OF_A_RETRY) if attempt else spec.temperature


class Captioner(ABC):
    batch_size = 1  # questions in one call of `answer`
    at_once = 1  # calls, each in a thread of its own
    description: str  # of where it runs

    @abstractmethod
    def answer(self, questions: Sequence[Question], attempt: int) -> list[Answer]:
        """`attempt` counts the earlier answers to these questions that were no captions. Raises Outage."""

    def close(self) -> None:  # noqa: B027
        """Ends the calls that are under way, and frees the model."""
