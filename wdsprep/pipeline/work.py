"""All that a worker needs to know."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.dataset.columns import MEASURES, Column, Role
from wdsprep.dataset.fields import fault_field
from wdsprep.encoders.base import Encoder
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.answers import Answer
from wdsprep.media.images.spec import View
from wdsprep.pipeline.stock import Stock
from wdsprep.plugins import Plugin
from wdsprep.recipe import Recipe
from wdsprep.records import MAIN, Sample, Shape, Unit, frames_in
from wdsprep.sources.base import Context
from wdsprep.sources.selection.filters import FilterSpec
from wdsprep.sources.selection.join import Join


def _one() -> int:
    return 1


def _no_answer(captioner: str, unit: Unit, sample: Sample, key: str, inputs: str) -> None:
    return None


@dataclass(frozen=True)
class Work:
    recipe: Recipe
    encoders: Sequence[Encoder]
    columns: Sequence[Column]
    context: Context
    batch_size: int
    classes: Mapping[str, int] = field(default_factory=dict)
    join: Join | None = None
    filters: Sequence[Plugin] = ()
    stocks: Sequence[Stock] = ()  # a member whose input is the same there is taken from them
    decode_threads: Callable[[], int] = _one  # asked before each batch
    exact_resize: bool = False
    keeps_the_cut: bool = False  # its samples are a prepared dataset's, whose main image is cut as before
    keeps_measures: bool = False  # and they have been measured
    keeps_encoded_captions: bool = False  # and some results for their captions are not computed again
    is_a_look: bool = False  # at a few samples, of which nothing is stored
    reads_every_view: bool = False  # also those that no column is made from
    recall: Callable[[str, Unit, Sample, str, str], Answer | None] = _no_answer  # what a captioner has answered
    asked: str = ""  # the captioner whose pass this is. Its workers only make questions.
    # Surrounds all that is done to the content of the sample at that position, so that a crash can be laid to it.
    handling: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    @functools.cached_property
    def captioners(self) -> dict[str, CaptionerSpec]:
        """Those that write a column in this job, in the order in which they do."""
        names = {encoder.name for encoder in self.encoders}
        return {name: spec for name, spec in self.recipe.captioners.items() if name in names}

    @functools.cached_property
    def conditions_on_rows(self) -> FilterSpec:
        """Those on a captioner's text must wait for it."""
        return self.recipe.filter.on([*self.captioners, *map(fault_field, self.captioners)], are_named=False)

    @functools.cached_property
    def all_views(self) -> dict[str, View]:
        return self.recipe.all_views()

    @functools.cached_property
    def measures(self) -> bool:
        """Whether the main image is measured, for a column or for a condition."""
        return self.stores(Role.MEASURES) or (self.recipe.filter.needs_measures and not self.keeps_measures)

    @functools.cached_property
    def measured_views(self) -> set[str]:
        """A condition needs only the main picture, but a search for duplicates compares them all."""
        if self.stores(Role.MEASURES):
            return set(self.recipe.file_views.pictures)
        return {MAIN} if self.measures else set()

    @functools.cached_property
    def views(self) -> list[View]:
        """Those that a column is made from. If there is none, no image is read."""
        needed = {column.view for column in self.columns if not (column.role is Role.RECORD and self.keeps_the_cut)}
        needed |= {view.name for encoder in self.encoders for view in encoder.further_views}
        needed |= self.measured_views
        if self.asked:
            needed |= {MAIN, *self.captioners[self.asked].view}
        return [view for name, view in self.recipe.all_views().items() if name in needed or self.reads_every_view]

    @functools.cached_property
    def used_views(self) -> set[str]:
        """Those whose pixels are encoded or stored."""
        return {view.name for view in self.cropped_views}

    @functools.cached_property
    def cropped_views(self) -> list[View]:
        """The same. In a video dataset, a view is here once for each way in which it is seen: whole, or one frame."""
        views = [view for view in self.views if view.spec.keep or view.store == "weights"]
        for encoder in (x for x in self.encoders if not (x.sees_whole_pictures or self.asked)):
            views += encoder.views[:1] if encoder.own_scale else encoder.views
        return list(dict.fromkeys(views))

    @functools.cached_property
    def moving_views(self) -> list[View]:
        """Those that need every frame of a clip."""
        return [view for view in self.cropped_views if view.has_time]

    def batch_size_for(self, shape: Shape) -> int:
        """Of the samples whose main view has that shape."""
        if not self.moving_views:
            return self.batch_size
        return self.moving_views[0].samples_for(self.batch_size, frames_in(shape))

    @functools.cached_property
    def multiples(self) -> list[tuple[str, str, int]]:
        """A view, what is made of it, and the number by which its sides must divide for that."""
        weights = [x for x in self.columns if x.role is Role.WEIGHTS]
        found = [(x.view or MAIN, x.name, x.settings["stride"]) for x in weights]
        return found + [(x.view.name, x.name, x.multiple) for x in self.encoders if x.view]

    @property
    def may_join_captions(self) -> bool:
        return bool(self.join and (self.join.spec.caption or self.recipe.source.caption))

    def without(self, members: frozenset[str]) -> "Work":
        """What is left to do for samples that have these members already."""
        if not members:
            return self
        columns = [column for column in self.columns if column.member not in members]
        encoders = [encoder for encoder in self.encoders if any(x.encoder == encoder.name for x in columns)]
        is_measured = self.keeps_measures or MEASURES.member in members
        return dataclasses.replace(self, columns=columns, encoders=encoders, keeps_measures=is_measured)

    def stores(self, role: Role) -> bool:
        return any(column.role is role for column in self.columns)

    def label_of(self, sample: Sample) -> int | None:
        if isinstance(sample.label, str):
            return self.classes[sample.label]
        return sample.label


def describe_sample(sample: Sample, unit: Unit) -> str:
    return f"the sample {sample.key} of {unit.source}"
