"""What a column means, and so whether two datasets agree. Whatever combines datasets asks here."""

import enum
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset.codecs.state_types import is_packed, unpacked_dtype
from wdsprep.dataset.columns import FIRST_HIDDEN, FRAME, TIME, Column, Role, with_role
from wdsprep.dataset.manifest import Manifest, ModelRecord
from wdsprep.errors import UsageError
from wdsprep.media.images.views import USUAL_STRETCH
from wdsprep.records import MAIN
from wdsprep.text import first_few

# These fields of a recipe change an encoder's output, and neither the column nor the model's record states them.
_UNSTATED_FIELDS = ("options", "timm_arguments")
# These fields of a view say how its pixels are read or stored, or which samples have it, and not which they are.
_NOT_OF_THE_CUT = ("draft", "keep", "store", "optional")
_PATH_IN_A_NAME = re.compile(r"(^|(?<=[:/]))~?/[^:]*")

Meaning = dict[str, Any]  # by aspect, such as "shape" or "model's revision"


class Combination(enum.Enum):
    """How datasets come together, which decides how far they may differ."""

    MERGE = "merged"  # into one dataset, whose manifest must be true of every sample
    MIX = "mixed"  # by a Loader, whose batches may differ in their size and their crop, and whose floats are widened


class Difference(NamedTuple):
    aspect: str
    first: Any
    second: Any


def is_same(first: Any, second: Any) -> bool:
    """A scale that was computed on another machine may differ in its last digits."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second)
    return first == second


def differences(first: Meaning, second: Meaning) -> Iterator[Difference]:
    for aspect in first | second:
        if not is_same(first.get(aspect), second.get(aspect)):
            yield Difference(aspect, first.get(aspect), second.get(aspect))


def model_meaning(record: ModelRecord) -> Meaning:
    """A model's record without where the model lay, since its revision is a commit or a hash of its files.

    One commit may hold several models, so a subfolder on the Hub counts. So does the part of a name that chooses
    among the same files: a plug-in's function, or timm's architecture.
    """
    meaning, name = {"revision": None} | record, str(record.get("model", ""))
    meaning.pop("diffusers", None)  # a pipeline's revision already changes with its behaviour
    if record.get("revision"):
        meaning["model"] = _PATH_IN_A_NAME.sub("", name) if ":" in name else ""
        if name.startswith("/"):
            meaning.pop("subfolder", None)
    return meaning


def _recipe_entry(recipe: Mapping[str, Any], encoder: str) -> Mapping[str, Any]:
    """The part of a recipe that configures an encoder."""
    for section in ("text", "vision", "custom", "scorers"):
        if encoder in recipe.get(section, {}):
            return recipe[section][encoder]
    if encoder in ("prompt", FIRST_HIDDEN):  # their records say all, with the pipeline's defaults filled in
        return {}
    return recipe.get("vae") or {}


def _without_what_only_skips(view: Mapping[str, Any]) -> Mapping[str, Any]:
    """A view that skips more files than usual cuts those that it keeps as usual."""
    is_strict = view.get("aligned") is not None or view.get("store") == "weights" or not view.get("file")
    if not is_strict:
        return view
    stretch = max(view.get("max_stretch", 0), USUAL_STRETCH)
    return {**view, "aligned": False if view.get("aligned") is False else None, "max_stretch": stretch}


def _cut(recipe: Mapping[str, Any], view: str) -> Meaning:
    """How a view's pixels were cut. What another view leaves open is as it is in the main one."""
    sections = {"image": recipe.get("image", {})}
    if view != MAIN:
        sections[f"views.{view}"] = _without_what_only_skips(recipe.get("views", {}).get(view, {}))
    return {
        f"{section}.{name}": value
        for section, fields in sections.items()
        for name, value in fields.items()
        if name not in _NOT_OF_THE_CUT
    }


def batch_dtype(column: Column) -> str:
    """The NumPy type in which readers give the column."""
    if is_packed(column):
        return unpacked_dtype(column)
    if column.role is Role.LATENT and column.dtype == "uint8":
        return "float32"
    return column.dtype


def _form(column: Column, combination: Combination) -> Meaning:
    if combination is Combination.MERGE:
        return {"dtype": column.dtype, "shape": column.shape, "optional": column.optional}
    free_axes = {TIME, "height", "width", *["token"] * (column.role is Role.PATCHES)}
    shape = [size for axis, size in zip(column.axes, column.shape, strict=True) if axis not in free_axes]
    return {"dtype": batch_dtype(column).replace("float16", "float32"), "shape": shape}


def column_meaning(manifest: Manifest, name: str, combination: Combination) -> Meaning:
    """All that must be the same in another dataset's column of that name."""
    column = manifest.columns[name]
    meaning: Meaning = {"role": column.role.value, "view": column.view, "caption": column.caption}
    if column.encoder:
        model = model_meaning(manifest.models.get(column.encoder, {}))
        meaning |= {f"model's {aspect}": value for aspect, value in model.items()}
        entry = _recipe_entry(manifest.recipe, column.encoder)
        meaning |= {field: entry.get(field) or None for field in _UNSTATED_FIELDS}
    meaning |= {**column.settings, **_form(column, combination)}
    if combination is Combination.MIX:
        meaning.pop(FRAME, None)  # it is the same as for a still of that frame
    if combination is Combination.MERGE and not column.is_of_whole_picture:
        for view in column.views:
            meaning |= _cut(manifest.recipe, view)
    return meaning


