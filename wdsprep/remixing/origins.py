"""Hands on where the images came from, so that `encode` can add columns to the result."""

from collections.abc import Sequence

from wdsprep.plan.origins import Origin
from wdsprep.plan.tracing import origins_of
from wdsprep.remixing.inputs import Input
from wdsprep.storage.addresses import is_on_the_web


def _known_origins(dataset: Input) -> list[Origin]:
    location = dataset.reader.files.root
    if is_on_the_web(location):  # these cannot be listed, so the plan cannot be found
        return []
    return origins_of(location)


def merged_origins(inputs: Sequence[Input]) -> list[Origin]:
    """Empty if any dataset lacks them, so that `encode` refuses at its start, and not after most of its work."""
    merged: list[Origin] = []
    for dataset in inputs:
        origins = _known_origins(dataset)
        if not origins:
            return []
        for origin in origins:
            if origin not in merged:  # the sides of one split have the same
                merged.append(origin)
    return merged
