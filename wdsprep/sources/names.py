"""What a file's name says.

A family is all files whose names agree up to the first dot, which is WebDataset's idea of a sample.
It is too coarse: `v1.2.jpg` and `v1.3.jpg` are one family and two samples.
"""

import posixpath
import unicodedata
from collections.abc import Iterator

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "bmp", "tif", "tiff"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2", "heic", "heif", "jxl", "image", "img"}
)
CAPTION_SUFFIXES = ("txt", "caption", "text")
_JUNK = frozenset({".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "@eaDir"})


def is_junk(path: str) -> bool:
    parts = path.split("/")
    return parts[-1].startswith("._") or not _JUNK.isdisjoint(parts)


def tidy(path: str) -> str:
    while path.startswith(("./", "/")):
        path = path.partition("/")[2]
    return path


def family(path: str) -> str:
    dot = path.find(".", path.rfind("/") + 2)
    return path if dot < 0 else path[:dot]


def with_separator(suffix: str) -> str:
    """`source.png` stands for `.source.png`, while `-mask.png` and `_mask.png` bring their own separator."""
    return suffix.lower() if suffix.startswith(("-", "_")) else "." + suffix.lower().lstrip(".")


def is_image(path: str, chosen: str | None = None) -> bool:
    if chosen:
        return path.lower().endswith(with_separator(chosen))
    return path.rpartition(".")[2].lower() in IMAGE_SUFFIXES and family(path) != path


def without_image_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image(path) else path


def split_suffix(name: str) -> tuple[str, str]:
    if family(name) == name:
        return name, ""
    stem, _, suffix = name.rpartition(".")
    return stem, suffix


def prefixes(name: str) -> Iterator[str]:
    """`a.b.txt` gives `a.b`, then `a`."""
    shortest = len(family(name))
    while len(name) > shortest:
        name = name.rpartition(".")[0]
        yield name


def spelling(path: str) -> str:
    """A path in one spelling. Tables written on Windows use backslashes, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))
