"""Rounds of `add`, `drop` and `encode --update` on one dataset: one or two at once, killed or frozen at any step.

At any moment the dataset must be one whole version, which some of the round's changes give one after the other. Once
their commands have been run again, it must be the version that all of them give.
"""

import dataclasses
import itertools
import json
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import wdsprep
from stress.storm.oracle import Wrong
from stress.storm.sources import CLIPS_PER_VIDEO, VIDEO
from stress.storm.tripped import Trip, Tripped, let_all_end
from stress.storm.versions import PLUGIN, SHOWN, Row, Version, picture_file, read_version, video_file

_RUNNING = ["--device=cpu", "--threads=1", "--workers=1"]
_LEAST_PHOTOS, _MOST_COLUMNS = 7, 3
_SECONDS_BESIDE_A_FROZEN_ONE = 2  # in a local folder, which may be locked meanwhile


@dataclass(frozen=True)
class State:
    rows: frozenset[Row] = frozenset()
    columns: frozenset[str] = frozenset()
    dropped: frozenset[int] = frozenset()  # pictures
    prefix: str = ""  # of the template

    @property
    def version(self) -> Version:
        return Version(self.rows, self.columns)


@dataclass(frozen=True)
class Change:
    kind: str
    arguments: Callable[[], list[str]]
    result: Callable[[State], State]


