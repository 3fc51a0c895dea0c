"""What a remix tells of its decision."""

from collections.abc import Iterator, Sequence

from wdsprep.remixing.decide.doubts import SLIPS
from wdsprep.remixing.index import DROPPED, UNMATCHED, Decision, ListReport
from wdsprep.remixing.setup import RemixSetup, how_to_measure
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.text import counted


def list_warnings(reports: Sequence[ListReport], setup: RemixSetup, where_all_are: str) -> Iterator[str]:
    """`where_all_are` is a sentence for lists with more entries that match nothing than are shown."""
    for report, names in zip(reports, setup.selection.lists, strict=True):
        start = f"{names.flag} {names.name}"
        if not report.entries:
            yield f"{start} has no entries"
        if report.unmatched:
            text = f"{start}: {report.unmatched:,} of {report.entries:,} entries match no sample"
            if report.examples:
                text += f": {', '.join(report.examples)}"
            if where_all_are and report.unmatched > len(report.examples):
                text += f". {where_all_are}"
            yield text


def warnings(decision: Decision, setup: RemixSetup, folder: str | None) -> Iterator[str]:
    """Even `--quiet` shows these, so that nobody overlooks a takedown that has missed. `folder` has the full lists."""
    yield from list_warnings(decision.lists, setup, f"All are in {folder}/{UNMATCHED}" if folder else "")
    if decision.unproved:
        name, fix = setup.inputs[0].name, how_to_measure(setup.inputs[0])
        yield f"{name} stores no hashes, so the sides follow from its samples' names. If a picture has two, {fix}"
    if decision.colorless:
        yield (
            f"--dedup near drops {counted(decision.colorless, 'sample')} by measures of format 1, which have no "
            "colours. To compare those too, run `wdsprep encode DATASET --out DIR --set measure=again`, and remix DIR"
        )
    for reason, cause in SLIPS.items():
        if reason in decision.dropped:
            yield f"--where drops {counted(decision.dropped[reason], 'sample')} as {reason}: {cause}"


def unmatched_counts(decision: Decision, setup: RemixSetup) -> dict[str, int]:
    pairs = zip(decision.lists, setup.selection.lists, strict=True)
    return {names.name: report.unmatched for report, names in pairs if report.unmatched}


def describe_totals(decision: Decision) -> list[str]:
    read, dropped = sum(dataset.samples for dataset in decision.origin.datasets), sum(decision.dropped.values())
    lines = [f"Read {read:,} samples: {read - dropped:,} kept, {dropped:,} dropped."]
    if decision.copies:
        lines.append(f"Dropped as copies of what --drop names: {decision.copies:,}.")
    if gone := sum(report.gone for report in decision.lists):
        lines.append(f"Listed, and left out by an earlier step: {gone:,}.")
    if decision.new_keys:
        lines.append(f"Given a new KEY, since an earlier dataset of the merge has theirs: {decision.new_keys:,}.")
    return lines


def describe_decision(decision: Decision) -> list[str]:
    lines = describe_totals(decision)
    if decision.dropped:
        lines.append(f"Dropped: {describe_counts(decision.dropped)}.")
    for side, pieces in decision.sides.items():
        shards = sum(piece.kind != DROPPED for piece in pieces)
        lines.append(f"{side or 'Result'}: {counted(decision.kept(side), 'sample')} in {counted(shards, 'shard')}.")
    return lines
