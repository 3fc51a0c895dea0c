"""What a remix tells of its decision."""

from collections.abc import Callable

from wdsprep.remixing.decide.lists import is_hash
from wdsprep.remixing.index import DROPPED, UNMATCHED, Decision
from wdsprep.remixing.setup import HOW_TO_MEASURE, RemixSetup
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.text import counted

_CAUSES = {
    "missing_field": "a field that it names is not there",
    "not_a_number": "it compares a number with text",
    "not_text": "it compares text with a number, so leave the quotes out",
}


def _unproved(decision: Decision) -> str:
    return f"The file's hash is not stored for {counted(decision.unproved, 'sample')}; {HOW_TO_MEASURE}"


def warn_about_pictures(decision: Decision, setup: RemixSetup, warn: Callable[[str], None]) -> None:
    if decision.unproved and setup.request.split:
        warn(f"a picture that has two names may be on two sides. {_unproved(decision)}")
    if decision.unproved and setup.request.drop:
        warn(f"a copy of a listed picture may stay under another name. {_unproved(decision)}")


def warn_about_lists(decision: Decision, setup: RemixSetup, warn: Callable[[str], None], folder: str | None) -> None:
    """Warnings, so that even `--quiet` shows a takedown that has missed. `folder` has the full lists."""
    for report, names in zip(decision.lists, setup.selection.lists, strict=True):
        start = f"{names.flag} {names.name}"
        if not report.entries:
            warn(f"{start} has no entries")
        if report.unmatched:
            text = f"{start}: {report.unmatched:,} of {report.entries:,} entries match no sample"
            if report.examples:
                text += f": {', '.join(report.examples)}"
            if folder and report.unmatched > len(report.examples):
                text += f". All are in {folder}/{UNMATCHED}"
            if decision.unproved and any(map(is_hash, report.examples)):
                text += f". {_unproved(decision)}"
            warn(text)
        if report.ambiguous:
            warn(f"{start}: {report.ambiguous:,} of {report.entries:,} entries match several samples, and apply to all")


def warn_about_conditions(decision: Decision, warn: Callable[[str], None]) -> None:
    """Such samples were dropped for what may be a slip, and not for their values."""
    for reason, cause in _CAUSES.items():
        if reason in decision.dropped:
            warn(f"--where drops {counted(decision.dropped[reason], 'sample')} as {reason}: {cause}")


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
