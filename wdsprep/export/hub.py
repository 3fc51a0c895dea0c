"""The format hub: a folder for `hf upload`, which holds the shards and a dataset card."""

from pathlib import Path

from wdsprep.dataset.files import Files
from wdsprep.dataset.reader import Store
from wdsprep.export.card import card_text
from wdsprep.export.card_header import card_header
from wdsprep.export.feed import Export
from wdsprep.export.shards import copy_dataset, names_in_copy
from wdsprep.export.splits import Splits

_CARD = "README.md"
_MOST_SHARDS = 9_990  # the Hub takes 10,000 entries in a folder


def hub(splits: Splits) -> Export:
    splits.check_for_copy("hub")
    splits.check_names(r"(?!(?i:all)$)[A-Za-z0-9_]+", "made of letters, digits and _, and `datasets` reserves `all`")
    for part in splits.parts:
        if len(part.store.shards) > _MOST_SHARDS:
            splits.warn(
                f"{part.store.files.url} has more shards than the Hub takes in one folder; "
                "make fewer with `wdsprep remix --shard-samples N`"
            )

    def write(folder: Path) -> None:
        for part in splits.parts:
            copy_dataset(part.store, folder / part.folder, splits.advance)
        local_copy = Store(Files(str(folder / splits.parts[0].folder)))
        card = f"---\n{card_header(splits, local_copy)}---\n\n{card_text(splits)}"
        (folder / _CARD).write_text(card, encoding="utf-8")

    if splits.has_subfolders:
        return Export([*(part.name for part in splits.parts), _CARD], write)
    return Export([*names_in_copy(splits.parts[0].store), _CARD], write)
