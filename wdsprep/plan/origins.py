"""Where a dataset's images came from. A dataset that is made from another hands this on, for columns added later."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset.takedowns import Takedowns
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import Unit
from wdsprep.sources.base import Context
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.trees.beginnings import without_dropped_names


@dataclass(frozen=True, slots=True)
class Reading:
    """How the original sources were read."""

    spec: dict[str, Any]  # the recipe's `source`
    view_files: Sequence[str]
    raw: str  # where their downloads are
    colors: dict[str, Any]
    is_joined: bool
    video: dict[str, Any] | None = None  # of the recipe's, what bears on reading

    def context(self, new: Context) -> Context:
        """For reading them in the same way again, with the files of any new views."""
        return dataclasses.replace(
            new,
            spec=SourceSpec.model_validate(self.spec),
            raw=self.raw,
            updating=False,
            asks=False,
            view_files=tuple(dict.fromkeys([*self.view_files, *new.view_files])),
            colors=new.colors.model_validate(self.colors),
            is_joined=self.is_joined,
            video=None if self.video is None else VideoSpec.model_validate(self.video),
            expects_no_videos=False,
        )


@dataclass(frozen=True)
class Origin:
    """One run of `encode` on images."""

    names: Sequence[str]  # of its sources, less their credentials
    reading: Reading
    units: Sequence[Unit]
    written: Mapping[int, int]  # by the index of each unit that gave samples: how many at most
    cut_short: Sequence[int]  # the units that a limit or damage ended
    keeps_keys: bool = True  # its samples still have the KEYs that it gave them, as `first_key` if not as their own

    def without_dropped_names(self, takedowns: Takedowns) -> "Origin":
        return dataclasses.replace(self, units=without_dropped_names(self.units, takedowns)) if takedowns else self

    def with_downloads_in(self, raw: str) -> "Origin":
        return dataclasses.replace(self, reading=dataclasses.replace(self.reading, raw=raw))
