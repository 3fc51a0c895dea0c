"""kohya's folders: `10_sks dog` says that its pictures are trained on ten times, and gives them a caption."""

import re

from wdsprep.errors import UsageError
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAMERA_FOLDER, REPEATS_FOLDER, REPEATS_PARENTS
from wdsprep.sources.kinds import without_archive_suffix

_MOST = 1000  # a larger number is a year or a date
_USUAL = 100  # a larger one may be a size
_SURELY_A_LIST = 4  # so many folders that count up from 1 are numbered classes


def _match(folder: str, source: str) -> tuple[re.Match[str], bool] | None:
    """Also whether it lies where kohya's tools put it."""
    *above, own = f"{without_archive_suffix(source)}/{folder}".rstrip("/").split("/")
    match = None if CAMERA_FOLDER.fullmatch(own) else REPEATS_FOLDER.fullmatch(own)
    return (match, bool(above) and above[-1] in REPEATS_PARENTS) if match else None


def may_repeat(folder: str, source: str) -> bool:
    return _match(folder, source) is not None


def by_folder(folders: set[str], source: str, context: Context) -> dict[str, tuple[int, str]]:
    if context.spec.repeats is False:
        return {}
    found = {folder: match for folder in folders if (match := _match(folder, source))}
    numbers = [match[1] for match, _ in found.values()]
    stated = {folder: (max(1, min(int(match[1]), _MOST)), match[2]) for folder, (match, _) in found.items()}
    if context.spec.repeats or not found:
        return stated
    are_counts = all(not x.startswith("0") and int(x) <= _MOST and x.isascii() for x in numbers)
    if not are_counts or not any(re.search(r"[^\W\d_]", match[2]) for match, _ in found.values()):
        return {}
    counts_up = len(numbers) > 1 and sorted(map(int, numbers)) == list(range(1, len(numbers) + 1))
    if all(is_in_place for _, is_in_place in found.values()):
        return stated
    if counts_up and len(numbers) >= _SURELY_A_LIST:
        return {}
    are_alike = len({caption for _, caption in stated.values()}) < len({x.rpartition("/")[2] for x in stated})
    is_doubtful = counts_up or are_alike or max(map(int, numbers)) > _USUAL or 2 * len(found) < len(folders)
    if is_doubtful and context.asks:
        example = f"{source}/{min(found)}".rstrip("/")
        raise UsageError(
            f"the name of {example} may say how often to train on its pictures, as kohya's folders do. "
            "If it does, add --set source.repeats=true, and otherwise --set source.repeats=false"
        )
    return stated
