"""Turns the Loader's arguments into a Collator for each dataset and view, or says why they do not go together."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.arguments import whole_number
from wdsprep.loader.collate.batches import Collator
from wdsprep.loader.collate.choices import Choices
from wdsprep.loader.collate.naming import name_columns
from wdsprep.loader.collate.selection import count_captions, views_in
from wdsprep.loader.collate.sizes import check_sizes_fit
from wdsprep.loader.mixing import check_mix, widened_dtypes
from wdsprep.loader.order.views import ViewMix


def count_classes(reader: Reader, num_classes: int | None) -> int:
    named = len(reader.manifest.classes)
    if num_classes is None:
        return named
    if whole_number("num_classes", num_classes, 0) < max(1, named):
        raise UsageError(f"num_classes is {num_classes}, and must be at least {max(1, named)} for {reader.url}")
    return num_classes


def _check_caption_weights(readers: Sequence[Reader], weights: Sequence[float]) -> None:
    """In a mix, a dataset may have fewer captions than another. The rest count as missing."""
    fullest = max(readers, key=count_captions)
    if weights and len(weights) != count_captions(fullest):
        raise UsageError(
            f"caption_weights needs a weight for each caption; it has {len(weights)}, and {fullest.url} stores "
            f"{count_captions(fullest)} for each sample"
        )


def refuse_taken_names(columns: Sequence[str], added: Mapping[str, bool]) -> None:
    """A plug-in's column may have the name of something that the Loader adds."""
    for name in columns:
        if added.get(name):
            raise UsageError(
                f"the Loader adds {name} to each batch, and a column has that name; leave it out of columns"
            )


def make_collators(
    readers: Sequence[Reader], columns: Sequence[str] | None, choices: Choices, views: ViewMix
) -> tuple[list[str], list[list[Collator]]]:
    """The names of a batch's columns, and the collators by dataset and view."""
    mixed = views.views if views.is_mix else []
    in_batch, collators = dict[str, str](), [list[Collator]() for _ in readers]
    for view in views.views:
        own = dataclasses.replace(choices, view=view)
        names = [name_columns(reader, columns, own, mixed) for reader in readers]
        if view and mixed:
            for reader, each_names in zip(readers, names, strict=True):
                check_sizes_fit(reader, each_names, view, mixed)
        check_mix(readers, names)
        _check_caption_weights(readers, choices.caption_weights)
        widened = widened_dtypes(readers, list(names[0].values()))
        in_batch |= names[0]
        for reader, each in zip(readers, collators, strict=True):
            each.append(Collator(reader, names[0], own, widened))
    return list(in_batch), collators


def deciding_views(reader: Reader, names: Collection[str]) -> list[str]:
    """The views in whose sizes a batch must agree: those of the columns that are read, and may differ in shape."""
    columns = [reader.columns[name] for name in names]
    return views_in([x for x in columns if x.optional or not x.is_array or None in x.shape])
