"""What both trainers' caches share: a folder for each kind of item, a dataset file, and the command that trains.

The dataset file turns the trainer's own buckets off, and lists each of our sizes as a dataset. So every size is
taken as it is, and no two can fall into one bucket.
"""

import abc
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wdsprep.errors import UsageError
from wdsprep.export.feed import Export, Feed
from wdsprep.export.trainers.demands import Demands, choose_columns
from wdsprep.export.trainers.items import Item, Items
from wdsprep.records import Size, bucket_name
from wdsprep.text import counted

CACHE, DATASET_FILE, LISTING = "cache", "dataset.toml", "items.jsonl"

Table = tuple[str, Mapping[str, Any]]  # of a TOML file: its header, and its values


class Subset(NamedTuple):
    """Items that agree in all that the dataset file states."""

    view: str
    size: Size
    frames: int
    repeats: int
    has_mirrored: bool
    has_weights: bool

    @classmethod
    def of(cls, item: Item) -> "Subset":
        return cls(item.view, item.size, item.frames, item.repeats, item.mirrored is not None, item.weights is not None)

    @property
    def folder(self) -> str:
        repeats = f"-{self.repeats}-times" if self.repeats != 1 else ""
        return f"{CACHE}/{self.view}-{bucket_name((*self.size, self.frames))}{repeats}"


class Trainer(abc.ABC):
    """One trainer, for one model."""

    name: str
    script: str
    demands: Demands
    general: Mapping[str, Any]  # what the dataset file says of all subsets

    @abc.abstractmethod
    def files(self, item: Item) -> Iterator[tuple[str, bytes]]:
        """Their names and contents."""

    @abc.abstractmethod
    def tables(self, subset: Subset, folder: Path) -> list[Table]:
        """A subset's part of the dataset file."""

    @abc.abstractmethod
    def arguments(self, has_text: bool) -> list[str]:
        """Those of its script that follow from the cache."""

    def also_needed(self) -> str:
        """What only the user can add to the arguments."""
        return "your model's files and your usual settings"


def sized_stem(item: Item) -> str:
    """Both trainers put the original's size into the name of a latent's file, and before it a clip's span."""
    span = f"_00000-{item.frames:03d}" if item.frames > 1 else ""
    return "{}{}_{:04d}x{:04d}".format(item.stem, span, *item.original_size)


def as_toml(tables: Sequence[Table]) -> str:
    """A number, a flag, a list of numbers and a printable text are written alike in JSON and in TOML."""
    lines = []
    for header, values in tables:
        lines += [header, *(f"{name} = {json.dumps(x, ensure_ascii=False)}" for name, x in values.items()), ""]
    return "\n".join(lines)


def _store(path: Path, data: bytes, written: dict[bytes, Path]) -> None:
    """A sample's items have many equal files, and a hard link takes no room."""
    if data in written:
        try:
            return os.link(written[data], path)
        except OSError:  # a file system without links
            pass
    path.write_bytes(data)
    written[data] = path


def _list_item(item: Item, folder: Path) -> None:
    """The picture does not exist. A trainer finds the cache by its name, and could not cache it anew by mistake."""
    caption = " ".join(item.caption.splitlines())  # sd-scripts would read only the first line
    path = {"video_path": f"{item.stem}.mp4"} if item.frames > 1 else {"image_path": f"{item.stem}.png"}
    line = {**path, "caption": caption, "image_size": item.original_size}
    with open(folder / LISTING, "a") as listing:
        listing.write(f"{json.dumps(line)}\n")


def _write_items(trainer: Trainer, items: Items, root: Path) -> set[Subset]:
    subsets = set()
    for own in items.by_sample():
        written: dict[bytes, Path] = {}
        for item in own:
            subsets.add(subset := Subset.of(item))
            (folder := root / subset.folder).mkdir(parents=True, exist_ok=True)
            _list_item(item, folder)
            for name, data in trainer.files(item):
                _store(folder / name, data, written)
    return subsets


def _advice(trainer: Trainer, items: Items, out: Path, has_text: bool) -> str:
    arguments = ["--dataset_config", str(out / DATASET_FILE), *trainer.arguments(has_text)]
    lines = [f"To train on it, run this in {trainer.name}, and add {trainer.also_needed()}:"]
    lines.append(shlex.join(["accelerate", "launch", trainer.script, *arguments]))
    if items.for_each_sample > 1:
        lines.append(f"An epoch shows each sample {items.for_each_sample} times, for its captions, sizes or flips.")
    return "\n".join(lines)


def export_cache(feed: Feed, trainer: Trainer) -> Export:
    if feed.encoder:
        raise UsageError(f"the format {feed.format} takes the pipeline's own text; leave out --encoder")
    if not str(feed.out).isprintable():
        raise UsageError(f"--out {str(feed.out)!r} has a character that no dataset file can hold; choose another")
    chosen = choose_columns(feed, trainer.demands)
    items = Items(feed, chosen, trainer.demands)

    def write(root: Path) -> None:
        subsets = sorted(_write_items(trainer, items, root))
        if not subsets:
            raise UsageError(f"no sample of {feed.reader.url} has all the values that {trainer.name} needs")
        if items.left_out:
            feed.warn(f"left out {counted(items.left_out, 'sample')} with no value in a column that the trainer needs")
        tables = [table for subset in subsets for table in trainer.tables(subset, feed.out / subset.folder)]
        (root / DATASET_FILE).write_text(as_toml([("[general]", trainer.general), *tables]), "utf-8")

    advice = _advice(trainer, items, feed.out, bool(chosen.text))
    return Export([CACHE, DATASET_FILE], write, advice=advice, left_out=lambda: items.left_out)
