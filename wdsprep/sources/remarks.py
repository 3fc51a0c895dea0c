"""What a source holds that may not be read as its owner meant it. Each is counted, and shown with one example."""

from collections.abc import Callable

from wdsprep.text import Decoder, counted

NOT_UTF8 = "not_utf8"
ALSO_UTF8 = "also_utf8"
MASKS = "masks_set_aside"
REPEATS = "repeated_names"
MORE_IMAGES = "more_images"
UNREAD_TABLE = "unread_table"
ABOUT_A_TAR = "table_in_tar"  # its example is the whole warning
_DOUBTS = {
    NOT_UTF8: "not UTF-8, and read as Windows-1252, such as {example!r}. If that is nonsense, encode into a new folder "
    "with --set source.encoding=gbk, cp932 or whichever is right",
    ALSO_UTF8: "read in source.encoding, but valid as UTF-8 too, such as {example!r}. If that is nonsense, save all "
    "the text in one encoding, and encode into a new folder",
}
_WORDS = {
    NOT_UTF8: "the captions of {samples} are " + _DOUBTS[NOT_UTF8],
    ALSO_UTF8: "the captions of {samples} are " + _DOUBTS[ALSO_UTF8],
    MASKS: "the masks of {samples} are not used, such as {example}. To store them, add --set views.mask.file=SUFFIX "
    "--set views.mask.store=weights. To take them for samples, add --set source.masks_are_samples=true",
    REPEATS: "the names of {samples} repeat an earlier one in their tar, such as {example}; all are kept",
    MORE_IMAGES: "only the first image in the lists of {samples} is used, such as in {example}. "
    "To store another, add --set views.NAME.file=COLUMN.1",
    UNREAD_TABLE: "a table is not read: {example}. If it holds captions, add --join TABLE --join-on key "
    "--join-caption COLUMN",
}


def describe_remark(name: str, count: int, example: str) -> str:
    return _WORDS.get(name, "{example}").format(samples=counted(count, "sample"), example=example)


def kind_of_doubt(decoder: Decoder) -> str:
    return ALSO_UTF8 if decoder.encoding else NOT_UTF8


def describe_doubt(decoder: Decoder) -> str:
    return _DOUBTS[kind_of_doubt(decoder)].format(example=decoder.example)


def warn_of_doubts(decoder: Decoder, file: str, warn: Callable[[str], None]) -> None:
    """For a table that has been read to its end."""
    if decoder.doubts:
        warn(f"{counted(decoder.doubts, 'line')} of {file}: {describe_doubt(decoder)}")
