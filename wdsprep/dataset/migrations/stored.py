"""What earlier releases stored of a finished dataset, as today's code expects it.

One thing needs no code. A shard of format 1 has no `index_digest` and no index, so it is indexed from its own bytes,
like a shard whose index is lost.
"""

from collections.abc import Mapping
from typing import Any

from wdsprep.dataset.columns import CAPTION, LABEL, RECORD, USUAL_AXES, Column, Role
from wdsprep.dataset.migrations.views import recipe_as_today
from wdsprep.records import MAIN
from wdsprep.storage.output.names import STATE

OFFSETS = f"{STATE}/offsets"  # format 1's tables of offsets. They have no checksums, so nothing reads them.


def column_as_today(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 stated no role, input or axes. This is the only place that infers them from a name."""
    if "role" in entry:
        return dict(entry)
    for plain in (CAPTION, LABEL, RECORD):
        if entry["member"] == plain.member:
            return plain.as_json()
    if entry["dtype"] == "image":
        return Column(entry["member"], Role.IMAGE, "image", view=MAIN).as_json()
    name = entry["member"].removesuffix(".npy")
    encoder = entry["encoder"]
    words = name.removeprefix(encoder).split("_")[1:]
    output = [word for word in words if word != "flip"]
    role = Role(output[0]) if output else Role.LATENT
    inferred: dict[str, Any] = {"role": role.value, "axes": USUAL_AXES[role]}
    inferred |= {"caption": 0} if "text" in entry else {"view": MAIN}
    if "flip" in words:
        inferred["mirrors"] = "_".join([encoder, *output])
    if role is Role.RANGE:
        inferred["range_of"] = name.removesuffix("_range")
    return {**entry, **inferred}


def runtime_as_today(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 wrote "" for the library's form."""
    return {**entry, "forms": {encoder: form or "library" for encoder, form in entry["forms"].items()}}


def manifest_as_today(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """It keeps its `format_version`, which says what is stored."""
    if document.get("format_version", 1) > 1:
        return document
    columns = {name: column_as_today(entry) for name, entry in document["columns"].items()}
    runtimes = list(map(runtime_as_today, document.get("runtimes", [])))
    return {**document, "columns": columns, "runtimes": runtimes, "recipe": recipe_as_today(document["recipe"])}


def has_library_tokens(format_version: int) -> bool:
    """Format 1 always stored the tokens of the installed transformers."""
    return format_version == 1
