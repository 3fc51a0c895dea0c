"""The pass of one captioner, as every rank runs it."""

import contextlib
import dataclasses
import gc
import math
from typing import Any

from wdsprep.captioning.desk import Desk
from wdsprep.captioning.store import Recall, Store
from wdsprep.captioning.verdict import Verdict
from wdsprep.encoders import checkpoint
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.base import Captioner, Outage
from wdsprep.encoders.captioner.local import LocalCaptioner
from wdsprep.encoders.captioner.plugin import PluginCaptioner
from wdsprep.encoders.captioner.served import ServedCaptioner
from wdsprep.errors import Blame
from wdsprep.jobs.passes import Pass, UnitQueue
from wdsprep.jobs.ranks.messages import Message
from wdsprep.jobs.tally import Tally
from wdsprep.pipeline.dispatcher import Dispatcher
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.records import Failure, Task
from wdsprep.run.coordination.messages import Placement
from wdsprep.run.coordination.posting import post_task, posted_task
from wdsprep.run.device.hardware import DTYPES, Hardware
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup, start_rank

_QUESTIONS_IN_A_MESSAGE = 8  # for a server, which takes them one by one


class Ask(Message, frozen=True):
    """The rounds that follow are this captioner's."""

    captioner: str
    plan: dict[str, Any]  # its outline, with the models and the columns
    placements: list[Placement]
    file_digests: dict[str, str]
    strays: dict[str, str]  # see `Recall`
    is_new: bool  # the dataset


class FreeModel(Message, frozen=True):
    pass


def _precision(hardware: Hardware) -> str:
    """Several families overflow in fp16, and no check against fp32 can tell, since any rounding may change a word."""
    return "bf16" if hardware.asked == "auto" and "bf16" in hardware.precisions else hardware.precisions[0]


class CaptionPass(Pass[Task]):
    orders = Ask, FreeModel

    def __init__(self, recipe: Recipe, site: Site) -> None:
        """Only the call's own `recipe` says where the servers are."""
        super().__init__()
        self.recipe, self.site = recipe, site
        self._exits = contextlib.ExitStack()
        self._model: Captioner | None = None
        self._checked: set[str] = set()

    def start(self, setup: Setup, order: Ask) -> None:
        plan, site, name = Plan.from_json(order.plan), self.site, order.captioner
        self._name, self._spec, self._revision = name, self.recipe.captioners[name], plan.pins[name]
        self._hardware, self.tally = setup.hardware, Tally()
        self._store = Store(site.answers, plan, name)
        recall = Recall(site.answers, plan, order.strays)
        batch_size = _QUESTIONS_IN_A_MESSAGE if self._spec.served else self._batch_size
        self._work = dataclasses.replace(setup.work_for(plan), asked=name, recall=recall, batch_size=batch_size)
        sees_all = order.is_new and len(order.placements) == 1 and not site.options.part
        self._verdict = Verdict(f"captioners.{name}", plan.recipe.limits.skipped < 1, sees_all)

    @property
    def _batch_size(self) -> int:
        return self.site.options.batch_size or (32 if self._hardware.kind.needs_large_batches else 16)

    def connect(self, name: str, spec: CaptionerSpec) -> ServedCaptioner:
        """Raises UsageError if a server is not there, or does not caption."""
        served = ServedCaptioner(f"captioners.{name}", spec)
        if name not in self._checked:
            served.check()
            self._checked.add(name)
        return served

    def _load(self) -> Captioner:
        spec, device = self._spec, self._hardware.device
        if spec.served:
            return self.connect(self._name, spec)
        if spec.use:
            return PluginCaptioner(spec, device, self._batch_size)
        dtype = DTYPES[_precision(self._hardware)]
        return LocalCaptioner(f"captioners.{self._name}", spec, self._revision, device, dtype, self._batch_size)

    def _loaded(self) -> Captioner:
        """Not before the first question, since an update may find that it has all its answers."""
        if not self._model:
            self._model = self._load()
            if self._hardware.placement.is_first_on_host:
                self.site.console.note(
                    f"Captioning with {self._spec.model or self._spec.use}, on {self._model.description}"
                )
        return self._model

    def work(self, units: UnitQueue[Task]) -> None:
        claimed: dict[int, Task] = {}

        def fetch_task(number: int) -> Task:
            task = units.fetch(number)
            claimed[task.unit.index] = task
            return task

        cores = self.site.options.workers or self._hardware.workers(has_weights=not self._spec.served)
        workers = min(cores, math.ceil(units.claims.count / units.world))
        dispatcher = Dispatcher(units.claims, fetch_task, self._work, workers, cores, False, self.site.console.warn)
        desk = Desk(self._loaded, self._store, self._verdict, self.tally)
        desk.text_decides = self._work.recipe.filter.may_go_by_captions
        try:
            with dispatcher.running():
                desk.run(dispatcher, claimed, units.must_stop)
        except Outage as outage:
            self.tally.failures[f"captioners.{self._name}"] = Failure(Blame.CALL, str(outage))
            self.tally.must_stop = True

    def as_json(self, unit: Task) -> Any:
        return post_task(unit)

    def from_json(self, data: Any) -> Task:
        return posted_task(data)

    def obey(self, order: Message, rank: int) -> None:
        self.close()
        if isinstance(order, Ask):
            checkpoint.file_digests.update(order.file_digests)
            starting = start_rank(Plan.from_json(order.plan), self.site, order.placements[rank], is_new=True)
            self.start(self._exits.enter_context(starting), order)

    def close(self) -> None:
        """The next pass's models need the room."""
        if self._model:
            self._model.close()
            self._model = None
            gc.collect()
            self._hardware.free_cached_memory()
        self._exits.close()
