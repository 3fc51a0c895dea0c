"""The side of every rank but the first: it does what rank 0 orders."""

import contextlib

from wdsprep.encoders import checkpoint
from wdsprep.errors import AlreadyReported, Blame, OutputError, UsageError, describe
from wdsprep.jobs.ranks.cluster import Ranks
from wdsprep.jobs.ranks.messages import Check, Encode, Finish, Introduce, Load, Order, Report, Seat
from wdsprep.jobs.ranks.posting import PostedTasks
from wdsprep.jobs.ranks.store import LeaderLost
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.records import Failure
from wdsprep.run.device.placement import describe_seat, device_for
from wdsprep.run.options import Result
from wdsprep.run.rank import Rank
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup, start_rank
from wdsprep.sources.kinds import source_of


def _import_model_libraries(recipe: Recipe) -> None:
    """This takes seconds, which rank 0 is spending on the same imports and on its look at the data."""
    sections = {entry.path.partition(".")[0] for entry in recipe.encoder_entries() if not entry.spec.plugin}
    if "vae" in sections:
        from diffusers import AutoencoderKL  # noqa: F401
    if sections & {"prompt", "text", "vision"}:
        from transformers import PreTrainedModel  # noqa: F401


class Follower:
    _setup: Setup
    _rank: Rank

    def __init__(self, cluster: Ranks, recipe: Recipe, site: Site) -> None:
        self.cluster, self.recipe, self.site, self.console = cluster, recipe, site, site.console
        self._exits = contextlib.ExitStack()
        self._name = f"rank {cluster.rank}"
        self._fault: Report | None = None  # after a fault, this is the reply to every round

    def follow(self) -> Result:
        with self._exits:
            while not isinstance(order := self.cluster.receive(), Finish):
                report = self._fault or self._try(order)
                if isinstance(order, Encode):
                    self.cluster.reply(report.model_copy(update={"status": self.cluster.status()}))
        self.cluster.reply(Report(status=self.cluster.status()))
        if order.usage_error:
            raise AlreadyReported(order.usage_error)
        return order.result

    def _try(self, order: Order) -> Report:
        try:
            return self._carry_out(order) or Report()
        except LeaderLost:
            raise
        except UsageError as error:
            self._fault = Report(error=f"{self._name}: {error}")
            self.console.warn(f"{self._name}: {error}")
        except Exception as error:  # one bad device must not take the other ranks down
            blame = Blame.OUTPUT if isinstance(error, OutputError) else Blame.WORKER
            self._fault = Report(failures={self._name: Failure(blame, describe(error))})
            self.console.warn(f"{self._name}: {describe(error)}")
        return self._fault

    def _carry_out(self, order: Order) -> Report | None:
        match order:
            case Introduce():
                self.cluster.reply(self._seat())
                _import_model_libraries(self.recipe)
            case Load():
                checkpoint.file_digests.update(order.file_digests)
                plan, placement = Plan.from_json(order.plan), order.placements[self.cluster.rank]
                self._setup = self._exits.enter_context(start_rank(plan, self.site, placement, order.is_new))
                self._setup.models.preload()
            case Check():
                self._setup.models.load(order)
            case Encode():
                return self._play(order)
        return None

    def _seat(self) -> Seat:
        try:
            return describe_seat(device_for(self.recipe, self.site.options))
        except Exception as error:  # rank 0 waits for this reply
            return Seat(error=describe(error))

    def _play(self, order: Encode) -> Report:
        if order.begun:
            if order.begun.tuning_name == self._setup.record.name:
                self._setup.models.adopt(order.begun.tuning)
            plan = Plan.from_json(order.begun.plan)
            self.site.ledger.follow(plan.generation, plan.is_demonstration)
            self._rank = Rank(self.cluster, self._setup, plan)
        for kind in order.kinds:
            source_of(kind)  # imports its libraries before the workers are forked
        report = self._rank.run(PostedTasks(self.cluster, order.count))
        if report.error:
            self.console.warn(report.error)
        return report
