"""Units that carry their own list of samples, compressed, so that a million files stay a few megabytes."""

import base64
import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from wdsprep.records import Unit
from wdsprep.sources.spec import SourceSpec


def packed_units(
    kind: str, source: str, count: int, row: Callable[[int], Any], spec: SourceSpec, access: Mapping[str, Any]
) -> list[Unit]:
    """`row(n)` is a pair: what identifies sample n's content, and what else is needed to read it."""
    units = []
    for start, stop in spec.spans(count):
        rows = [row(number) for number in range(start, stop)]
        digest = hashlib.sha256(json.dumps([content for content, _ in rows]).encode()).hexdigest()[:16]
        packed = base64.b64encode(zlib.compress(json.dumps(rows).encode(), 1)).decode()
        identity = f"{stop - start} samples, digest {digest}"
        units.append(Unit(kind, source, identity, (start, stop), stop - start, access={**access, "rows": packed}))
    return units


def unpack(unit: Unit) -> list[Any]:
    return json.loads(zlib.decompress(base64.b64decode((unit.access or {})["rows"])))
