"""A dataset as a stream of small pieces, and the checks that every format makes on it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.members import decode_columns, with_ranges
from wdsprep.dataset.codecs.padding import is_trimmed, pad_text_columns
from wdsprep.dataset.columns import FRAME, Column, Role
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.records import MAIN, bucket_shape, frames_in
from wdsprep.text import counted

_PIECE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Export:
    names: list[str]  # the files and folders that it makes, in the order in which to publish them
    write: Callable[[Path], None]  # into an empty folder
    write_zip: Callable[[Path, Callable[[int], bytes]], None] | None = None  # to a file, with its comment
    advice: str = ""  # how to use it
    left_out: Callable[[], int] = lambda: 0  # how many samples, once it is written


def _padded_bytes(column: Column) -> int:
    """At most, for one sample."""
    return 4 * math.prod(side or column.settings["max_length"] or 1 for side in column.shape)


@dataclass
class Feed:
    reader: Reader
    format: str
    warn: Callable[[str], None]
    dataset: str  # as a whole, where the reader has one side of a split
    out: Path  # where the export will lie
    encoder: str | None = None  # the user's choice, where several would do
    advance: Callable[[int], None] = lambda count: None
    _needed: list[str] = field(default_factory=list)  # the columns that the format has asked for

    @property
    def manifest(self) -> Manifest:
        return self.reader.manifest

    def refuse(self, problem: str, change: str) -> UsageError:
        return UsageError(f"the format {self.format} needs {problem}; encode with {change}")

    def need(self, name: str, change: str) -> str:
        """Refuses a dataset that lacks this plain column."""
        if name not in self.reader.columns:
            raise self.refuse(f"the column {name}, which the dataset lacks", change)
        self._needed.append(name)
        return name

    def only_stills(self) -> None:
        if self.manifest.video:
            raise UsageError(
                f"the format {self.format} has no axis for time, and this is a video dataset; "
                "webdataset, energon, mds and hub hold clips"
            )

    def one_size(self) -> None:
        sizes, image = list(self.manifest.buckets), self.manifest.recipe["image"]
        if len(sizes) == 1:
            return
        shapes = list(map(bucket_shape, sizes))
        if len({shape[:2] for shape in shapes}) == 1:
            raise UsageError(
                f"the format {self.format} needs one shape, and the dataset mixes {sizes[0]} with {sizes[1]}; keep one "
                f"length, as with `wdsprep remix --where 'clip.frames == {max(map(frames_in, shapes))}'`"
            )
        change = "image.crop=center"
        if image["buckets"]:
            change = "image.buckets=false"
        elif image["as_is"]:
            change = "image.as_is=[]"
        raise self.refuse(f"one shape, and the dataset mixes {sizes[0]} with {sizes[1]}", change)

    def latent(self, moments: bool = False, scaled: bool = False) -> str:
        """The name of the latent column. `scaled` says that code which reads the format expects it to be so."""
        column, vae = self.manifest.latent, self.manifest.recipe["vae"]
        if not column:
            raise self.refuse("the column latent, which the dataset lacks", "vae.model=MODEL")
        self.one_size()
        has_moments = column.settings["content"] == "moments"
        if moments and not has_moments:
            raise self.refuse("moments", "vae.latent=moments")
        if has_moments and not moments:
            raise self.refuse("one latent a sample", "vae.latent=sample")
        if scaled and not vae["normalize"]:
            self.warn(f"code that reads {self.format} expects scaled latents, and these are not (vae.normalize)")
        if scaled:
            self.warn_of_input_range(column.name)
        self._needed.append(column.name)
        return column.name

    def warn_of_input_range(self, latent: str) -> None:
        if self.reader.columns[latent].settings["input_range"] != "signed":
            self.warn(f"code that reads {self.format} expects a VAE that was fed [-1, 1] (vae.input_range)")

    def _by_role(self, encoder: str) -> dict[Role, Column]:
        """Of the first caption, and of the main image as it is not flipped."""
        own = [
            column
            for column in self.reader.columns.values()
            if column.encoder == encoder and column.view in (None, MAIN)
        ]
        return {column.role: column for column in own if not column.mirrors and not column.caption}

    def warn_of_what_is_left_out(self) -> None:
        """The older scripts know one picture and one caption for a sample."""
        columns = self.reader.columns.values()
        views = dict.fromkeys(column.view for column in columns if column.view not in (None, MAIN))
        left_out = [f"the view {view}" for view in views]
        if any(column.caption for column in columns):
            left_out.append("all captions but the first")
        left_out += [column.name for column in columns if column.settings.get(FRAME) == "first" and not column.mirrors]
        if self.manifest.has_repeats:
            left_out.append("the repeats")
        if left_out:
            others = "webdataset, energon, mds and hub hold them all"
            self.warn(f"the format {self.format} leaves out {', '.join(left_out)}; {others}")
        if lacking := [name for name in self._needed if name in self.manifest.missing]:
            self._warn_of_missing_values(lacking)

    def _warn_of_missing_values(self, names: Sequence[str]) -> None:
        columns = " or ".join(names)
        if not self.count():
            raise UsageError(f"no sample of {self.reader.url} has all that the format {self.format} needs: {columns}")
        left_out = counted(self.left_out(), "sample")
        self.warn(f"the format {self.format} leaves out {left_out} with no value in {columns}")

    def outputs(self, section: str, *roles: Role) -> list[str]:
        """The names of the columns with these roles, of the one text or vision encoder that has them all."""
        encoders = list(self.manifest.recipe[section])
        if self.encoder and self.encoder not in encoders:
            raise UsageError(f"--encoder {self.encoder}: the {section} encoders are {', '.join(encoders) or 'none'}")
        if self.encoder:
            encoders = [self.encoder]
        fitting = [name for name in encoders if self._by_role(name).keys() >= set(roles)]
        if len(fitting) > 1:
            raise UsageError(f"{' and '.join(fitting)} would both do; choose one with --encoder")
        encoder = (fitting or encoders or ["NAME"])[0]
        columns = self._by_role(encoder)
        for role in roles:
            if role not in columns:
                change = f"{section}.{encoder}.outputs={','.join(roles)}"
                raise self.refuse(f"the column {encoder}_{role}, which the dataset lacks", change)
        self._needed += (names := [columns[role].name for role in roles])
        return names

    def _is_whole(self, shard: int) -> np.ndarray:
        """For each of its samples: whether it has a value in every column that the format needs."""
        entry = self.reader.shards[shard]
        is_whole = np.ones(entry.samples, bool)
        for name in entry.missing.keys() & self._needed:
            is_whole &= self.reader.shard(shard).member_sizes(name) > 0
        return is_whole

    def _shards(self, shards: Sequence[int] | None) -> Sequence[int]:
        return range(len(self.reader.shards)) if shards is None else shards

    def count(self, shards: Sequence[int] | None = None) -> int:
        """How many samples are exported. A format asks for all its columns first."""
        return sum(int(self._is_whole(shard).sum()) for shard in self._shards(shards))

    def left_out(self) -> int:
        return self.manifest.samples - self.count()

    def scan(self, names: Sequence[str], shards: Sequence[int] | None = None) -> Iterator[list[bytes]]:
        """The members of those samples."""
        for shard in self._shards(shards):
            for row in np.flatnonzero(self._is_whole(shard)).tolist():
                yield self.reader.read(shard, row, names)[1]

    def pieces(
        self, names: Sequence[str], shards: Sequence[int] | None = None, advances: bool = True
    ) -> Iterator[dict[str, Any]]:
        """Consecutive samples, decoded and stacked. What a `text` encoder has trimmed has its full length again."""
        reader, names = self.reader, with_ranges(names, self.reader.columns)
        padding = sum(_padded_bytes(reader.columns[name]) for name in names if is_trimmed(reader.columns[name]))
        for number in self._shards(shards):
            entry, samples = reader.shards[number], self.scan(names, [number])
            step = max(1, _PIECE_BYTES // (entry.total_bytes // entry.samples + padding))
            while rows := list(itertools.islice(samples, step)):
                members = dict(zip(names, zip(*rows, strict=True), strict=True))
                yield pad_text_columns(decode_columns(members, reader.columns), reader.columns)
                self.advance(len(rows) * advances)


def as_half(array: Any) -> Any:
    """The scripts' files hold float16."""
    if array.dtype == np.float16:
        return array
    if np.abs(array).max() > np.finfo(np.float16).max:
        raise UsageError("the dataset has values too large for float16, which this format stores")
    return array.astype(np.float16)
