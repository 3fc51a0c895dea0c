"""Whose each count in a manifest's `notes` is. A note's name is its subject, an underscore and one word."""

import re
from collections.abc import Collection

_OF_A_PIPELINE = re.compile(r"text_encoder(_\d+)?")  # what `prompt` counts, it counts by the pipeline's components


def is_about(note: str, owners: Collection[str]) -> bool:
    """Whether it counts something of one of these encoders or views. One's name may begin with another's."""
    subject = note.rpartition("_")[0].removesuffix(".txt")
    return subject in owners or ("prompt" in owners and bool(_OF_A_PIPELINE.fullmatch(subject)))
