"""A field's value as text, as a list of texts or as a label."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from wdsprep.dataset.fields import plain_name
from wdsprep.errors import Rejected
from wdsprep.sources.conventions import LIST_OF_CAPTIONS, LIST_OF_TAGS, MAY_BE_A_CAPTION, NO_CAPTION
from wdsprep.text import plain_digits

_WORDS_OF_A_SENTENCE = 4
_EAST_ASIAN_SENTENCE = re.compile("[\u3001-\u30ff\u4e00-\u9fff]{6}")
_LONGEST_LIST = 100_000  # characters


@functools.lru_cache(64)
def _among(names: tuple[str, ...], usual: tuple[str, ...]) -> tuple[str, ...]:
    spellings = {plain_name(str(name)): name for name in reversed(names)}
    return tuple(
        name if name in names else spellings[plain_name(name)] for name in usual if plain_name(name) in spellings
    )


def among(fields: Mapping[str, Any], usual: Sequence[str]) -> tuple[str, ...]:
    """Those of the usual names that are there, in their order and as the fields spell them."""
    return _among(tuple(fields), tuple(usual)) if fields else ()


def parsed(value: Any) -> Any:
    """A CSV holds a list as JSON, or as pandas prints it."""
    if isinstance(value, str) and value.startswith(('["', "['")) and len(value) < _LONGEST_LIST:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return parse(value)
    return value


def first_text(value: Any) -> str | None:
    """A text or a number as it is, and of a list its first entry."""
    while isinstance(value, list):
        value = next(iter(value), None)
    return str(value) if isinstance(value, str) or (isinstance(value, int | float) and value == value) else None


def as_texts(value: Any) -> list[str]:
    """The entries of a list that are not blank."""
    value = parsed(value)
    while isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return [text for text in map(first_text, value if isinstance(value, list) else [value]) if text and text.strip()]


def _is_a_sentence(text: str) -> bool:
    words = sum(word.strip(".,!?").isalpha() for word in text.split())
    return words >= _WORDS_OF_A_SENTENCE or bool(_EAST_ASIAN_SENTENCE.search(text))


def as_text(value: Any, name: str) -> str | None:
    """A list of words is joined with commas. Of a list of captions, the first counts."""
    if not isinstance(value := parsed(value), list):
        return first_text(value)
    texts, name = as_texts(value), name.rpartition(".")[2]
    are_words = not LIST_OF_CAPTIONS.search(name) and not any(_is_a_sentence(x) or x.endswith(".") for x in texts)
    if texts and (are_words or LIST_OF_TAGS.search(name)):
        return ", ".join(text.strip() for text in texts)
    return next(iter(texts), first_text(value))


def like_captions(value: Any, path: str = "") -> list[str]:
    """The paths of the fields that hold sentences or tags. In a conversation, the answer comes first."""
    value = parsed(value)
    if isinstance(value, dict):
        inner = ((x, f"{path}.{name}".lstrip(".")) for name, x in value.items() if not NO_CAPTION.search(str(name)))
        return [found for x, own in inner for found in like_captions(x, own)]
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        return [x for at, entry in reversed(list(enumerate(value[:2]))) for x in like_captions(entry, f"{path}.{at}")]
    is_named_so = bool(MAY_BE_A_CAPTION.search(path)) and isinstance(value, list | str)
    return [path] if any(is_named_so or _is_a_sentence(text) for text in as_texts(value)) else []


def whole_number(value: Any) -> int | None:
    """Also `3.0`, which pandas writes once a column has a gap, and numpy's `3.0e+00`."""
    text = plain_digits(str(value))
    if not re.fullmatch(r"[-+]?[0-9]{1,18}(\.[0-9]*)?([eE][-+][0-9]{1,2})?", text):
        return None
    number = Decimal(text)
    if number != int(number) or abs(number) >= 10**18:
        return None
    return int(number)


def as_label(value: Any) -> int | None:
    if value is None or value != value or not str(value).strip():
        return None
    if (number := whole_number(value)) is None:
        raise Rejected("bad_label", f"{str(value).strip()[:40]!r} is not a whole number")
    return number


def as_json(fields: Mapping[str, Any]) -> str:
    """A table row as JSON text. Dates and decimals become strings, bytes hexadecimal, and NaN null."""
    text = json.dumps(fields, ensure_ascii=False, default=lambda x: x.hex() if isinstance(x, bytes) else str(x))
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text
