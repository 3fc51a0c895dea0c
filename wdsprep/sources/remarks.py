"""What a source holds that may not be read as its owner meant it. Each is counted, and shown with one example."""

from wdsprep.text import counted

MASKS = "masks_set_aside"
REPEATS = "repeated_names"
MORE_IMAGES = "more_images"
UNREAD_TABLE = "unread_table"
ABOUT_A_TAR = "table_in_tar"  # its example is the whole warning
_WORDS = {
    ABOUT_A_TAR: "{example}",
    MASKS: "the masks of {samples} are not used, such as {example}. To store them, add --set views.mask.file=SUFFIX "
    "--set views.mask.store=weights. To take them for samples, add --set source.masks_are_samples=true",
    REPEATS: "the names of {samples} repeat an earlier one in their tar, such as {example}; all are kept",
    MORE_IMAGES: "only the first image in the lists of {samples} is used, such as in {example}. "
    "To store another, add --set views.NAME.file=COLUMN.1",
    UNREAD_TABLE: "a table is not read: {example}. If it holds captions, add --join TABLE --join-on key "
    "--join-caption COLUMN",
}


def describe_remark(name: str, count: int, example: str) -> str:
    words = _WORDS.get(name, "{samples} are noted as {name}, such as {example!r}")
    return words.format(samples=counted(count, "sample"), name=name, example=example)
