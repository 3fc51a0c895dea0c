"""A job: the ranks that run one command, from their meeting to the result that all of them return."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from wdsprep.errors import AlreadyReported, Blame, OutputError, Overtaken, SourceError, UsageError, describe
from wdsprep.jobs.console import Console
from wdsprep.jobs.follower import Follower
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.outcome import Result, describe_failures, errors_of
from wdsprep.jobs.passes import Pass
from wdsprep.jobs.ranks.cluster import Cluster, Ranks, join_cluster
from wdsprep.jobs.ranks.messages import Finish
from wdsprep.jobs.ranks.store import LeaderLost, rank_timeout
from wdsprep.records import Failure
from wdsprep.storage.liveness import stall_timeout
from wdsprep.storage.output.copies import release_local_copies
from wdsprep.storage.retry import network_timeout

Lead = Callable[[Leader], Result]


def run_job(lead: Lead, passes: Callable[[], Sequence[Pass[Any]]], console: Console, out: str) -> Result:
    """Every rank calls this. Rank 0 runs `lead`, and the others work on those of their `passes` that it runs.

    `out` is the address of what the job writes.
    """
    check_timeouts()
    try:
        with contextlib.closing(join_cluster(console.warn)) as cluster:
            if isinstance(cluster, Ranks) and cluster.rank:
                return Follower(cluster, passes(), console, out).follow()
            return _lead_to_the_end(lead, Leader(cluster, console, out), cluster)
    except LeaderLost as lost:
        console.warn(f"{lost}; run the same command again to go on")
        return Result(complete=False)
    finally:
        release_local_copies()


def check_timeouts() -> None:
    """A wrong one in the environment is an error now, and not in some thread later."""
    for read_setting in (stall_timeout, network_timeout, rank_timeout):
        read_setting()


def _lead_to_the_end(lead: Lead, leader: Leader, cluster: Cluster) -> Result:
    """torchrun kills all ranks when one fails, so none learns the outcome before it is printed."""
    try:
        result = lead(leader)
    except OutputError as error:
        result = _stopped_by(error, leader)
    except (UsageError, SourceError, OSError) as error:
        if cluster.world == 1 and not isinstance(error, SourceError):
            raise
        leader.console.error(describe(error))
        if isinstance(error, UsageError):
            _dismiss(cluster, Finish(usage_error=describe(error)))
            raise AlreadyReported(str(error)) from error
        result = Result(complete=False, failures={"planning": describe(error)})
    _dismiss(cluster, Finish(result=result))
    return result


def _stopped_by(error: OutputError, leader: Leader) -> Result:
    """The folder cannot be read, or is another job's now, so nothing can be said of the dataset."""
    leader.console.error(str(error))
    if isinstance(error, Overtaken):
        leader.console.say("What this job had finished is kept. If the other does not complete it, run that again.")
        return Result(complete=False, failures={leader.out: str(error)})
    failures = leader.failures or {leader.out: Failure(Blame.OUTPUT, str(error))}
    leader.console.say("\n".join(describe_failures(failures, None)))
    return Result(complete=False, failures=errors_of(failures))


def _dismiss(cluster: Cluster, order: Finish) -> None:
    cluster.send(order)
    cluster.collect()
