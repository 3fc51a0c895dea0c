"""Random chains of changes, against a plain model of what each dataset should hold.

Each picture is one flat colour, which is its number. So a column of pixels says which picture it shows. In a
video dataset, diffusers' VAE says which video and which of its frames a latent was made of.
"""

import dataclasses
import functools
import hashlib
import itertools
import random
from collections import Counter
from pathlib import Path

import in_place
import kit
import numpy as np
import pytest
import video_vaes
import videos
from PIL import Image

import wdsprep

OPTIONS = {"device": "cpu", "workers": 1, "precision": "fp32", "threads": 1, "quiet": True}


class Stills:
    """What a world's files and columns are like."""

    recipe = {"vae": "none", "image": {"size": 8, "keep": "png"}, "source": {"unit_size": 3}}
    view, of_a_view, member_suffix = {"size": 4, "store": "pixels"}, ".png", ""

    def file(self, number):
        """Its suffix and its bytes."""
        return "png", kit.saved(Image.new("RGB", (16, 12), (number % 256, number // 256, 7)), "PNG")

    def starts(self, number):
        """Of each sample that the file gives."""
        return [0]

    def shown_by(self, sample):
        """The numbers of the pictures in its columns."""
        corners = (value[0, 0].tolist() for name, value in sample.items() if name.endswith("png"))
        return {red + 256 * green for red, green, _ in corners}


class Clips:
    """One file in three is a picture. The others are videos that give two clips, and each frame has its own colour."""

    view, of_a_view, member_suffix = {"size": 16}, "_latent", ".npy"

    def __init__(self, folder):
        self._vae, self._numbers = video_vaes.build("wan 2.1"), {}
        self.recipe = {
            "vae": {"model": video_vaes.saved("wan 2.1", folder), "latent": "mean", "store": "float32"},
            "video": {"frames": [5], "fps": 10, "clips": "chunk", "cuts": "ignore"},
            "image": {"size": 8},
            "source": {"unit_size": 3},
        }

    def _frames(self, number, side):
        colors = np.random.default_rng(number).integers(0, 256, (5 * len(self.starts(number)), 1, 1, 3), np.uint8)
        return np.tile(colors, (1, side, side, 1))[: 1 if number % 3 == 1 else None]

    def file(self, number):
        frames = self._frames(number, 16)
        suffix, data = "png", kit.saved(Image.fromarray(frames[0]), "PNG")
        if len(frames) > 1:
            suffix, data = "mkv", videos.encoded(frames, 10, "matroska", "ffv1", pix_fmt="bgr0")
        self._numbers[hashlib.sha256(data).hexdigest()] = number
        return suffix, data

    def starts(self, number):
        return [0] if number % 3 == 1 else [0, 0.5]

    @functools.cache  # noqa: B019
    def _latent(self, number, start, side):
        return video_vaes.means(self._vae, self._frames(number, side)[None, round(10 * start) :][:, :5])[0]

    def shown_by(self, sample):
        number = self._numbers[sample["json"]["sha256"]]
        for name in (name for name in sample if name.endswith("latent")):
            expected = self._latent(number, start_of(sample), 8 if name == "latent" else 16)
            np.testing.assert_allclose(sample[name], expected, atol=1e-4, strict=True)
        return {number}


def start_of(sample):
    return sample["json"].get("clip", {}).get("start", 0)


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
    start: float

    @property
    def origin(self):
        return self.name, self.picture, self.start


@dataclasses.dataclass
class Source:
    folder: Path
    files: dict  # a picture's number and its caption, by name
    medium: Stills | Clips

    def put(self, name, number, caption):
        if self.files.get(name, [None])[0] != number:
            suffix, data = self.medium.file(number)
            for other in {"png", "mkv"} - {suffix}:
                (self.folder / f"{name}.{other}").unlink(missing_ok=True)
            kit.write(self.folder / f"{name}.{suffix}", data)
        kit.write(self.folder / f"{name}.txt", caption)
        self.files[name] = number, caption

    def take(self, name):
        for path in self.folder.glob(f"{name}.*"):
            path.unlink()
        return self.files.pop(name)

    def rows(self):
        return [
            Row(name, number, caption, caption, start)
            for name, (number, caption) in self.files.items()
            for start in self.medium.starts(number)
        ]


@dataclasses.dataclass
class Stored:
    folder: Path | str  # or a bucket's URL
    rows: dict  # by KEY
    views: frozenset
    dropped: frozenset = frozenset()  # the pictures that were taken down, here or in a dataset that it comes from
    source: Source | None = None  # if it was encoded from one, and so can be updated
    source_was_in: Path | None = None
    prefix: str = ""  # which its template puts before each caption

    def free_view(self):
        return next(name for name in (f"v{number}" for number in itertools.count()) if name not in self.views)


class World:
    def __init__(self, root, seed, bucket=None, has_video=False):
        self.medium = Clips(root / "vae") if has_video else Stills()
        self.root, self.bucket, self.dice, self.numbers = root, bucket, random.Random(seed), itertools.count(1)
        self.ever = {}  # the picture and the start of every KEY that any dataset has had
        self.lacking = set()  # the names, pictures and views that `add` has found no file for
        self.sources, self.datasets = [], []
        for _ in range(1 if bucket else 2):  # two deliveries, with the same names for their folders and their files
            source = Source(self.new_folder() / "photos", {}, self.medium)
            source.put("shared", 0, "in both")
            for name in "abcde":
                source.put(name, number := next(self.numbers), f"caption {number}")
            self.sources.append(source)
            out = f"{bucket.url}/out" if bucket else self.new_folder()
            wdsprep.prepare(source.folder, out, recipe=self.medium.recipe, **OPTIONS)
            rows = self.check(out, source.rows(), ())
            self.datasets.append(Stored(out, rows, frozenset(), source=source, source_was_in=source.folder))

    def new_folder(self):
        return self.root / str(next(self.numbers))

    def local(self, folder):
        if isinstance(folder, Path):
            return folder
        self.bucket.client.get(f"{folder}/", str(copy := self.new_folder()), recursive=True)
        return copy

    def seen_by_dataset(self, folder):
        return [(x["key"], x["txt"], *x) for x in wdsprep.Dataset(folder, cache_dir=self.root / "cache")]

    def check(self, folder, expected, views):
        """Gives the stored rows by KEY. They are read with no code of wdsprep's, and then with `Dataset`."""
        rows, samples = {}, in_place.samples(self.local(folder))
        suffix = self.medium.of_a_view
        for sample in samples:
            (shown,), start = self.medium.shown_by(sample), start_of(sample)
            assert (shown, start) == self.ever.setdefault(sample["key"], (shown, start))
            (own,) = sample["json"].get("source_captions", [sample["txt"]])
            row = rows[sample["key"]] = Row(sample["json"]["source_key"], shown, own, sample["txt"], start)
            present = {name.removesuffix(suffix) for name in sample if name.endswith(suffix)}
            assert (
                {view for view in views if (row.name, row.picture, view) not in self.lacking} <= present <= set(views)
            )
        assert sorted(rows.values()) == sorted(expected)
        assert [x[:2] for x in self.seen_by_dataset(folder)] == [(x["key"], x["txt"]) for x in samples]
        return rows

    def add(self, folder, expected, views, dropped):
        """`expected` has the rows by the KEYs that they must have kept."""
        rows = self.check(folder, expected.values(), views)
        assert rows == expected
        self.datasets.append(Stored(folder, rows, views, dropped))

    def change_in_place(self, stored, change):
        """It may first be killed at some step, which must leave the old version or the new one. Gives its result."""
        if self.bucket or self.dice.random() < 0.5:
            return change()
        old = self.seen_by_dataset(stored.folder)
        kit.die_at(self.dice.randrange(40), change)
        meanwhile = self.seen_by_dataset(stored.folder)
        change()
        assert meanwhile in (old, self.seen_by_dataset(stored.folder))
        return None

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
        stored, fields = self.dice.choice(self.datasets[: len(self.sources)]), {}
        if self.dice.random() < 0.3:
            stored.prefix = f"u{next(self.numbers)}, "
            fields["source.caption_template"] = stored.prefix + "{caption}"
        moved = () if stored.source_was_in == stored.source.folder else stored.source.folder
        call = {"set": fields, "update": True, "missing": "drop"} | OPTIONS
        members = self.members_of(stored)
        result = self.change_in_place(stored, lambda: wdsprep.prepare(moved, stored.folder, **call))

        kept = [row for row in stored.source.rows() if row.picture not in stored.dropped]
        expected = [dataclasses.replace(row, caption=stored.prefix + row.caption) for row in kept]
        old, stored.rows = stored.rows, self.check(stored.folder, expected, stored.views)
        keys, stored.source_was_in = {x.origin: key for key, x in old.items()}, stored.source.folder
        pairs = [(keys[x.origin], key) for key, x in stored.rows.items() if x.origin in keys]
        may_pass_for_another = moved and len(old) - len(pairs) > 1  # its first pictures are what it is known by
        assert {before == key for before, key in pairs} in ({True}, {not may_pass_for_another})
        changed = {key for key, own in self.members_of(stored).items() if members.get(key, own) != own}
        was_lacking = {key for key in changed if b"" in members[key].values()}
        assert changed - was_lacking == {x for x in old if stored.rows.get(x, old[x]) != old[x]} - was_lacking
        counts = len(stored.rows.keys() - old), len(changed), len(old.keys() - stored.rows)
        assert not result or tuple(result.changes.values()) == counts

    def members_of(self, stored):
        """The bytes of each sample, in all groups."""
        folder, samples = self.local(stored.folder), {}
        for own in (folder, *folder.glob("columns/*")):
            for sample, members in zip(kit.samples(own), kit.stored_members(own), strict=True):
                samples.setdefault(sample["key"], {}).update(members)
        return samples

    def add_a_view_in_place(self):
        stored, folders = self.dice.choice(self.datasets), [source.folder for source in self.sources]
        view, there = stored.free_view(), {(x.name, x.picture) for source in self.sources for x in source.rows()}
        gone = {key: row for key, row in stored.rows.items() if (row.name, row.picture) not in there}
        if gone == stored.rows:
            return
        call = {"set": {f"views.{view}": self.medium.view}, "source": folders} | OPTIONS
        before = self.members_of(stored)
        self.change_in_place(stored, lambda: wdsprep.add(stored.folder, **call))
        stored.views |= {view}
        self.lacking |= {(row.name, row.picture, view) for row in gone.values()}
        assert self.check(stored.folder, stored.rows.values(), stored.views) == stored.rows
        after = self.members_of(stored)
        member = view + self.medium.of_a_view + self.medium.member_suffix
        assert {key for key, members in after.items() if member not in members} == gone.keys()
        assert list(after) == list(before) and all(before[key].items() <= after[key].items() for key in before)

    def drop_a_column(self):
        if not (candidates := [stored for stored in self.datasets if stored.views]):
            return
        stored = self.dice.choice(candidates)
        view = self.dice.choice(sorted(stored.views))
        self.change_in_place(stored, lambda: wdsprep.drop(stored.folder, column=view, quiet=True))
        stored.views -= {view}
        assert self.check(stored.folder, stored.rows.values(), stored.views) == stored.rows

    def drop_a_sample(self):
        stored = self.dice.choice(self.datasets)
        if len({row.picture for row in stored.rows.values()}) < 3:
            return
        key, row = self.dice.choice(sorted(stored.rows.items()))
        of_its_file = [key for key, other in stored.rows.items() if other.picture == row.picture]
        keys = of_its_file if len(self.medium.starts(row.picture)) > 1 else [key]  # a video goes only whole
        listed = kit.write(self.new_folder() / "takedown.txt", "\n".join(keys))
        self.change_in_place(stored, lambda: wdsprep.drop(stored.folder, list=listed, quiet=True))
        stored.dropped |= {row.picture}
        stored.rows = {key: other for key, other in stored.rows.items() if other.picture != row.picture}
        assert self.check(stored.folder, stored.rows.values(), stored.views) == stored.rows

    def remix(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        gone = self.dice.sample(sorted(stored.rows), min(1, len(stored.rows) - 1))
        lists = [kit.write(self.root / f"{out.name}.txt", "\n".join(gone))] if gone else []
        wdsprep.remix(stored.folder, out, shuffle=self.dice.randrange(99), shard_samples=3, drop=lists, quiet=True)
        pictures = {stored.rows[key].picture for key in gone}  # a takedown takes every sample with that file
        expected = {key: row for key, row in stored.rows.items() if row.picture not in pictures}
        self.add(out, expected, stored.views, stored.dropped)

    def merge(self):
        one, out = self.dice.choice(self.datasets), self.new_folder()
        others = [x for x in self.datasets if x is not one and x.views == one.views]
        if not others:
            return
        other = self.dice.choice(others)
        dropped = one.dropped | other.dropped
        first, second = ({k: row for k, row in x.rows.items() if row.picture not in dropped} for x in (one, other))
        if self.dice.random() < 0.5:
            wdsprep.remix([one.folder, other.folder], out, quiet=True)
        else:
            wdsprep.prepare([one.folder, other.folder], out, **OPTIONS)
        rows = self.check(out, [*first.values(), *second.values()], one.views)
        assert (second | first).items() <= rows.items()
        self.datasets.append(Stored(out, rows, one.views, dropped))

    def split(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        if len({row.picture for row in stored.rows.values()}) < 5:
            return
        wdsprep.remix(stored.folder, out, split={"val": 2}, quiet=True)
        sides = {side: {sample["key"] for sample in kit.samples(out / side)} for side in ("train", "val")}
        assert Counter([*sides["train"], *sides["val"]]) == Counter(stored.rows.keys())
        assert not set.intersection(*({stored.rows[key].picture for key in keys} for keys in sides.values()))
        for side, keys in sides.items():
            self.add(out / side, {key: stored.rows[key] for key in keys}, stored.views, stored.dropped)

    def add_a_view(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        view, folders = stored.free_view(), [source.folder for source in self.sources]
        there = {(row.name, row.picture) for source in self.sources for row in source.rows()}
        expected = {key: row for key, row in stored.rows.items() if (row.name, row.picture) in there}
        call = {"set": {f"views.{view}": self.medium.view}, "source": folders} | OPTIONS
        if expected != stored.rows:
            refusal = refusal_of(lambda: wdsprep.prepare(stored.folder, out, **call))
            assert "--source" in refusal and not (out / "manifest.json").exists()
        if expected:
            assert wdsprep.prepare(stored.folder, out, accept_damaged=expected != stored.rows, **call).complete
            self.add(out, expected, stored.views | {view}, stored.dropped)
            assert list(self.datasets[-1].rows) == list(expected)

    def apply_a_template(self):
        stored, out = self.dice.choice(self.datasets), self.new_folder()
        wdsprep.prepare(stored.folder, out, set={"source.caption_template": f"w{out.name}, {{caption}}"}, **OPTIONS)
        rows = {key: dataclasses.replace(x, caption=f"w{out.name}, {x.own_caption}") for key, x in stored.rows.items()}
        self.add(out, rows, stored.views, stored.dropped)


COPIES = [World.remix, World.merge, World.split, World.add_a_view, World.apply_a_template]
IN_PLACE = [World.update, World.update, World.add_a_view_in_place, World.drop_a_column, World.drop_a_sample]


def follow(world, steps):
    for step in steps:
        for _ in range(world.dice.randrange(3)):
            world.change_a_source()
        step(world)
    for stored in world.datasets:  # no later step has touched an earlier result
        assert world.check(stored.folder, stored.rows.values(), stored.views) == stored.rows


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
def test_every_key_keeps_its_own_picture_caption_and_columns(tmp_path, seed):
    world = World(tmp_path, seed)
    follow(world, world.dice.sample([*COPIES, *IN_PLACE, World.add_a_view_in_place], 11))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_key_keeps_its_own_clip(tmp_path, seed):
    world = World(tmp_path, seed, has_video=True)
    follow(world, world.dice.sample([*COPIES, *IN_PLACE, World.add_a_view_in_place], 11))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_changes_in_place_follow_one_another(tmp_path, request, place):
    world = World(tmp_path, 0, request.getfixturevalue("bucket") if place == "bucket" else None)
    del world.datasets[1:], world.sources[1:]
    steps = [step for _ in range(1 if world.bucket else 4) for step in world.dice.sample(IN_PLACE, len(IN_PLACE))]
    follow(world, [World.add_a_view_in_place, *steps])
