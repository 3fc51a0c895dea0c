"""What a source holds that may not be read as its owner meant it. Each is counted, and shown with one example."""

from collections.abc import Callable

from wdsprep.text import Decoder, counted

NOT_UTF8 = "not_utf8"
MASKS = "masks_set_aside"
REPEATS = "repeated_names"
MORE_IMAGES = "more_images"
UNREAD_TABLE = "unread_table"
ABOUT_A_TAR = "table_in_tar"  # its example is the whole warning
_NAME_THE_ENCODING = (
    "not UTF-8, and read as Windows-1252, such as {example!r}. If that is nonsense, encode into a new folder with "
    "--set source.encoding=gbk, cp932 or whichever is right"
)
_WORDS = {
    NOT_UTF8: "the captions of {samples} are " + _NAME_THE_ENCODING,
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


def warn_of_guesses(decoder: Decoder, file: str, warn: Callable[[str], None]) -> None:
    """For a table that has been read to its end."""
    if decoder.guesses:
        advice = _NAME_THE_ENCODING.format(example=decoder.example)
        warn(f"{counted(decoder.guesses, 'line')} of {file}: {advice}")
