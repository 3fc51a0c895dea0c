"""What a captioner is asked, what it answers, and whether that answer is a caption."""

import enum
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from wdsprep.text import storable

_THOUGHTS = re.compile(r"\A.*</think>", re.DOTALL)  # a chat template may have opened them already
_REPEATED = re.compile(r"(.{1,200}?)\1{3,}")
_SHORTEST_LOOP = 48  # characters, so that "ha ha ha ha" on a sign is none
_END_OF_A_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f\n]")
_SHORTEST_SENTENCE = 20
_LIKE_A_CONTROL_TOKEN = re.compile(r"<(?=[^\s<>]{1,64}>)|\[(?=/?[A-Z_]{2,32}\])")
_ZERO_WIDTH_SPACE = "\u200b"


class Fault(enum.StrEnum):
    """Why a sample has no text from a captioner."""

    EMPTY = "empty"
    UNFINISHED = "unfinished"  # it was cut off at `max_tokens`
    LOOPING = "looping"
    REFUSED = "refused"  # the model or its server fails on this sample, and not on others


class Answer(NamedTuple):
    """It has either a text or a fault."""

    text: str = ""
    fault: str = ""
    detail: str = ""  # of a fault, for an error. It is not stored.


@dataclass(frozen=True, slots=True)
class Question:
    identity: str  # the sample's KEY, and then a digest of whatever else the answer depends on
    prompt: str
    pictures: Sequence[Any]  # uint8 [H, W, 3] or, for a server, the bytes of JPEG files
    seed: int
    name: str  # for errors


def is_looping(text: str) -> bool:
    """Whether a stretch comes four times in a row, or a sentence four times anywhere."""
    flat = " ".join(text.split())
    if any(len(match[0]) >= _SHORTEST_LOOP for match in _REPEATED.finditer(flat + " ")):
        return True
    sentences = Counter(sentence.strip() for sentence in _END_OF_A_SENTENCE.split(text))
    return any(count >= 4 and len(sentence) >= _SHORTEST_SENTENCE for sentence, count in sentences.items())


def judged(output: str, is_cut_off: bool = False) -> Answer:
    """What a model has written, as a caption or as a fault. A reasoning model's thoughts are left out."""
    text = storable(_THOUGHTS.sub("", output)).strip()
    if is_looping(text):
        return Answer(fault=Fault.LOOPING, detail=text[-100:])
    if is_cut_off or text.startswith("<think>"):
        return Answer(fault=Fault.UNFINISHED, detail=text[-100:])
    if not any(map(str.isalnum, text)):
        return Answer(fault=Fault.EMPTY)
    return Answer(text)


def as_plain_text(text: str) -> str:
    """So that no tokenizer takes a stranger's `<image>` or `<|im_end|>` for its own. A server's tokens are unknown."""
    return _LIKE_A_CONTROL_TOKEN.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)


def without_tokens(text: str, tokens: Iterable[str]) -> str:
    """The same, where the tokenizer is at hand."""
    for token in tokens:
        if token in text:
            text = text.replace(token, token[0] + _ZERO_WIDTH_SPACE + token[1:])
    return text
