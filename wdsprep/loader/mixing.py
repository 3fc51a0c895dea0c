"""What the datasets of a mix must share, beyond what dataset/meaning.py asks of their columns."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from wdsprep.dataset.codecs.padding import with_masks
from wdsprep.dataset.columns import LABEL
from wdsprep.dataset.meaning import Combination, batch_dtype, check_agreement
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError


def check_mix(readers: Sequence[Reader], names: Sequence[Mapping[str, str]]) -> None:
    """For each dataset, `names` leads from the names in a batch to the stored ones."""
    roots = [reader.files.root for reader in readers]
    common = [name for name in names[0] if all(name in own for own in names)]
    for reader, own in zip(readers, names, strict=True):
        if roots.count(reader.files.root) > 1:
            raise UsageError(f"{reader.url} is in the mix twice; name it once, and give it a weight")
        if extra := ", ".join(name for name in own if name not in common):
            raise UsageError(f"{reader.url} has {extra}, which not all datasets of the mix have; give columns={common}")
        if unlike := next((name for name in common if own[name] != names[0][name]), None):
            raise UsageError(
                f"{unlike} is {own[unlike]} in {reader.url}, and {names[0][unlike]} in {readers[0].url}; "
                "give those views one name, or leave it out of columns"
            )
    first, read = readers[0], with_masks(list(names[0].values()), readers[0].columns)
    for number, other in enumerate(readers[1:], 1):
        shown = other.url if other.url != first.url else f"dataset {number}"  # URLs may differ only in credentials
        check_agreement({first.url: first.manifest, shown: other.manifest}, Combination.MIX, [read, read])
    if len(readers) > 1 and LABEL.name in read and not first.manifest.classes:
        warnings.warn("the datasets have no class names, so a label is taken to mean the same in all", stacklevel=4)


def widened_dtypes(readers: Sequence[Reader], names: Sequence[str]) -> dict[str, np.dtype]:
    """The columns whose floats differ in precision among the datasets, each with the widest."""
    widened = {}
    for name in names:
        columns = [reader.columns[name] for reader in readers]
        if len({(batch_dtype(column), column.dtype == "bfloat16") for column in columns}) > 1:
            widened[name] = np.result_type(*map(batch_dtype, columns))
    return widened
