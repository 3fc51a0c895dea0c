"""The records that cross wdsprep's layers. docs/architecture.md has the glossary.

Pixels are uint8 until they reach the device, with the axes batch, height, width and channel. In a video dataset,
time comes after the batch, and a still has one frame. Sizes are (width, height).
"""

import enum
import hashlib
import io
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import xxhash
from pydantic import BaseModel, ConfigDict

from wdsprep.errors import Blame, Rejected
from wdsprep.text import counted

Size = tuple[int, int]
Shape = tuple[int, ...]  # a size and then, if there are several, the number of frames
Span = tuple[int, int | None]  # a start and a stop in a file. `(-N, None)` is its last N bytes, or more.
MAIN = "image"  # the name of a sample's main image, and of the view that the recipe's `image` section makes of it


def picture_name(file: str) -> str:
    """The name, among a sample's images, of what a view's `file` finds. No suffix of a file has a slash."""
    return f"/{file}"


def shape_of(size: Sequence[int], frames: int = 1) -> Shape:
    return tuple(size) if frames == 1 else (*size, frames)


def frames_in(shape: Sequence[int]) -> int:
    return shape[2] if len(shape) > 2 else 1


WHOLE_VIDEO = 0.0, None  # as a stretch
CLIP = "clip"  # the field of a stored sample's record that holds its `Clip`


def bucket_name(shape: Sequence[int]) -> str:
    """Such as `832x480x81`, or `832x480` for one frame. It takes a Shape, or the sides in an array of sizes."""
    return "x".join(map(str, shape_of(shape[:2], frames_in(shape))))


def bucket_shape(name: str) -> Shape:
    return tuple(map(int, name.split("x")))


@dataclass(frozen=True, slots=True)
class Clip:
    """A stretch of a video. Its frame N is the source's frame that is nearest to `start + N / fps`."""

    start: float  # in seconds after the video's first frame, or half a frame before it
    frames: int
    fps: float
    source_fps: float

    @property
    def seconds(self) -> float:
        return self.frames / self.fps


def shape_in(record: Mapping[str, Any]) -> Shape:
    """Of a stored sample's main view."""
    return shape_of(record["size"], record[CLIP]["frames"] if CLIP in record else 1)


class Spec(BaseModel):
    """A validated section of a recipe."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Basis(enum.StrEnum):
    """What a version rests on."""

    ETAG = "etag"
    DIGEST = "digest"  # a hash of the content or of its listing, such as a blob of a Hub commit
    LOCAL_TIME = "local time"  # a local file's size and modification time
    COMMAND = "command"  # the text of a pipe: command, which says nothing of what it prints
    OTHER = "other"  # whatever else a server states, such as a size and a date


@dataclass(frozen=True, slots=True)
class Version:
    """What a listing says of a source, without reading it. It is false if the source cannot tell."""

    stamp: str = ""  # such as an ETag or a time. It is only ever compared.
    basis: Basis = field(default=Basis.OTHER, compare=False)
    size: int | None = None  # of a file, in bytes

    @property
    def text(self) -> str:
        """As receipts store it and errors show it."""
        return ", ".join(filter(None, ["" if self.size is None else f"{self.size} bytes", self.stamp]))

    def __bool__(self) -> bool:
        return bool(self.text)

    @property
    def is_unique(self) -> bool:
        """Whether two sources with this version are the same, whatever their names."""
        return self.basis in (Basis.ETAG, Basis.DIGEST, Basis.COMMAND)


UNKNOWN_CONTENT = "unknown"  # in place of a digest, once a view has been added whose files it does not cover


@dataclass(frozen=True, slots=True)
class Content:
    """What a unit's source gave when it was read. See sources/content.py."""

    digest: str
    opened: str  # which of its files the digest covers, packed
    pictures: tuple[str, ...]  # the digests of its first few, by which its source is known in another place
    reach: int  # how many samples had been read by the last of those
    found: str = ""  # the paths that a joined table named, by sample and packed


@dataclass(frozen=True, slots=True)
class Unit:
    """The piece of a source that one worker reads, and that is committed whole or not at all."""

    kind: str
    source: str  # free of credentials: it is stored and shown
    version: Version = Version()
    span: tuple[int, int] | None = None  # the slice of the source, in its own measure, when it was first planned
    estimate: int = 0  # a guess at the number of samples
    index: int = -1
    # How to open it, of its Source's `access_type`. This may hold credentials, so it is never stored.
    access: Any = field(default=None, compare=False, repr=False)
    # In a sorted source: the name at which it begins, which holds when files come and go before it.
    first: str = field(default="", compare=False)
    # What its KEYs are made from. plan/merging.py settles both.
    namesake: int = field(default=0, compare=False)  # tells apart the sources of one base name
    is_keyed_by_place: bool = field(default=False, compare=False)  # see dataset/migrations/places.py

    @property
    def label(self) -> str:
        if self.span:
            return f"{self.source}[{self.span[0]}:{self.span[1]}]"
        return self.source


