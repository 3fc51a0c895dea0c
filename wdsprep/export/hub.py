"""The format hub: a folder for `hf upload`, which holds the shards and a dataset card."""

import dataclasses
from pathlib import Path

from wdsprep.dataset.reader import Reader
from wdsprep.export.card import card_text
from wdsprep.export.card_header import card_header
from wdsprep.export.copying import names_in_copy, rewrite_dataset
from wdsprep.export.feed import Export
from wdsprep.export.privacy import PublicRecords, public_manifest
from wdsprep.export.sides import Sides
from wdsprep.text import first_few

_CARD = "README.md"
_MOST_SHARDS = 9_990  # the Hub takes 10,000 entries in a folder


def _write_card(sides: Sides, folder: Path) -> None:
    """It describes the copy in `folder`, so it cannot show what the copy leaves out."""
    parts = [dataclasses.replace(part, reader=Reader.open(str(folder / part.folder))) for part in sides.parts]
    copy = dataclasses.replace(sides, parts=parts)
    (folder / _CARD).write_text(f"---\n{card_header(copy)}---\n\n{card_text(copy)}", encoding="utf-8")


def hub(sides: Sides) -> Export:
    sides.check_for_copy("hub")
    sides.check_names(r"(?!(?i:all)$)[A-Za-z0-9_]+", "made of letters, digits and _, and `datasets` reserves `all`")
    for part in sides.parts:
        if len(part.reader.shards) > _MOST_SHARDS:
            sides.warn(
                f"{part.reader.url} has more shards than the Hub takes in one folder; "
                "make fewer with `wdsprep remix --shard-samples N`"
            )

    def write(folder: Path) -> None:
        records = PublicRecords()
        for part in sides.parts:
            rewrite_dataset(part.reader, folder / part.folder, sides.advance, records, public_manifest)
        _write_card(sides, folder)
        if records.left_out:
            sides.warn(f"the export leaves out this private metadata: {first_few(sorted(records.left_out), 12)}")

    if sides.has_subfolders:
        return Export([*(part.name for part in sides.parts), _CARD], write)
    return Export([*names_in_copy(sides.parts[0].reader), _CARD], write)
