"""The plans and receipts of 0.1.0 and 0.2.0, as JSON in today's layout. The stored files are never rewritten.

Their failure records need nothing: one that does not say whose failure it was is shown, and held against no source.
"""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.dataset.migrations.reading import source_as_today
from wdsprep.dataset.migrations.stored import column_as_today, runtime_as_today
from wdsprep.dataset.migrations.views import recipe_as_today

Json = dict[str, Any]

# Those releases' digests of a recipe left its defaults out, and cannot be computed today. A folder only ever held the
# receipts of one recipe, so their plans and receipts all get this one.
_DIGEST = "format 1"
_FILE_VERSION = re.compile(r"(\d+) bytes(?:, (.*))?", re.DOTALL)
_BASES = {
    "command": "^command ",
    "local time": r", modified -?\d+ ns$",
    "etag": "ETag ",
    "digest": "(blob|digest|sha256) ",
}
_TREES = ("folder", "zip")
_NEVER_REVISED: Json = {
    "groups": {},
    "drops": [],
    "past": [],
    "revision": "",
    "is_revised": False,
    "first_recipe": None,
    "dropped_columns": [],
}


def _size_and_stamp(version: str) -> tuple[int | None, str]:
    match = _FILE_VERSION.fullmatch(version)
    return (int(match[1]), match[2] or "") if match else (None, version)


def _has_lost_stamps(kind: str, source: str) -> bool:
    """Objects in Google Cloud Storage were known by their etags, which are no longer asked for."""
    return source.startswith(("gs://", "gcs://")) and kind not in ("zip", "coco", "prepared", "revisit")


def _unit(row: Sequence[Any]) -> list[Any]:
    """0.1.0 kept a version's basis in its text, and cut trees by position. Both releases made KEYs from places."""
    kind, source, version, span, estimate, *rest = row
    basis = rest[0] if rest else next((x for x, pattern in _BASES.items() if re.search(pattern, version)), "other")
    size, stamp = _size_and_stamp(version)
    if _has_lost_stamps(kind, source):
        stamp = ""
    return [kind, source, stamp, size, basis, span, estimate, "".join(rest[1:]), 0, True]


def _columns(plan: Json) -> list[Json]:
    """0.1.0 listed the copied encoders apart from the columns."""
    if "copied" not in plan:
        return plan["columns"]
    is_derived, columns = plan["units"][0][0] == "prepared", []
    for column in plan["columns"]:
        info = column["info"]
        is_copied = info.get("encoder") in plan["copied"] or column["dtype"] in ("image", "json")
        entry = {name: column[name] for name in ("member", "dtype", "shape")}
        columns.append(column_as_today(entry | info) | {"copied": is_derived and is_copied})
    return columns


def _origin(origin: Json, keeps_keys: bool) -> Json:
    """Those releases noted which units had given samples, and not how many."""
    reading = {name: value for name, value in origin["reading"].items() if name != "is_older"}
    return {
        "names": origin["names"],
        "reading": reading | {"spec": source_as_today(reading["spec"])},
        "units": list(map(_unit, origin["units"])),
        "written": [[index, sys.maxsize] for index, _ in origin["sketches"]],
        "cut_short": origin["cut_short"],
        "keeps_keys": keeps_keys,
    }


def _columns_and_parents(plan: Json) -> Json:
    """A dataset that needed its parents' images had a unit for each unit of their sources."""
    marked, kinds = _columns(plan), {row[0] for row in plan["units"]}
    columns = [{name: value for name, value in column.items() if name != "copied"} for column in marked]
    is_derived = not kinds.isdisjoint(("prepared", "revisit"))
    return {
        "columns": columns,
        "kept": [column for column, mark in zip(columns, marked, strict=True) if is_derived and mark["copied"]],
        "origins": [_origin(x, plan["follows_origin"]) for x in plan.get("origins", [])],
        "view_files_version": "",
        "wanted": "",
        "is_to_be_redone": "revisit" in kinds or (is_derived and bool(plan["recipe"].get("limit"))),
    }


def plan_as_today(plan: Json) -> Json:
    if plan["format_version"] > 1:
        return plan
    rows, table = plan["units"], (plan["recipe"].get("join") or {}).get("table", "")
    trees = list({row[1] for row in rows if row[0] in _TREES})
    return (
        {"raw": ""}
        | _NEVER_REVISED
        | plan
        | _columns_and_parents(plan)
        | {
            "digest": _DIGEST,
            "recipe": {**recipe_as_today(plan["recipe"]), "source": source_as_today(plan["recipe"].get("source", {}))},
            "checked_by": "",
            "units": list(map(_unit, rows)),
            "encoded_as": [[index, row[2]] for index, row in enumerate(rows) if _has_lost_stamps(*row[:2])],
            "class_sources": trees if plan["classes"] and len(trees) == 1 else [],
            "join": "" if _has_lost_stamps("", table) else plan["join"],
            "join_bytes": _size_and_stamp(plan["join"])[0],
        }
    )


def receipt_as_today(receipt: Json) -> Json:
    """Only a receipt of format 2 has `content`.

    0.1.0 took any failure of a unit for its source's, and even gave up a source that a call did not name.
    """
    if "content" in receipt:
        return receipt
    return receipt | {
        "recipe": _DIGEST,
        "runtime": runtime_as_today(receipt["runtime"]),
        "deserves_another_try": bool(receipt["damage"]) and not (receipt["written"] or receipt.get("source_failed")),
    }


# In the record of a text encoder that sees a picture. 0.2.0 numbered the picture's tokens as a line of text.
IMAGE_POSITIONS = {"image_positions": "rows and columns"}
_SEE_A_PICTURE = ("QwenImageEditPipeline", "QwenImageEditPlusPipeline")


def known_faults(models: Mapping[str, Json]) -> dict[str, str]:
    """What is wrong, by encoder."""
    return {
        name: f"the text states of {record['family']} are wrong, since the picture's tokens got no rows and columns"
        for name, record in models.items()
        if record.get("class") in _SEE_A_PICTURE and not IMAGE_POSITIONS.items() <= record.items()
    }


def as_made_today(models: Mapping[str, Json]) -> dict[str, Json]:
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
