"""Format 1 stored a caption only as its template had left it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_MARK = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


def _pattern(template: str) -> str:
    pieces = _MARK.split(template)
    first_caption = pieces.index("{caption}") if "{caption}" in pieces else None

    def pattern_of(number: int, piece: str) -> str:
        if number == first_caption:
            return "(.*)"
        if piece in ("{{", "}}"):
            return re.escape(piece[0])
        return ".*?" if _MARK.fullmatch(piece) else re.escape(piece)

    return "".join(pattern_of(number, piece) for number, piece in enumerate(pieces))


def before_the_template(record: Mapping[str, Any], captions: Sequence[str], recipe: Mapping[str, Any]) -> list[str]:
    """A sample's own captions, taken out of the template again. Empty if the record has them, or they are lost."""
    template = recipe["source"].get("caption_template") or ""
    if "source_captions" in record or "{caption}" not in _MARK.split(template):
        return []
    matches = [re.fullmatch(_pattern(template), caption, re.DOTALL) for caption in captions]
    return [match[1] if match else caption for match, caption in zip(matches, captions, strict=True)]
