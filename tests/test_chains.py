"""Random chains of changes, against a plain model of what each dataset should hold.

Each picture is one flat colour, which is its number. So a column of pixels says which picture it shows.
"""

import dataclasses
import itertools
import random
from collections import Counter
from pathlib import Path

import kit
import pytest
from PIL import Image

import wdsprep

OPTIONS = {"device": "cpu", "workers": 1, "threads": 1, "quiet": True}
FIRST = {"vae": "none", "image": {"size": 8, "keep": "png"}, "source": {"unit_size": 3}}


def picture(number):
    return kit.saved(Image.new("RGB", (16, 12), (number % 256, number // 256, 7)), "PNG")


def number_of(pixels):
    red, green, _ = map(int, pixels[0, 0])
    return red + 256 * green


def refusal_of(job):
    try:
        return " ".join(job().failures.values())
    except wdsprep.UsageError as error:
        return str(error)


@dataclasses.dataclass(frozen=True, order=True)
class Row:
    name: str
    picture: int
    own_caption: str
    caption: str


@dataclasses.dataclass
class Source:
    folder: Path
    files: dict  # a picture's number and its caption, by name

    def put(self, name, number, caption):
        if self.files.get(name, [None])[0] != number:
            kit.write(self.folder / f"{name}.png", picture(number))
        kit.write(self.folder / f"{name}.txt", caption)
        self.files[name] = number, caption

    def take(self, name):
        for suffix in ("png", "txt"):
            (self.folder / f"{name}.{suffix}").unlink()
        return self.files.pop(name)

    def rows(self):
        return [Row(name, number, caption, caption) for name, (number, caption) in self.files.items()]


@dataclasses.dataclass
class Stored:
    folder: Path
    rows: dict  # by KEY
    views: frozenset
    source: Source | None = None  # if it was encoded from one, and so can be updated


class World:
    def __init__(self, root, seed):
        self.root, self.dice, self.numbers = root, random.Random(seed), itertools.count(1)
        self.ever = {}  # the picture of every KEY that any dataset has had
        self.sources, self.datasets = [], []
        for _ in range(2):  # two deliveries, with the same names for their folders and their files
            source = Source(self.new_folder() / "photos", {})
            source.put("shared", 0, "in both")
            for name in "abcde":
                source.put(name, number := next(self.numbers), f"caption {number}")
            self.sources.append(source)
            wdsprep.prepare(source.folder, out := self.new_folder(), recipe=FIRST, **OPTIONS)
            self.datasets.append(Stored(out, self.check(out, source.rows(), ()), frozenset(), source))

    def new_folder(self):
        return self.root / str(next(self.numbers))

    def check(self, folder, expected, views):
        """Gives the stored rows by KEY. They are read with no code of wdsprep's, and then with `Dataset`."""
        rows, samples = {}, kit.samples(folder)
        for sample in samples:
            shown = {number_of(value) for name, value in sample.items() if name.endswith("png")}
            assert {name for name in sample if name.endswith(".png")} == {f"{view}.png" for view in views}
            assert shown == {self.ever.setdefault(sample["key"], min(shown))}
            (own,) = sample["json"].get("source_captions", [sample["txt"]])
            rows[sample["key"]] = Row(sample["json"]["source_key"], min(shown), own, sample["txt"])
        assert sorted(rows.values()) == sorted(expected)
        assert [(x["key"], x["txt"]) for x in wdsprep.Dataset(folder)] == [(x["key"], x["txt"]) for x in samples]
        return rows

    def add(self, folder, expected, views):
        """`expected` has the rows by the KEYs that they must have kept."""
        rows = self.check(folder, expected.values(), views)
        assert rows == expected
        self.datasets.append(Stored(folder, rows, views))

    def change_a_source(self):
        source, fresh = self.dice.choice(self.sources), next(self.numbers)
        name = self.dice.choice(sorted(source.files))
        number, caption = source.files[name]
        match self.dice.choice(["caption", "picture", "add", "delete", "rename", "swap", "move"]):
            case "caption":
                source.put(name, number, f"edited {fresh}")
            case "picture":
                source.put(name, fresh, caption)
            case "add":
                source.put(f"{self.dice.choice('0cz')}{fresh}", fresh, f"caption {fresh}")
            case "delete" if len(source.files) > 4:
                source.take(name)
            case "rename":
                source.put(f"{self.dice.choice('0cz')}{fresh}", *source.take(name))
            case "swap":
                other = self.dice.choice(sorted(source.files))
                source.put(name, *(taken := source.files[other]))
                source.put(other, *((number, caption) if other != name else taken))
            case "move":
                source.folder = source.folder.rename(source.folder.with_name(f"moved{fresh}"))

    def update(self):
        stored = self.dice.choice(self.datasets[:2])
        wdsprep.prepare(stored.source.folder, stored.folder, recipe=FIRST, update=True, missing="drop", **OPTIONS)
        before = {(row.name, row.picture): key for key, row in stored.rows.items()}
        stored.rows = self.check(stored.folder, stored.source.rows(), ())
        assert all(before.get((row.name, row.picture), key) == key for key, row in stored.rows.items())

    def remix(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        gone = self.dice.sample(sorted(stored.rows), min(1, len(stored.rows) - 1))
        lists = [kit.write(self.root / f"{out.name}.txt", "\n".join(gone))] if gone else []
        wdsprep.remix(stored.folder, out, shuffle=self.dice.randrange(99), shard_samples=3, drop=lists, quiet=True)
        pictures = {stored.rows[key].picture for key in gone}  # a takedown takes every sample with that file
        expected = {key: row for key, row in stored.rows.items() if row.picture not in pictures}
        self.add(out, expected, stored.views)

    def merge(self):
        one, out = self.dice.choice(self.datasets), self.new_folder()
        others = [x for x in self.datasets if x is not one and x.views == one.views]
        if not others:
            return
        other = self.dice.choice(others)
        if self.dice.random() < 0.5:
            wdsprep.remix([one.folder, other.folder], out, quiet=True)
        else:
            wdsprep.prepare([one.folder, other.folder], out, **OPTIONS)
        rows = self.check(out, [*one.rows.values(), *other.rows.values()], one.views)
        assert (other.rows | one.rows).items() <= rows.items()
        self.datasets.append(Stored(out, rows, one.views))

    def split(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        if len({row.picture for row in stored.rows.values()}) < 5:
            return
        wdsprep.remix(stored.folder, out, split={"val": 2}, quiet=True)
        sides = {side: {sample["key"] for sample in kit.samples(out / side)} for side in ("train", "val")}
        assert Counter([*sides["train"], *sides["val"]]) == Counter(stored.rows.keys())
        assert not set.intersection(*({stored.rows[key].picture for key in keys} for keys in sides.values()))
        for side, keys in sides.items():
            self.add(out / side, {key: stored.rows[key] for key in keys}, stored.views)

    def add_a_view(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        view, folders = f"v{len(stored.views)}", [source.folder for source in self.sources]
        there = {(row.name, row.picture) for source in self.sources for row in source.rows()}
        expected = {key: row for key, row in stored.rows.items() if (row.name, row.picture) in there}
        call = {"set": {f"views.{view}": {"size": 4, "store": "pixels"}}, "source": folders} | OPTIONS
        if expected != stored.rows:
            refusal = refusal_of(lambda: wdsprep.prepare(stored.folder, out, **call))
            assert "--source" in refusal and not (out / "manifest.json").exists()
        if expected:
            assert wdsprep.prepare(stored.folder, out, accept_damaged=expected != stored.rows, **call).complete
            self.add(out, expected, stored.views | {view})
            assert list(self.datasets[-1].rows) == list(expected)

    def apply_a_template(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        wdsprep.prepare(stored.folder, out, set={"source.caption_template": f"w{out.name}, {{caption}}"}, **OPTIONS)
        rows = {key: dataclasses.replace(x, caption=f"w{out.name}, {x.own_caption}") for key, x in stored.rows.items()}
        self.add(out, rows, stored.views)


STEPS = [World.update, World.remix, World.merge, World.split, World.add_a_view, World.apply_a_template]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))])
def test_every_key_keeps_its_own_picture_caption_and_columns(tmp_path, seed):
    world = World(tmp_path, seed)
    for step in world.dice.sample([*STEPS, World.update, World.add_a_view], 8):
        for _ in range(world.dice.randrange(3)):
            world.change_a_source()
        step(world)
    for stored in world.datasets:  # no later step has touched an earlier result
        assert world.check(stored.folder, stored.rows.values(), stored.views) == stored.rows