@dataclass(frozen=True, slots=True)
class Earlier:
    """What a prepared dataset says of a sample that gets new columns."""

    tag: str  # its KEY among the new columns, until they are joined in
    record: Mapping[str, Any]  # its JSON member
    fields: Mapping[str, Any]  # wdsprep's own, as a condition sees them
    drawn_for: str  # the KEY that its crop and its noise follow from
    crops: Mapping[str, bytes]  # by view: the kept images that stand in for its picture
    finding: Any = None  # how well the picture that it comes with fits it, as JSON
    home: str = ""  # the shard that it lies in

    @property
    def original_size(self) -> Size:
        return self.record["width"], self.record["height"]


@dataclass(slots=True)
class Account:
    """What became of the files of folders and archives."""

    samples: int = 0
    used: Counter[str] = field(default_factory=Counter)  # by what they are
    left_over: int = 0
    examples: list[str] = field(default_factory=list)  # of those
    warnings: list[str] = field(default_factory=list)
    unread: str = ""  # for an error: what may hold the captions, if none are found

    def add(self, other: "Account") -> None:
        self.samples += other.samples
        self.used += other.used
        self.left_over += other.left_over
        self.examples = (self.examples + other.examples)[:3]
        self.warnings, self.unread = self.warnings or other.warnings, self.unread or other.unread

    def describe(self) -> str:
        used = ", ".join(counted(count, noun) for noun, count in self.used.items())
        left = (
            f"{self.left_over:,} left over, such as {', '.join(self.examples)}" if self.left_over else "none left over"
        )
        return f"{counted(self.samples, 'sample')} from {used or 'no file'}; {left}"


class SampleFile:
    """One of a sample's files. Nothing is read until a method is called, and each may raise Rejected.

    This class is for pictures, which are read whole. sources/streamed.py has the one for videos, which are not.
    """

    __slots__ = ("_read",)
    is_streamed = False
    name = ""  # only a video has one

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read

    @classmethod
    def of(cls, data: bytes) -> "SampleFile":
        return _HeldFile(lambda: data)

    def read(self) -> bytes:
        return self._read()

    def open(self) -> BinaryIO:
        """Seekable, and independent of any other opening. The caller closes it."""
        return io.BytesIO(self.read())

    def sha256(self) -> str:
        return hashlib.sha256(self.read()).hexdigest()

    def xxh3(self) -> int:
        """A much quicker digest, of 128 bits, for noticing changes."""
        return xxhash.xxh3_128_intdigest(self.read())

    def held(self) -> "SampleFile":
        """The same file, which is fetched and hashed once however often it is used."""
        return _HeldFile(self._read)


class _HeldFile(SampleFile):
    __slots__ = ("_data", "_sha256")

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read, self._sha256 = read, ""
        self._data: bytes | None = None

    def read(self) -> bytes:
        if self._data is None:
            self._data = self._read()
        return self._data

    def sha256(self) -> str:
        self._sha256 = self._sha256 or super().sha256()
        return self._sha256

    def held(self) -> SampleFile:
        return self


@dataclass(frozen=True, kw_only=True)
class Sample:
    key: str
    # By name. A file is read only if the sample passes the filters that need no image.
    images: Mapping[str, SampleFile] = field(default_factory=dict)
    captions: Sequence[str] = ()
    label: int | str | None = None  # a number, or the name of a class
    url: str = ""
    meta: str = "{}"  # the source's own metadata, as JSON text
    fields: Mapping[str, Any] = field(default_factory=dict)  # the same, parsed
    earlier: Earlier | None = None
    progress: float = 0.0  # how much of the unit has been read
    others: Collection[str] = ()  # the suffixes of the files beside the image, for error messages
    occurrences: int = 0  # how many samples of this name the earlier units of its source have
    repeats: int = 1  # how often an epoch of training should show it
    numbered: bool = False  # the key is only a row's number
    earlier_keys: Sequence[str] = ()  # what else it is or was called, which a join also looks for
    joined: Mapping[str, Any] = field(default_factory=dict)  # the joined table's cells that its captions are made of
    further_rows: Sequence["Sample"] = ()  # itself with each other row of the joined table, if those give spans
    has_namesake: bool = False  # another folder of its source has an image of the same name
    texts: Mapping[str, str] = field(default_factory=dict)  # the files beside it that a reference names, by suffix
    origins: Mapping[str, str] = field(default_factory=dict)  # where its "captions" and "labels" come from, in words
    account: Account | None = None  # of the tar that it comes from, since only a worker sees that
    # Opens the picture at a path that a joined table gives. None if there is no such file.
    find: Callable[[str], SampleFile | None] | None = None
    original_size: Size | None = None  # if its image was resized when it was downloaded
    stretch: tuple[float, float | None] = WHOLE_VIDEO  # of its video, in seconds: where its clips may lie

    def replace(self, **changes: Any) -> "Sample":
        """Each sample passes through this several times, and `dataclasses.replace` takes ten times as long."""
        changed = object.__new__(Sample)
        vars(changed).update(vars(self), **changes)
        return changed

    def refused(self, rejected: Rejected) -> "Sample":
        """It will be skipped when its file is needed. That spares the other spans of its video."""
        return self.replace(images={**self.images, MAIN: refusing(rejected.reason, rejected.detail)})

    def caption(self, number: int = 0) -> str:
        """Empty if the sample has no such caption."""
        return self.captions[number] if number < len(self.captions) else ""


