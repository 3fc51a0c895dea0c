"""How a job ended, for a program and for a person."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.errors import Blame
from wdsprep.records import Failure

_WHOSE = {Blame.SOURCE: "", Blame.CALL: "", Blame.WORKER: "", Blame.OUTPUT: "its output could not be written: "}
_ADVICE = {
    Blame.OUTPUT: "The job stopped because of its output, not its sources: see to the disk or the store first.",
    Blame.WORKER: "If memory ran out, lower --workers.",
    Blame.SOURCE: "If a source is beyond repair, add --accept-damaged.",
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `prepare` and `remix` return. The counts are the whole dataset's, earlier runs included."""

    complete: bool  # with `part`: that part is
    samples: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # reason to count
    failures: dict[str, str] = field(default_factory=dict)  # source to error
    shards: str = ""  # a pattern for webdataset; empty until the manifest is written
    changes: dict[str, int] = field(default_factory=dict)  # of an update: the samples added, changed and removed
    sides: dict[str, int] = field(default_factory=dict)  # of a split by `remix`: name to samples
    unmatched: dict[str, int] = field(default_factory=dict)  # a list of samples to its entries that match nothing


def of_all_sides(results: Mapping[str, Result]) -> Result:
    """From each side's own. A dataset that is not split has one side with no name."""
    if "" in results:
        return results[""]
    changes = Counter[str]()
    for result in results.values():
        changes.update(result.changes)
    return Result(
        complete=all(result.complete for result in results.values()),
        samples=sum(result.samples for result in results.values()),
        skipped=dict(sum((Counter(result.skipped) for result in results.values()), Counter[str]())),
        failures={name: error for result in results.values() for name, error in result.failures.items()},
        shards=next(iter(results.values())).shards,
        changes=dict(changes),
        sides={side: result.samples for side, result in results.items()},
    )


def errors_of(failures: Mapping[str, Failure]) -> dict[str, str]:
    return {source: failure.error for source, failure in failures.items()}


def describe_failures(
    failures: Mapping[str, Failure], missing: int | None, more_advice: Sequence[str] = ()
) -> list[str]:
    """`missing` is the number of units that are left, if it is known."""
    lines = [f"Failed: {source}: {_WHOSE[x.blame]}{x.error}" for source, x in list(failures.items())[:10]]
    if len(failures) > 10:
        lines.append(f"... and {len(failures) - 10:,} more.")
    blames = {failure.blame for failure in failures.values()}
    advice = ["Run the same command again to go on.", *(text for blame, text in _ADVICE.items() if blame in blames)]
    if missing is not None:
        advice.insert(0, f"Units left to do: {missing:,}.")
    return [*lines, " ".join([*advice, *more_advice])]
