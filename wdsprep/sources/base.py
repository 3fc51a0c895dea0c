"""What a kind of source must do, what it is given, and what it gives back."""

import contextlib
import dataclasses
import enum
import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from wdsprep.dataset.takedowns import Takedowns
from wdsprep.errors import Blame, NotDamage, Rejected, Unreachable, blame_for, describe
from wdsprep.limits import Limits, exceeds
from wdsprep.media.images.spec import ImageSpec
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import Account, Sample, Skip, Task, Unit
from wdsprep.sources import names
from wdsprep.sources.kinds import KINDS
from wdsprep.sources.references import Pattern, picture_pattern
from wdsprep.sources.spec import SourceSpec
from wdsprep.storage.files import File

Access = TypeVar("Access")


class Damage(enum.IntEnum):
    """How much of a source's trouble a run puts up with. All but the first need `--accept-damaged`."""

    REFUSED = 0
    ACCEPTED_IF_LASTING = 1  # one bad hour of a network or a disk is not enough
    ACCEPTED = 2  # the source itself has already failed in an earlier run
    OVERLOOKED = 3  # in a look at a few samples, where nothing is given up for good


def _never(sample: Sample) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class Context:
    spec: SourceSpec
    limits: Limits
    out: str = ""  # the job's output, which is never read as input
    raw: str = ""  # where downloads are kept
    damage: Damage = Damage.REFUSED
    updating: bool = False  # a finished unit that has changed is encoded again
    is_wanted: Callable[[Sample], bool] = bool  # lets a source spare the download of a sample that will be skipped
    seems_incomplete: Callable[[Sample], bool] = _never  # lets a stream tell early that its samples are scattered
    view_files: tuple[str, ...] = ()  # the `file` of each view that has one
    colors: ImageSpec = field(default_factory=ImageSpec)  # for a source that must itself decode an image
    is_joined: bool = False
    asks: bool = True  # it stops where the input is ambiguous. Looking for a known picture again needs no answer.
    seeks_controls: bool = False  # so it also stops at pictures that would only be left over
    missing: str | None = None  # `keep` or `drop`: what becomes of the samples of a source that is gone
    wants_only_the_start: bool = False  # so a source need not index itself before it gives a sample
    may_download: bool = True
    takedowns: Takedowns = Takedowns()  # the samples that `drop --list` has taken out of the dataset
    video: VideoSpec | None = None  # with it, videos count wherever pictures do
    expects_no_videos: bool = False  # a video model is kept to stills only because none was found, so one is refused
    seeks_videos: bool = False  # so it also stops at an animated picture
    joined_captions: tuple[str, ...] = ()  # the joined table's columns that replace the captions

    @property
    def takes_videos(self) -> bool:
        return self.video is not None

    def is_video(self, path: str) -> bool:
        return self.video is not None and names.has_video_suffix(path)

    def is_media(self, path: str) -> bool:
        return names.is_image(path) or self.is_video(path)

    def pattern(self, reference: str | None) -> Pattern | None:
        return picture_pattern(reference, self.video is not None)

    def ignores(self, path: str) -> bool:
        return self.spec.ignores(path, self.takes_videos)

    def for_task(self, task: Task) -> "Context":
        if task.was_given_up or (task.failed_before and self.damage is Damage.ACCEPTED_IF_LASTING):
            return dataclasses.replace(self, damage=Damage.ACCEPTED)
        return self

    def with_spec(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, spec=self.spec.model_copy(update=changes))

    def check_size(self, name: str, size: int) -> None:
        if size > self.limits.member_bytes:
            raise Rejected("too_large", exceeds(f"{name} ({size:,} bytes)", self.limits, "member_bytes"))

    @contextlib.contextmanager
    def opening(self, name: str) -> Iterator[None]:
        """Around the reading of one of a folder's files."""
        try:
            yield
        except (FileNotFoundError, PermissionError) as error:
            raise self.cannot_open(name, error) from None

    def cannot_open(self, name: str, error: FileNotFoundError | PermissionError) -> Exception:
        if isinstance(error, FileNotFoundError):
            return NotDamage(f"{name} was moved or deleted while the job was running")
        return Rejected("damaged", describe(error)) if self.damage else error  # one file must not cost its whole unit

    def accepts(self, error: Exception) -> bool:
        """Whether the rest of a unit is given up for this error."""
        if blame_for(error) is not Blame.SOURCE:
            return False
        may_pass = isinstance(error, Unreachable | OSError)
        return self.damage >= (Damage.ACCEPTED if may_pass else Damage.ACCEPTED_IF_LASTING)


