"""The pass of `encode`, as every rank runs it."""

import contextlib
from typing import Any

from wdsprep.encoders import checkpoint
from wdsprep.jobs.passes import Pass, UnitQueue
from wdsprep.jobs.ranks.messages import Message
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.records import Task
from wdsprep.run.coordination.messages import Check, ImportLibraries, Introduce, Load, Start
from wdsprep.run.coordination.posting import post_task, posted_task
from wdsprep.run.device.placement import device_for, take_inventory
from wdsprep.run.rank import Rank
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup, start_rank
from wdsprep.sources.base import source_of


def _import_model_libraries(recipe: Recipe) -> None:
    """This takes seconds, which rank 0 is spending on the same imports and on its look at the data."""
    sections = {entry.path.partition(".")[0] for entry in recipe.encoder_entries() if not entry.spec.plugin}
    if "vae" in sections:
        from diffusers import AutoencoderKL  # noqa: F401
    if sections & {"prompt", "text", "vision", "scorers"}:
        from transformers import PreTrainedModel  # noqa: F401


class EncodePass(Pass[Task]):
    orders = Introduce, ImportLibraries, Load, Check, Start
    _setup: Setup
    rank: Rank

    def __init__(self, recipe: Recipe, site: Site) -> None:
        super().__init__()
        self.recipe, self.site = recipe, site
        self._exits = contextlib.ExitStack()

    def start(self, setup: Setup, plan: Plan) -> None:
        """Once the plan is frozen and the models are loaded."""
        self.rank = Rank(setup, plan, self.tally)

    def work(self, units: UnitQueue[Task]) -> None:
        self.rank.run(units)

    def as_json(self, unit: Task) -> Any:
        return post_task(unit)

    def from_json(self, data: Any) -> Task:
        return posted_task(data)

    def obey(self, order: Message, rank: int) -> Message | None:
        match order:
            case Introduce():
                return take_inventory(device_for(self.recipe, self.site.options))
            case ImportLibraries():
                _import_model_libraries(self.recipe)
            case Load():
                self.close()  # the models of an earlier round of this pass
                checkpoint.file_digests.update(order.file_digests)
                plan, placement = Plan.from_json(order.plan), order.placements[rank]
                setup = self._exits.enter_context(start_rank(plan, self.site, placement, order.is_new))
                self._setup = setup.reusing(order.stocks)
                self._setup.models.defer(order.deferred)
                self._setup.models.preload()
            case Check():
                self._setup.models.load(order)
            case Start():
                self._start_as_ordered(order)
        return None

    def _start_as_ordered(self, order: Start) -> None:
        if order.tuning_name == self._setup.record.name:
            self._setup.models.adopt(order.tuning)
        plan = Plan.from_json(order.plan)
        self.site.ledger.follow(plan.generation)
        self.start(self._setup, plan)
        for kind in order.kinds:
            source_of(kind)  # imports its libraries before the workers are forked

    def close(self) -> None:
        self._exits.close()
