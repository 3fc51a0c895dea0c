"""Makes a rank ready: encoders, a look at the data, the models, and their tuning."""

import dataclasses
import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from wdsprep.encoders.base import Rows
from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.pipeline.probe import Findings, explain_skips, probe_units
from wdsprep.pipeline.work import Work, all_columns
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.recipe.derived import Inheritance
from wdsprep.records import Batch, Column, Unit
from wdsprep.run.coordination.cluster import Cluster
from wdsprep.run.coordination.messages import Check, Placement
from wdsprep.run.device.chooser import Chooser
from wdsprep.run.device.engine import Engine
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.reference import Probe, compute_references
from wdsprep.run.device.runner import Runner
from wdsprep.run.device.tuning import Tuning, load_tuning, tuning_name
from wdsprep.run.options import Options
from wdsprep.run.planning import Draft, check_models
from wdsprep.run.rank import Rank
from wdsprep.run.reporting.console import Console
from wdsprep.sources.join import Join, index_name
from wdsprep.sources.spec import Context


def _sample_bytes(work: Work, copied: Sequence[Column]) -> int:
    """Roughly what a worker holds for one sample of a batch."""
    area = math.prod(work.recipe.image.size)
    if not copied:
        return 3 * area if work.uses_pixels else 0
    total = 0
    for column in copied:
        if column.dtype == "image":
            total += 3 * area
        else:  # an axis that varies is a latent's side, or a number of tokens
            total += np.dtype(column.dtype).itemsize * math.prod(side or math.isqrt(area) // 8 for side in column.shape)
    return total


class Startup:
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        context: Context,
        options: Options,
        console: Console,
        placement: Placement | None = None,
        is_new: bool = False,
        inheritance: Inheritance | None = None,
    ) -> None:
        """`is_new` says that the plan is not in the output folder yet, so neither is a tuning for it."""
        self.ledger, self.options, self.console = ledger, options, console
        self.is_new, self.inheritance = is_new, inheritance
        self.hardware = Hardware.detect(options, placement)
        self._threads_before = torch.get_num_threads()
        self.hardware.activate()

        self.encoders = plan.recipe.bind(plan.pins or (inheritance.pins if inheritance else {}), plan.copied)
        self.models = {encoder.name: encoder.model for encoder in self.encoders}
        if plan.models:
            check_models(ledger, plan, {name: model["revision"] for name, model in self.models.items()})
        with_weights = [encoder for encoder in self.encoders if encoder.has_weights]

        copied = inheritance.columns if inheritance else [c for c in plan.columns if c.member in plan.copied_members]
        spec = plan.recipe.join
        work = Work(
            plan.recipe,
            self.encoders,
            context,
            batch_size=1,
            classes=plan.class_numbers,
            copied=[column.member for column in copied],
            join=Join(spec, ledger.folder.local_copy(index_name(spec, plan.join))) if spec else None,
            # Beside a model on the CPU, the time that the fast resize saves is nothing.
            exact_resize=self.hardware.is_cpu and bool(with_weights),
        )
        self.tuning_name = tuning_name(self.hardware.name, self.hardware.precisions[0], options.compile)
        self._saved_tuning = None if is_new else load_tuning(ledger.folder, self.tuning_name)
        start = self._starting_tuning(work, copied)
        self.work = dataclasses.replace(work, batch_size=start.batch_size)
        self.workers = options.workers or self.hardware.workers(bool(with_weights))
        choosers = [
            Chooser(encoder, self.hardware, options, start.batch_size, start.choices.get(encoder.name), console.warn)
            for encoder in with_weights
        ]
        self.engine = Engine([Runner(chooser, console.warn) for chooser in choosers], self.hardware)
        self._probes: list[Probe] = []  # a few real inputs, to check the models on

    def _starting_tuning(self, work: Work, copied: Sequence[Column]) -> Tuning:
        tuning = self._saved_tuning
        if not tuning:
            area = math.prod(work.recipe.image.size)
            tuning = Tuning(batch_size=self.hardware.batch_size(self.encoders, area, _sample_bytes(work, copied)))
        if self.options.batch_size:
            return tuning.with_batch_size(self.options.batch_size)
        return tuning

    def probe(self, draft: Draft, units: Sequence[Unit]) -> Findings:
        """Gives a new dataset's plan its columns, or refuses data that would give nothing."""
        if draft.stored and not self.engine.runners:
            return Findings()
        probe = probe_units(units[:3] if draft.stored else units, self.work, thorough=not draft.stored)
        self._probes = [batch.tensors for batch in probe.batches]
        if draft.stored or (probe.failures and not probe.batches and not probe.hopeless):
            return probe
        if not probe.batches:
            raise UsageError(explain_skips(0, probe.skipped, probe.examples, probe.units < len(units)))
        recipe, source = draft.plan.recipe, draft.plan.recipe.source
        captions = probe.seen.captions or draft.inputs.listing.captions or bool(recipe.join and recipe.join.caption)
        labels = probe.seen.labels or draft.inputs.listing.labels
        needed = source.caption or any(not encoder.needs_pixels for encoder in self.encoders)
        if needed and not captions and not source.store_captions:
            raise UsageError(
                f"found no captions{f' in {source.caption}' if source.caption else ' for the text encoder'}; "
                f"the first samples have {', '.join(probe.seen.names) or 'only an image'}. "
                "Say where they are with --caption-col, or add them with --join"
            )
        if source.label and not labels and not source.store_labels:
            raise UsageError(f"the first samples have no label in {source.label}; check source.label")
        captions = captions if source.store_captions is None else source.store_captions
        labels = labels if source.store_labels is None else source.store_labels
        columns = all_columns(
            recipe, self.encoders, old.columns if (old := self.inheritance) else None, captions, labels
        )
        draft.plan = dataclasses.replace(draft.plan, models=(old.models if old else {}) | self.models, columns=columns)
        return probe

    def _made_up_probe(self) -> Probe:
        """For a resumed run whose first pending units give no sample. No model runs unchecked."""
        size = next(iter(self.work.recipe.image.sizes), (256, 256))
        coarse = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
        image = np.array(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))
        rows = Rows(size, ["Soft patches of colour."], [(0, 0, 0)], [image])
        tensors = {name: x for encoder in self.encoders for name, x in encoder.prepare(rows).tensors.items()}
        return tensors | ({"pixels": image[None]} if self.work.uses_pixels else {})

    def make_check(self, pending: Sequence[Unit], world: int = 1) -> Check:
        """Computes the fp32 references, which is done once for all ranks."""
        samples = sum(unit.estimate for unit in pending)
        samples = min(samples, self.work.recipe.limit or samples)
        choosers = [runner.chooser for runner in self.engine.runners]
        probes = (self._probes or [self._made_up_probe()]) if choosers else []
        references = {
            chooser.encoder.name: compute_references(chooser.encoder, self.hardware, probes)
            for chooser in choosers
            if chooser.needs_references
        }
        return Check.model_validate({"probes": probes, "references": references, "samples": samples // world})

    def preload_models(self) -> None:
        for runner in self.engine.runners:
            runner.chooser.preload()

    def load_models(self, check: Check) -> None:
        """Checks each model against its references, and races its forms."""
        for runner in self.engine.runners:
            chooser = runner.chooser
            chooser.probes, chooser.references = check.probes, check.references.get(runner.encoder.name, [])
            if chooser.needs_references and not chooser.references:  # rank 0 has another kind of device
                chooser.references = compute_references(runner.encoder, self.hardware, check.probes)
            runner.load(check.samples)

    @property
    def tuning(self) -> Tuning:
        choices = {runner.encoder.name: runner.choice for runner in self.engine.runners}
        return Tuning(batch_size=self.work.batch_size, choices=choices)

    def adopt(self, tuning: Tuning) -> None:
        """Runs the models as rank 0 does. A close race may have gone the other way here."""
        for runner in self.engine.runners:
            ours, theirs = runner.choice, tuning.choices[runner.encoder.name]
            if (ours.precision, ours.form) != (theirs.precision, theirs.form):
                runner.chooser.adopt(theirs)
                runner.load()

    def save_tuning(self) -> None:
        """Records the tuning if it has changed. One rank on each machine does, since their devices may differ."""
        if self.hardware.placement.is_first_on_host and self.tuning != self._saved_tuning:
            self._saved_tuning = self.tuning
            self.ledger.folder.write(self.tuning_name, self.tuning.model_dump_json().encode())

    def store_empty_caption(self) -> None:
        """Each text column's value for "", which classifier-free guidance needs."""
        texts = [encoder.prepare(Rows((0, 0), [""], [])) for encoder in self.encoders if not encoder.needs_pixels]
        copied = self.inheritance.empty_caption() if self.inheritance else {}
        if not (texts or copied) or self.ledger.folder.exists(layout.EMPTY_CAPTION):
            return
        tensors = {name: tensor for text in texts for name, tensor in text.tensors.items()}
        arrays = self.engine.encode(Batch(0, (0, 0), [""], {}, tensors, [], {}, 0))
        arrays |= {name: column for text in texts for name, column in text.arrays.items()}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **copied, **{name: column[0] for name, column in arrays.items()})
        self.ledger.folder.create(layout.EMPTY_CAPTION, buffer.getvalue())

    def work_for(self, plan: Plan) -> Work:
        return dataclasses.replace(
            self.work, captions=plan.stores("txt"), labels=plan.stores("cls"), classes=plan.class_numbers
        )

    def rank(self, plan: Plan, cluster: Cluster) -> Rank:
        """Once the plan is frozen."""
        if self.hardware.placement.is_first_on_host:
            self.ledger.folder.sweep()
        self.save_tuning()
        return Rank(cluster, plan, self.ledger, self.work_for(plan), self.engine, self.workers, self.console.warn)

    def close(self) -> None:
        torch.set_num_threads(self._threads_before)