@dataclass(frozen=True, slots=True)
class Tree:
    """The files under a folder, by relative name. Local ones are only looked at when they are needed."""

    root: File
    files: Mapping[str, File | None]
    table: str = ""  # the one among them that the user has named in the folder's place

    @property
    def name(self) -> str:
        return f"{self.root.name}/{self.table}" if self.table else self.root.name

    def file(self, name: str) -> File:
        return self.files.get(name) or File.local(f"{self.root.location}/{name}")


@dataclass(slots=True)
class Listing:
    """What the sources of one call hold."""

    warn: Callable[[str], None]
    planned: Mapping[str, Sequence[Unit]] = field(default_factory=dict)  # by source, from an earlier run
    planned_classes: Sequence[str] = ()
    planned_class_sources: Collection[str] = ()
    new_view_files: Sequence[str] = ()  # of views that a prepared dataset gains, which its units' versions lack
    class_sources: list[str] = field(default_factory=list)  # those whose folders are classes
    named: Collection[str] = ()  # the sources of this call
    rows: int | None = None  # how many more rows of URL lists are wanted
    units: list[Unit] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    numbered: bool = False  # whether a source gives its classes an order; else they are sorted
    captions: bool = False  # known to be there, without reading a sample
    labels: bool = False
    origins: dict[str, str] = field(default_factory=dict)  # where "captions" and "labels" come from, in words
    account: Account = field(default_factory=Account)
    beside: Sequence[File] = ()  # the tables that lie beside the archive that is being listed

    def was_a_class(self, folder: str, source: str) -> bool:
        """Whether the plan has it as one. Then it stays one, even if it is the only folder that its source has left."""
        return folder in self.planned_classes and (source in self.planned_class_sources or source not in self.planned)


class Source(ABC, Generic[Access]):
    """One kind of input. Its `access_type` is a dataclass that holds all that a worker needs to open a unit."""

    access_type: type[Access]
    is_opened_to_list = True  # otherwise listing is quick, and cannot tell whether there are captions
    may_be_scattered = False  # a sample's caption may come long after its image
    is_downloaded = False  # whole, by `fetch`, before a sample is read
    takes_rows = False  # `--rows` applies to it

    @abstractmethod
    def list_units(self, found: Any, context: Context, listing: Listing) -> str | None:
        """Once per job: adds the units of a File, or of a folder's Tree, to `listing`.

        If its content shows that the file is of another kind, it adds nothing and returns that kind.
        """

    @abstractmethod
    def read(self, unit: Unit, access: Access, context: Context) -> Iterator[Sample | Skip]:
        """In a worker: yields a Sample or a Skip for all that the unit holds."""

    def read_again(self, unit: Unit, access: Access, context: Context) -> Iterator[Sample | Skip]:
        """The slower way, after `read` has raised ReadAgain."""
        return self.read(unit, access, context)

    def file_of(self, access: Access) -> File | None:
        """The file that a unit is read from, if it is one. It must be unchanged when the reading is over."""
        return None

    def holds_its_pictures(self, access: Access) -> bool:
        """Whether they lie in the source, or in files beside it. Then a unit can be read again to see if it changed."""
        return self.file_of(access) is not None and not self.is_downloaded

    def is_local(self, access: Access) -> bool:
        file = self.file_of(access)
        return bool(file and file.is_local)

    def fetch(self, unit: Unit, access: Access, context: Context) -> object:
        """If `is_downloaded`: a worker calls this in the background for its next unit."""
        return None


@functools.cache
def source_of(kind: str) -> Source[Any]:
    module, name = KINDS[kind].source.split(":")
    return getattr(importlib.import_module(module), name)()


class Void(Source[None]):
    """A unit that holds nothing."""

    access_type = type(None)

    def list_units(self, found: Any, context: Context, listing: Listing) -> None:
        """Only a later run's plan makes a unit void."""

    def read(self, unit: Unit, access: None, context: Context) -> Iterator[Sample | Skip]:
        return iter(())
