"""Starts a rank: finds its device, binds the encoders, and works out what its workers need to know."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from wdsprep.captioning.store import Recall, stored_pins
from wdsprep.dataset.columns import MEASURES, RECORD, main_latent
from wdsprep.dataset.manifest import ModelRecord
from wdsprep.encoders.base import Encoder
from wdsprep.errors import UsageError
from wdsprep.pipeline.dispatcher import batches_in_shared_memory
from wdsprep.pipeline.stock import Stock
from wdsprep.pipeline.work import Work
from wdsprep.plan.columns import changed_settings, work_out_columns
from wdsprep.plan.plan import Plan, refusal
from wdsprep.plugins import Plugin
from wdsprep.recipe.near_misses import near_misses
from wdsprep.run.coordination.messages import Placement
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.models import Models
from wdsprep.run.device.placement import place_alone
from wdsprep.run.device.tuning import Choice, Tuning, TuningRecord
from wdsprep.run.drafting import Draft, check_models
from wdsprep.run.site import Site
from wdsprep.run.two_passes import describe_two_passes
from wdsprep.sources.selection.join import Join
from wdsprep.sources.selection.join_index import build_index, index_name

_BYTES_OF_CLIPS_FOR_A_CORE = 2**29  # that may wait for the device


@dataclass(frozen=True)
class Setup:
    """A rank that is ready, but for loading its models."""

    site: Site
    hardware: Hardware
    work: Work  # with every column that the data might call for
    models: Models
    record: TuningRecord
    workers: int

    def work_for(self, plan: Plan) -> Work:
        recall = Recall(self.site.answers, plan)
        context = dataclasses.replace(self.work.context, takedowns=self.site.takedowns(plan))
        return dataclasses.replace(
            self.work, columns=plan.columns, classes=plan.class_numbers, recall=recall, context=context
        )

    def reusing(self, stocks: Sequence[Stock]) -> "Setup":
        return dataclasses.replace(self, work=dataclasses.replace(self.work, stocks=stocks))

    def save_tuning(self) -> None:
        """One rank on each machine does, since machines may have different devices."""
        if self.hardware.placement.is_first_on_host:
            self.record.save(self.models.tuning)


def model_records(encoders: Sequence[Encoder], filters: Sequence[Plugin]) -> dict[str, ModelRecord]:
    """What a plan keeps of the code and the weights that make its columns and choose its samples."""
    records = {encoder.name: encoder.model for encoder in encoders}
    return records | {f"filter.{n}": {"model": x.use, "revision": x.digest} for n, x in enumerate(filters)}


def _sample_bytes(work: Work) -> int:
    """Roughly what a worker holds for one sample of a batch, or for one clip of the longest length."""
    frames = work.recipe.video.longest if work.recipe.video else 1
    return sum(3 * frames * math.prod(view.spec.size) for view in work.views if view.name in work.used_views)


def _usual_workers(work: Work, hardware: Hardware, has_weights: bool) -> int:
    """Each holds a few batches, and one clip can take hundreds of megabytes."""
    most = hardware.workers(has_weights)
    if not work.recipe.video:
        return most
    room = _BYTES_OF_CLIPS_FOR_A_CORE * hardware.placement.cores // max(1, work.batch_size * _sample_bytes(work))
    return max((count for count in range(1, most + 1) if batches_in_shared_memory(count) <= room), default=1)


def _check_one_vae(plan: Plan, encoders: Sequence[Encoder]) -> None:
    """A view that is added later must have the VAE of the latents that are copied."""
    copied = main_latent(plan.kept)
    for encoder in encoders:
        if copied and encoder.section == "vae" and encoder.model["revision"] != plan.pins[copied.name]:
            raise UsageError(
                f"{encoder.model['model']} has changed since the prepared dataset's latents were made, so "
                f"{encoder.name} would not go with them. Restore it, or encode from the original sources"
            )


def _check_conditions(plan: Plan) -> None:
    """Samples are chosen before any model sees them."""
    for name, path, _, _ in plan.recipe.encoder_entries():
        if path.startswith("scorers.") and name in plan.recipe.filter.named_fields and name not in plan.kept_encoders:
            raise UsageError(
                f"filter.where names {name}, which this run has yet to compute. Score first, and then choose with "
                f"`wdsprep remix --where` or the Loader's `where`. If you mean the metadata's field, write meta.{name}"
            )


def _work(plan: Plan, site: Site, hardware: Hardware, pins: Mapping[str, str]) -> Work:
    recipe = plan.recipe
    filters = [Plugin.find(use) for use in recipe.filter.use]
    for plugin in filters:
        plugin.load()  # so that a wrong name is an error at the start
    encoders = recipe.bind({**pins, **plan.pins}, without=plan.kept_encoders, begun=plan.columns)
    for encoder in encoders:
        encoder.examine(hardware.device)
    check_models(site.ledger, plan, model_records(encoders, filters))
    _check_one_vae(plan, encoders)
    if changes := changed_settings(plan.columns, encoders):
        raise refusal(site.ledger.folder, "setting of a model", changes)
    join = None
    if recipe.join:
        index = index_name(recipe.join, recipe.source, plan.join, recipe.named_fields)
        join = Join(recipe.join, recipe.source, site.ledger.folder.local_copy(index), recipe.video)
    if plan.wanted:
        site.ledger.folder.local_copy(plan.wanted)  # or each worker would download it
    return Work(
        recipe,
        encoders,
        work_out_columns(recipe, encoders, plan.kept, captions=True, labels=True),
        dataclasses.replace(
            site.context_for(recipe), takedowns=site.takedowns(plan), expects_no_videos=plan.expects_no_videos
        ),
        batch_size=1,
        classes=plan.class_numbers,
        join=join,
        filters=filters,
        keeps_the_cut=RECORD in plan.kept,
        keeps_measures=MEASURES in plan.kept,
        keeps_encoded_captions=any(column.encoder and column.caption is not None for column in plan.kept),
        # Beside a model on the CPU, the time that the fast resize saves is nothing.
        exact_resize=hardware.kind.is_slow and any(encoder.has_weights for encoder in encoders),
    )


def _first_tuning(work: Work, hardware: Hardware) -> Tuning:
    """If a text encoder needs a larger batch than suits the other models, those take it in several calls."""
    sample_bytes, sizes = _sample_bytes(work), [x.view.spec.size for x in work.encoders if x.view]
    area = max(map(math.prod, sizes or [work.recipe.image.size]))
    encoders = [encoder.of_one_caption for encoder in work.encoders]
    usual = (hardware.clips_in_a_batch if work.recipe.video else hardware.batch_size)(encoders, area, sample_bytes)
    batch_size = hardware.widened_batch_size(encoders, usual, sample_bytes)
    in_several_calls = Choice(precision="auto", call_size=usual)
    choices = {encoder.name: in_several_calls for encoder in encoders if not encoder.least_batch}
    return Tuning(batch_size=batch_size, choices=choices)


@contextlib.contextmanager
def start_rank(
    plan: Plan, site: Site, placement: Placement, is_new: bool, pins: Mapping[str, str] | None = None
) -> Iterator[Setup]:
    """`is_new` says that nothing in the output folder applies to the plan. `pins` adds to the plan's own."""
    options, hardware, threads_before = site.options, Hardware.detect(site.options, placement), torch.get_num_threads()
    try:
        hardware.activate()
        work = _work(plan, site, hardware, pins or {})
        record = TuningRecord(site.ledger.folder, hardware.name, hardware.precisions[0])
        tuning = None if is_new else record.load()
        if not tuning:
            tuning = _first_tuning(work, hardware)
        if options.batch_size:
            tuning = tuning.with_batch_size(options.batch_size)
        out = site.context.out if is_new else f"{site.context.out}-2"
        two_passes = functools.partial(describe_two_passes, plan.recipe, plan.sources, out)
        models = Models(work.encoders, hardware, options, tuning, site.console.warn, two_passes)
        work = dataclasses.replace(work, batch_size=tuning.batch_size)
        workers = options.workers or _usual_workers(work, hardware, has_weights=bool(models.engine.runners))
        yield Setup(site, hardware, work, models, record, workers)
    finally:
        torch.set_num_threads(threads_before)


def start_first_rank(
    draft: Draft, site: Site, placement: Placement | None = None
) -> contextlib.AbstractContextManager[Setup]:
    """The rank that listed the sources, which also builds the join's index. With no placement, it is alone."""
    recipe = draft.plan.recipe
    if not draft.stored:
        _check_conditions(draft.plan)
        for warning in near_misses(recipe, without=draft.plan.kept_encoders):
            site.console.warn(warning)
    if recipe.join:
        site.console.note(f"Indexing {draft.named.tables[0].name} for the join")
        tables, folder, named = draft.named.tables, site.ledger.folder, recipe.named_fields
        context = dataclasses.replace(site.context_for(recipe), spec=recipe.source)  # no reference is deferred here
        build_index(recipe.join, tables, draft.plan.join, context, folder, named)
    placement = placement or place_alone(recipe, site.options)
    return start_rank(
        draft.plan, site, placement, draft.stored is None, {**stored_pins(site.answers, draft.plan), **draft.named.pins}
    )