def _how_to_leave_out(column: Column, combination: Combination) -> str:
    if combination is Combination.MIX:
        return f", or leave {column.name} out of columns"
    if column.role is Role.RECORD:  # every dataset has it
        return ""
    return f", or leave {column.name} out with `wdsprep remix --columns`"


def _missing_columns(first: Collection[str], second: Collection[str]) -> str | None:
    only_one_has = sorted(set(first) ^ set(second))
    if not only_one_has:
        return None
    shared = ",".join(name for name in first if name in second)
    return f"only one has {first_few(only_one_has)}. To keep the rest, use `wdsprep remix --columns {shared}`"


def _other_meaning(first: Manifest, second: Manifest, name: str, combination: Combination) -> str | None:
    found = next(differences(*(column_meaning(x, name, combination) for x in (first, second))), None)
    if not found:
        return None
    ours, theirs = (json.dumps(value, default=str)[:200] for value in (found.first, found.second))
    return (
        f"their column {name} differs in its {found.aspect} ({ours} in the first and {theirs} in the second); "
        f"encode both with the same models and settings{_how_to_leave_out(first.columns[name], combination)}"
    )


def _other_classes(first: Manifest, second: Manifest, label: Column, combination: Combination) -> str | None:
    """A merge can number named classes anew. A mix gives the labels as they are stored."""
    if combination is Combination.MERGE and bool(first.classes) == bool(second.classes):
        return None
    if first.classes == second.classes:
        return None
    ours, theirs = (repr(x.classes)[:200] if x.classes else "only numbers" for x in (first, second))
    return (
        f"their classes differ ({ours} and {theirs}), so one label would stand for two classes; "
        f"encode their sources as one dataset{_how_to_leave_out(label, combination)}"
    )


def _rate_of(manifest: Manifest) -> str:
    rate = (manifest.video or {}).get("fps")
    return "native" if rate in (None, "native") else f"{rate:.10g}"


def _other_time(first: Manifest, second: Manifest, names: Collection[str], combination: Combination) -> str | None:
    """The lengths of clips may differ, and how they were chosen. A mix minds only if it reads a column with time."""
    has_time = any(TIME in x.columns[name].axes for x in (first, second) for name in names)
    if combination is Combination.MIX and not has_time:
        return None
    if bool(first.video) != bool(second.video):
        of_stills, lengths = "second" if first.video else "first", (first.video or second.video or {})["frames"]
        return (
            f"the {of_stills} is a dataset of stills, which has no axis for time, and the other is a video dataset; "
            f"encode the stills again with `--frames {','.join(map(str, lengths))}`, which stores each as one frame"
        )
    if first.clips and second.clips and _rate_of(first) != _rate_of(second):
        return (
            f"their clips differ in video.fps ({_rate_of(first)} in the first and {_rate_of(second)} in the second), "
            "so one step in time would stand for two speeds; encode both at the same rate"
        )
    return None


def _disagreements(
    first: Manifest, second: Manifest, columns: Sequence[Collection[str]], combination: Combination
) -> Iterator[str | None]:
    yield _missing_columns(*columns)
    yield _other_time(first, second, columns[0], combination)
    for name in columns[0]:
        yield _other_meaning(first, second, name, combination)
    for label in with_role((first.columns[name] for name in columns[0]), Role.LABEL):
        yield _other_classes(first, second, label, combination)


def check_agreement(
    datasets: Mapping[str, Manifest], combination: Combination, columns: Sequence[Collection[str]] | None = None
) -> None:
    """Raises UsageError unless the datasets can be combined. They are given by the names that an error shows.

    `columns` has, for each dataset, the names of those that take part. Without it, all do.
    """
    columns = columns or [manifest.columns for manifest in datasets.values()]
    names, manifests = list(datasets), list(datasets.values())
    with_clips = [number for number, manifest in enumerate(manifests) if manifest.clips]  # only these have a rate
    pairs = [*((0, other) for other in range(1, len(names))), *itertools.pairwise(with_clips)]
    for one, other in dict.fromkeys(pairs):
        faults = _disagreements(manifests[one], manifests[other], (columns[one], columns[other]), combination)
        for fault in filter(None, faults):
            raise UsageError(f"{names[one]} and {names[other]} cannot be {combination.value}: {fault}")


def merged_video(manifests: Sequence[Manifest]) -> dict[str, Any]:
    """The section `video` that is true of all samples of a merge of video datasets."""
    sections = [manifest.video or {} for manifest in manifests]
    shared = {name: value for name, value in sections[0].items() if all(x.get(name) == value for x in sections)}
    rate = next((x for x, manifest in zip(sections, manifests, strict=True) if manifest.clips), sections[0])["fps"]
    lengths = sorted({length for section in sections for length in section["frames"]})
    return {"cuts": "ignore"} | shared | {"frames": lengths, "fps": rate}


def merged_classes(manifests: Sequence[Manifest]) -> list[str]:
    """The classes of a merge. The first dataset's keep their labels."""
    classes = list(manifests[0].classes)
    for manifest in manifests[1:]:
        known = set(classes)
        classes += [name for name in dict.fromkeys(manifest.classes) if name not in known]
    return classes