def sharing_progress(samples: Sequence[Sample], begun: float) -> Sequence[Sample]:
    """For those of one row, which all have its progress. A unit may be one video that gives hours of work."""
    if len(samples) < 2:
        return samples
    step = (samples[0].progress - begun) / len(samples)
    return [sample.replace(progress=begun + step * number) for number, sample in enumerate(samples, 1)]


def refusing(reason: str, detail: str) -> SampleFile:
    """Stands among a sample's images for a file that cannot be had, so that only a sample that needs it is skipped."""

    def read() -> bytes:
        raise Rejected(reason, detail)

    return SampleFile(read)


@dataclass(frozen=True, slots=True)
class Skip:
    key: str
    reason: str
    detail: str = ""
    more: Mapping[str, Any] = field(default_factory=dict)  # further fields for its line in the list of skips
    footage: float = 0.0  # the seconds of video that it stands for, unless a clip of them has counted them

    @classmethod
    def of(cls, sample: "Sample | Skip", rejected: Rejected) -> "Skip":
        earlier = sample.earlier if isinstance(sample, Sample) else None
        more = {"tag": earlier.tag, "finding": earlier.finding} if earlier else {}
        return cls(sample.key, rejected.reason, rejected.detail, more)


@dataclass(frozen=True, slots=True)
class Task:
    unit: Unit
    cap: int | None = None  # stop after this many kept samples
    staged: bool = False  # whether it may turn out to lie past the limit
    failed_before: bool = False  # its source has itself failed in an earlier run
    was_given_up: bool = False  # and was accepted as damaged then, so it may be again with no flag
    thorough: bool = True  # read past the cap if the rest may change what came before
    careful: bool = False  # handle one sample at a time, since a worker was lost on this unit
    culprits: Mapping[int, tuple[str, str]] = field(default_factory=dict)  # to skip, by position: reason and detail


@dataclass(frozen=True, slots=True)
class Begin:
    """A worker starts a unit, or starts it over."""

    unit: int


@dataclass(frozen=True, slots=True)
class Part:
    """A batch comes in parts if its samples differ in which of their members are reused. Most have only one."""

    positions: Sequence[tuple[int, int]] = ()  # each sample's row in its unit and clip in that row: the order to store
    spared: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by encoder: the captions that it skips
    is_continued: bool = False

    def spares(self, encoder: str, caption: int = 0) -> bool:
        return caption in self.spared.get(encoder, ())


@dataclass(frozen=True, slots=True)
class Batch:
    """Samples of one unit and one shape, on their way from a worker to the device."""

    unit: int
    size: Shape = (0, 0)  # of the main view
    keys: list[str] = field(default_factory=list)  # may be empty: then it only carries skips
    members: dict[str, list[bytes]] = field(default_factory=dict)  # those that the worker could finish itself
    tensors: dict[str, Any] = field(default_factory=dict)  # the device's inputs, each with the batch axis first
    skips: list[Skip] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=dict)  # counts that are worth knowing, such as of cut captions
    progress: float = 0.0
    part: Part = Part()


@dataclass
class Sightings:
    """What the samples of a unit had, whether or not they were kept."""

    captions: bool = False
    labels: bool = False
    names: dict[str, None] = field(default_factory=dict)  # of files and fields, until there is a caption
    origins: dict[str, str] = field(default_factory=dict)
    account: Account | None = None  # of the first tar

    def note(self, sample: Sample) -> None:
        self.account = self.account or sample.account
        self.captions |= bool(sample.captions or (sample.account and sample.account.used["caption file"]))
        self.labels |= sample.label is not None
        if len(self.origins) < 2:
            self.origins = {**sample.origins, **self.origins}
        if not (self.captions and self.names) and len(self.names) < 20:
            self.names |= dict.fromkeys([*(f".{suffix}" for suffix in sample.others), *sample.fields])

    def add(self, other: "Sightings") -> None:
        self.captions |= other.captions
        self.labels |= other.labels
        self.names |= other.names
        self.account = self.account or other.account
        self.origins = other.origins | self.origins


@dataclass(frozen=True, slots=True)
class Failure:
    blame: Blame
    error: str


@dataclass(frozen=True, slots=True)
class End:
    unit: int
    read: int = 0
    partial: bool = False
    damage: str = ""
    failure: Failure | None = None
    ends_job: bool = False  # the failure is in the call or the user's own code, so every other unit would meet it too
    content: Content | None = field(default=None, compare=False)  # for its receipt
    seen: Sightings = field(default_factory=Sightings, compare=False)


Event = Begin | Batch | End  # what a worker sends


def has_samples(event: Event) -> bool:
    return isinstance(event, Batch) and bool(event.keys)
