"""A source that holds several splits is read only once the user has said which."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from wdsprep.errors import UsageError
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import split_in, without_split

ALL = "all"


def _splits_among(siblings: Collection[str]) -> dict[str, str]:
    """A `train` among other vehicles is a class, and so is a `test_tube` with no `train_tube`."""
    splits, kinds = splits_of_files(siblings), defaultdict(set)
    for name, split in splits.items():
        kinds[without_split(name)].add(split)
    found = {name: x for name, x in splits.items() if not without_split(name) or len(kinds[without_split(name)]) > 1}
    return found if 2 * len(found) >= len(siblings) else {}


def split_folders(folders: Collection[str]) -> dict[str, str]:
    """The split of each folder that lies in one."""
    children: dict[str, set[str]] = defaultdict(set)
    for parts in (folder.split("/") for folder in folders if folder):
        for depth, part in enumerate(parts):
            children["/".join(parts[:depth])].add(part)
    splits, found = {parent: _splits_among(names) for parent, names in children.items()}, {}
    for folder in folders:
        parts = folder.split("/")
        own = (splits["/".join(parts[:depth])].get(part) for depth, part in enumerate(parts) if folder)
        if split := next(filter(None, own), None):
            found[folder] = split
    return found


def choose_split(splits: Mapping[str, str], source: str, context: Context) -> Callable[[str], bool]:
    """`splits` has the split of each folder or file that is in one. The result says whether to read one."""
    present, chosen = sorted(set(splits.values())), context.spec.splits
    wanted = {split_in(name) or name for name in chosen}
    if len(present) > 1 and not chosen and context.asks:
        example = "train" if "train" in present else present[0]
        raise UsageError(
            f"{source} holds the splits {', '.join(present)}, which would be mixed into one dataset. To encode one, "
            f"name it as the source, or add --set source.splits={example}. To mix them, add --set source.splits={ALL}"
        )
    if not (chosen and present) or ALL in chosen:
        return lambda _: True
    if len(present) > 1 and not wanted <= set(present):
        raise UsageError(f"source.splits names {', '.join(chosen)}, and {source} holds {', '.join(present)}")
    return lambda name: splits.get(name) in wanted


def splits_of_files(names: Collection[str]) -> dict[str, str]:
    return {name: split for name in names if (split := split_in(name))}
