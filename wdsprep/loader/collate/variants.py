"""The variants of `source.tags` stand for one caption, so the Loader draws among them unasked."""

from collections.abc import Sequence

from wdsprep.dataset.reader import Reader
from wdsprep.loader.collate.selection import count_captions


def _reads_the_first_caption_alone(reader: Reader, columns: Sequence[str] | None) -> bool:
    if columns is None:
        return True
    names = [columns] if isinstance(columns, str) else columns
    return {reader.columns[name].caption for name in names if name in reader.columns} - {None} == {0}


def weights_of_variants(readers: Sequence[Reader], columns: Sequence[str] | None) -> tuple[float, ...]:
    """The default of `caption_weights`, for the Loader's `columns`. Empty if there is nothing to draw."""
    tagged = [reader for reader in readers if reader.manifest.tag_variants]
    if not tagged or not _reads_the_first_caption_alone(tagged[0], columns):
        return ()
    variants = {number for reader in tagged for number in reader.manifest.tag_variants}
    return tuple(float(number in variants) for number in range(max(map(count_captions, readers))))
