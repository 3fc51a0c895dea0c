"""A caption that `add` has taken from a table. It stands until the source's own caption changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

CORRECTS = "corrects"  # the field of a record: a digest of the source's caption, in whose place the sample's stands
CORRECTED = "corrected_captions"  # the note that counts such samples


def _digest_of(captions: Sequence[str]) -> str:
    """A template keeps the source's captions with their line ends, and a dataset without one has them stripped."""
    return xxhash.xxh3_64_hexdigest("\0".join(map(str.strip, captions)).rstrip("\0").encode())


def corrected_by(record: Mapping[str, Any], captions: Sequence[str]) -> str:
    """The value of CORRECTS for a stored sample whose captions, less the variants of tags, are about to be replaced."""
    return record.get(CORRECTS) or _digest_of(record.get("source_captions") or captions)


def still_stands(record: Mapping[str, Any], source_captions: Sequence[str]) -> bool:
    """Whether a stored sample's correction is of these. The dataset may have gained further captions since."""
    counts = range(len(source_captions) + 1) if CORRECTS in record else ()
    return any(
        record[CORRECTS] == _digest_of(source_captions[:count]) for count in counts if count or not source_captions
    )
