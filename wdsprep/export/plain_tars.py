"""The format webdataset: one plain tar for each shard, with the groups of columns joined in."""

from pathlib import Path

from wdsprep.export.copying import copy_dataset, names_in_copy
from wdsprep.export.feed import Export
from wdsprep.export.sides import Sides


def webdataset(sides: Sides) -> Export:
    sides.check_for_copy("webdataset")

    def write(folder: Path) -> None:
        for part in sides.parts:
            copy_dataset(part.reader, folder / part.folder, sides.advance)

    if sides.has_subfolders:
        return Export([part.name for part in sides.parts], write)
    return Export(names_in_copy(sides.parts[0].reader), write)