class Rounds:
    def __init__(
        self,
        dice: Random,
        folder: Path,
        out: str,
        filesystem: Any,
        store: str,
        environment: Mapping[str, str],
        with_video: bool,
    ) -> None:
        """`store` is the address of the S3 server, if `out` lies there."""
        self._dice, self._folder, self._out, self._filesystem = dice, folder, out, filesystem
        self._store, self._environment, self._numbers = store, environment, itertools.count(1)
        self._with_video, self._photos = with_video, dict[str, Row]()
        self._steps = defaultdict[str, int](lambda: 60)  # about how many each kind of change takes
        self._keys: dict[str, Row] = {}
        self._commands: list[Tripped] = []  # that have not been finished
        self.counts, self.log = Counter[str](), list[str]()
        (folder / "photos").mkdir(parents=True)
        (folder / "crc.py").write_text(PLUGIN)
        for name in "abcdefghi":
            self._put(name, next(self._numbers))
        first = [str(folder / "photos"), f"--out={out}", "--vae=none", "--size=8"]
        first += [f"--set=video={VIDEO}", *self._plugin(SHOWN)] if with_video else ["--set=image.keep=png"]
        self._run_to_the_end(["encode", *first, "--set=source.unit_size=3", *self._plugin("t0"), *_RUNNING])
        self._state = State(self._samples_of(self._photos.values()), frozenset(["t0"]))
        self._check([self._state])

    def _is_a_video(self, picture: int) -> bool:
        return self._with_video and picture % 3 > 0

    def _samples_of(self, photos: Iterable[Row]) -> frozenset[Row]:
        counts = {row: CLIPS_PER_VIDEO if self._is_a_video(row.picture) else 1 for row in photos}
        return frozenset(row._replace(clip=clip) for row, count in counts.items() for clip in range(count))

    def _remove(self, name: str) -> None:
        for file in self._folder.glob(f"photos/{name}.*"):
            file.unlink()

    def _put(self, name: str, picture: int) -> None:
        if name not in self._photos or self._photos[name].picture != picture:
            self._remove(name)
            suffix, make = ("mov", video_file) if self._is_a_video(picture) else ("png", picture_file)
            (self._folder / f"photos/{name}.{suffix}").write_bytes(make(picture))
        self._photos[name] = Row(name, picture, f"photo {picture} in version {next(self._numbers)}")
        (self._folder / f"photos/{name}.txt").write_text(self._photos[name].caption)

    def _edit_a_photo(self) -> None:
        kept = [row for _, row in sorted(self._photos.items()) if row.picture not in self._state.dropped]
        row, how = self._dice.choice(kept), self._dice.choice(["caption", "caption", "picture", "add", "delete"])
        if how == "add" or len(kept) < _LEAST_PHOTOS:
            self._put(f"{row.name[0]}{next(self._numbers)}", next(self._numbers))
        elif how == "delete":
            self._remove(row.name)
            del self._photos[row.name]
        else:
            self._put(row.name, row.picture if how == "caption" else next(self._numbers))

    def _plugin(self, name: str) -> list[str]:
        """It reads the caption if its name begins with t, and else the picture."""
        if name[0] != "t":
            return [f"--set=custom.{name}.use={self._folder}/crc.py:Colour"]
        return [f"--set=custom.{name}.use={self._folder}/crc.py:Crc", f"--set=custom.{name}.input=text"]

    def _planned_plugins(self) -> list[str]:
        """The newest plan's, which a killed `add` or `drop` may have saved before the manifest."""
        plan = self._filesystem.cat_file(max(self._filesystem.ls(f"{self._out}/.wdsprep/plans", detail=False)))
        return list(json.loads(plan)["recipe"]["custom"])

    def _update(self) -> Change:
        prefix = f"template {next(self._numbers)}: " if self._dice.random() < 0.3 else ""

        def arguments() -> list[str]:
            trust = [flag for name in self._planned_plugins() for flag in self._plugin(name)]
            template = [f"--set=source.caption_template={prefix}{{caption}}"] * bool(prefix)
            return ["encode", f"--out={self._out}", "--update", *template, *trust, *_RUNNING]

        def result(state: State) -> State:
            start, kept = prefix or state.prefix, (x for x in self._photos.values() if x.picture not in state.dropped)
            rows = self._samples_of(row._replace(caption=start + row.caption) for row in kept)
            return dataclasses.replace(state, rows=rows, prefix=start)

        return Change("update", arguments, result)

    def _add(self) -> Change:
        name = f"{self._dice.choice('tv')}{next(self._numbers)}"
        flags = (
            self._plugin(name)
            if name[0] == "t" or self._with_video
            else [f"--set=views.{name}={{size: 4, store: pixels}}"]
        )
        return Change(
            "add",
            lambda: ["add", self._out, *flags, *_RUNNING],
            lambda state: dataclasses.replace(state, columns=state.columns | {name}),
        )

    def _drop_column(self) -> Change:
        name = self._dice.choice(sorted(self._state.columns))
        return Change(
            "drop --column",
            lambda: ["drop", self._out, f"--column={name}"],
            lambda state: dataclasses.replace(state, columns=state.columns - {name}),
        )

    def _drop_list(self) -> Change:
        pictures = {row.picture for row in self._photos.values()}
        gone = self._dice.choice([row for _, row in sorted(self._keys.items()) if row.picture in pictures])
        keys = [key for key, row in self._keys.items() if row.picture == gone.picture]
        (file := self._folder / f"list-{next(self._numbers)}.txt").write_text("\n".join(keys))

        def result(state: State) -> State:
            rows = frozenset(row for row in state.rows if row.picture != gone.picture)
            return dataclasses.replace(state, rows=rows, dropped=state.dropped | {gone.picture})

        return Change("drop --list", lambda: ["drop", self._out, f"--list={file}"], result)

    def _pictures(self) -> set[int]:
        return {row.picture for row in self._keys.values()}

    def _choose(self) -> list[Change]:
        """The sources are edited only before an update."""
        makers = [self._update] * 2 + [self._add] * (len(self._state.columns) < _MOST_COLUMNS)
        makers += [self._drop_column] * bool(self._state.columns) + [self._drop_list] * (len(self._pictures()) > 5)
        chosen = self._dice.choices(makers, k=self._dice.choice([1, 2, 2]))
        for _ in range(self._dice.randrange(1, 4) if self._update in chosen else 0):
            self._edit_a_photo()
        return [make() for make in chosen]

    def _start(self, arguments: Sequence[str], trip: Trip | None = None) -> Tripped:
        self.log.append(f"$ wdsprep {' '.join(arguments)}  # {trip or 'undisturbed'}")
        self._commands.append(Tripped(arguments, self._environment, self._store, trip))
        return self._commands[-1]

    def abandon(self) -> None:
        """Ends the processes that a failed round has left."""
        for command in self._commands:
            command.kill()

    def _finish(self, command: Tripped) -> int:
        let_all_end(self._commands)
        self._commands.remove(command)
        status, output = command.outcome()
        self.log.append(f"{output}[{command.arguments[0]} ended with {status}]")
        return status

    def _run_to_the_end(self, arguments: Sequence[str]) -> None:
        if self._finish(self._start(arguments)):
            raise Wrong("a command that nothing disturbed has failed")

    def _check(self, allowed: Sequence[State]) -> State:
        """wdsprep's own reader must find the same as the oracle."""
        version, self._keys = read_version(self._filesystem, self._out, {x.picture for x in self._photos.values()})
        found = next((state for state in allowed if state.version == version), None)
        if not found:
            raise Wrong(f"the dataset is {version}, which is none of {[state.version for state in allowed]}")
        columns = ["txt", *(name for name in version.columns if name[0] == "t")]
        dataset = wdsprep.Dataset(self._out, columns=columns, cache_dir=self._folder / f"cache-{next(self._numbers)}")
        samples = (dataset[number] for number in range(len(dataset)))
        if {sample["key"]: sample["txt"] for sample in samples} != {key: x.caption for key, x in self._keys.items()}:
            raise Wrong("wdsprep.Dataset gives another version than the manifest names")
        self.counts["versions read whole"] += 1
        return found

    def _possible(self, changes: Sequence[Change], done: Sequence[Change] = ()) -> list[State]:
        """After some of these changes in some order, with all that are `done` among them."""
        orders = (x for count in range(len(changes) + 1) for x in itertools.permutations(changes, count))
        states = []
        for order in (order for order in orders if all(change in order for change in done)):
            states.append(self._state)
            for change in order:
                states[-1] = change.result(states[-1])
        return states

    def _trip_for(self, change: Change) -> Trip | None:
        number = self._dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, signal.SIGSTOP, None])
        return Trip(self._dice.randrange(self._steps[change.kind]), number) if number else None

    def _note(self, change: Change, trip: Trip | None, command: Tripped, status: int) -> None:
        was_tripped = command.was_frozen or status < 0
        if trip:
            self._steps[change.kind] = self._steps[change.kind] + 2 if was_tripped else max(4, trip.step)
        how = "killed" if status < 0 else "frozen" if was_tripped else "undisturbed"
        self.counts[f"{change.kind} {how}"] += 1

    def _disturb(self, changes: Sequence[Change]) -> list[Change]:
        """Gives those that have ended with 0. The second starts when the first is tripped, or else at once."""
        trips, commands = list(map(self._trip_for, changes)), list[Tripped]()
        for change, trip in zip(changes, trips, strict=True):
            is_beside_a_lock = not self._store and any(command.is_frozen for command in commands)
            commands.append(self._start(change.arguments(), trip))
            if trip or len(commands) == len(changes):
                commands[-1].rests_within(*[_SECONDS_BESIDE_A_FROZEN_ONE] * is_beside_a_lock)
                if all(command.rests_within(0) for command in commands):
                    self._check(self._possible(changes[: len(commands)]))
        statuses = [self._finish(command) for command in commands]
        for outcome in zip(changes, trips, commands, statuses, strict=True):
            self._note(*outcome)
        self.counts["rounds with two changes"] += len(changes) > 1
        return [change for change, status in zip(changes, statuses, strict=True) if status == 0]

    def _check_nothing_is_left(self) -> None:
        files = self._filesystem.cat(self._filesystem.find(self._out))
        for name, data in files.items():
            if "/.wdsprep/aside/" in name or name.endswith("/.wdsprep/changing"):
                raise Wrong(f"{name} is still there, although all changes are complete")
            for picture in self._state.dropped:
                if b"photo %d in" % picture in data:
                    raise Wrong(f"{name} has the caption of picture {picture}, which was dropped")

    def play_one(self) -> None:
        self.log.clear()
        changes = self._choose()
        done = self._disturb(changes)
        self._check(self._possible(changes, done))
        for change in sorted(changes, key=lambda change: change.kind != "update"):  # the others wait for an update
            self._run_to_the_end(change.arguments())
        self._state = self._check(self._possible(changes, changes))
        self._run_to_the_end(["verify", self._out])
        self._check_nothing_is_left()
