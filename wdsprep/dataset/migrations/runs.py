"""Columns that an earlier release computed wrongly. They are known by the record of the model that made them."""

import shlex
from collections.abc import Mapping
from typing import Any

ModelRecord = dict[str, Any]

# In the record of a text encoder that sees a picture. Version 0.2.0 numbered the picture's tokens as a line of text.
IMAGE_POSITIONS = {"image_positions": "rows and columns"}
_SEE_A_PICTURE = ("QwenImageEditPipeline", "QwenImageEditPlusPipeline")


def known_faults(models: Mapping[str, ModelRecord]) -> dict[str, str]:
    """What is wrong, by encoder."""
    return {
        name: f"the text states of {record['family']} are wrong, since the picture's tokens got no rows and columns"
        for name, record in models.items()
        if record.get("class") in _SEE_A_PICTURE and not IMAGE_POSITIONS.items() <= record.items()
    }


def as_made_today(models: Mapping[str, ModelRecord]) -> dict[str, ModelRecord]:
    """For a dataset that no longer holds anything that was computed wrongly."""
    return {**models, **{name: models[name] | IMAGE_POSITIONS for name in known_faults(models)}}


def how_to_mend(dataset: str, can_be_copied: bool, can_be_redone: bool) -> str:
    """A dataset can be copied if it is finished and sound, and redone if it is unfinished and computes the columns."""
    if can_be_copied:
        command = ["wdsprep", "encode", dataset, "--out", f"{dataset.rstrip('/')}-mended"]
        return f"To compute them again and copy the rest, run: {shlex.join(command)}"
    if can_be_redone:
        command = ["wdsprep", "verify", dataset, "--repair"]
        return f"To have the finished units made again, run: {shlex.join(command)} ; then run the job's command again"
    return "Run the job's command with another --out"
