"""Makes a rank ready: encoders, a look at the data, the models, and their tuning."""

import base64
import dataclasses
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.encoders.base import Rows
from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.format.arrays import from_npy, to_npy
from wdsprep.pipeline.probe import Probe, explain_skips, probe_units
from wdsprep.pipeline.work import Work, all_columns
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan
from wdsprep.recipe.derived import Inheritance
from wdsprep.records import Batch, Unit
from wdsprep.run.coordination.cluster import Cluster
from wdsprep.run.device.engine import Engine
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.tuning import Tuning, load_tuning, tune, tuning_name
from wdsprep.run.options import Options
from wdsprep.run.planning import Draft, check_models
from wdsprep.run.rank import Rank
from wdsprep.run.reporting.console import Console
from wdsprep.sources.join import Join, index_name
from wdsprep.sources.spec import Context


class Startup:
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        context: Context,
        options: Options,
        cluster: Cluster,
        console: Console,
        inheritance: Inheritance | None = None,
    ) -> None:
        self.ledger, self.options, self.cluster, self.console = ledger, options, cluster, console
        self.hardware = Hardware.detect(options, cluster)
        self._threads_before = torch.get_num_threads()
        self.hardware.activate()
        self.inheritance = inheritance
        self.encoders = plan.recipe.bind(plan.pins or (inheritance.pins if inheritance else {}), plan.copied)
        self.models = {encoder.name: encoder.model for encoder in self.encoders}
        if plan.models:
            check_models(ledger, plan, {name: model["revision"] for name, model in self.models.items()})
        self.engine = Engine(self.encoders, self.hardware, console.warn)
        self._tuning_name = tuning_name(self.hardware, options)
        default = self.hardware.batch_size(math.prod(plan.recipe.image.size))
        self.tuning = load_tuning(ledger.folder, self._tuning_name) or Tuning(batch_size=default)
        if options.batch_size:
            self.tuning = self.tuning.model_copy(update={"batch_size": options.batch_size})
        spec = plan.recipe.join
        self.work = Work(
            plan.recipe,
            self.encoders,
            context,
            self.tuning.batch_size,
            classes=plan.class_numbers,
            copied=[column.member for column in inheritance.columns] if inheritance else plan.copied_members,
            join=Join(spec, ledger.folder.local_copy(index_name(spec, plan.join))) if spec else None,
            # Beside a model on the CPU, the time that the fast resize saves is nothing.
            exact_resize=self.hardware.device.type == "cpu" and bool(self.engine.runners),
        )
        self.workers = options.workers or self.hardware.workers(bool(self.engine.runners))
        self.samples: list[Mapping[str, Any]] = []  # a few real inputs, to check the models on

    def probe(self, draft: Draft, units: Sequence[Unit]) -> Probe:
        """Gives a new dataset's plan its columns, or refuses data that would give nothing."""
        if draft.stored and not self.engine.runners:
            return Probe()
        probe = probe_units(units[:3] if draft.stored else units, self.work, thorough=not draft.stored)
        self.samples = [batch.tensors for batch in probe.batches]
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

    def samples_as_json(self) -> list[dict[str, str]]:
        return [{name: base64.b64encode(to_npy(x)).decode() for name, x in s.items()} for s in self.samples]

    def adopt_samples(self, samples: Sequence[Mapping[str, str]]) -> None:
        self.samples = [{name: from_npy(base64.b64decode(x)).copy() for name, x in s.items()} for s in samples]

    def load_models(self, pending: Sequence[Unit]) -> None:
        recipe = self.work.recipe
        expected = min(sum(unit.estimate for unit in pending), recipe.limit or 2**62) // self.cluster.world
        probes = [self.engine.upload(tensors) for tensors in self.samples if tensors]
        self.tuning = tune(
            self.engine, probes, self.tuning, self.options.compile, len(recipe.image.sizes) == 1, expected
        )

    def store_empty_caption(self) -> None:
        """Each text column's value for "", which classifier-free guidance needs."""
        texts = [encoder.prepare(Rows((0, 0), [""], [])) for encoder in self.encoders if not encoder.needs_pixels]
        copied = self.inheritance.empty_caption() if self.inheritance else {}
        if not (texts or copied) or self.ledger.folder.exists(layout.EMPTY_CAPTION):
            return
        tensors = {name: tensor for text in texts for name, tensor in text.tensors.items()}
        arrays, _ = self.engine.land(self.engine.launch(Batch(0, (0, 0), [""], {}, tensors, [], {}, 0)))
        arrays |= {name: column for text in texts for name, column in text.arrays.items()}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **copied, **{name: column[0] for name, column in arrays.items()})
        self.ledger.folder.create(layout.EMPTY_CAPTION, buffer.getvalue())

    def work_for(self, plan: Plan) -> Work:
        return dataclasses.replace(
            self.work, captions=plan.stores("txt"), labels=plan.stores("cls"), classes=plan.class_numbers
        )

    def rank(self, plan: Plan) -> Rank:
        """Once the plan is frozen."""
        folder = self.ledger.folder
        if self.cluster.local_rank == 0:
            folder.sweep()
            if load_tuning(folder, self._tuning_name) != self.tuning:
                folder.write(self._tuning_name, self.tuning.model_dump_json().encode())
        return Rank(self.cluster, plan, self.ledger, self.work_for(plan), self.engine, self.workers, self.console.warn)

    def close(self) -> None:
        torch.set_num_threads(self._threads_before)
