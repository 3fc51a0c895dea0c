"""A caption that `add` has taken from a table. It stands until the source's own caption changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

CORRECTS = "corrects"  # the field of a record: a digest of the source's caption, in whose place the sample's stands
CORRECTED = "corrected_captions"  # the note that counts such samples


def digest_of(source_captions: Sequence[str] | None, captions: Sequence[str]) -> str:
    """Of a sample's captions as its source gives them, before any template."""
    return xxhash.xxh3_64_hexdigest("\0".join(source_captions or captions).rstrip("\0").encode())


def corrected_by(record: Mapping[str, Any], captions: Sequence[str]) -> str:
    """The value of CORRECTS for a stored sample whose captions are about to be replaced."""
    return record.get(CORRECTS) or digest_of(record.get("source_captions"), captions)
