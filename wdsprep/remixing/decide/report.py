"""What a remix tells of its decision."""

from collections.abc import Callable

from wdsprep.dataset.columns import Role
from wdsprep.remixing.decide.facts import main_column
from wdsprep.remixing.decide.lists import is_hash
from wdsprep.remixing.index import COPIED, COPIES, UNMATCHED, Decision
from wdsprep.remixing.setup import Setup
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.text import counted

_CAUSES = {
    "missing_field": "a field that it names is not there",
    "not_a_number": "it compares a number with text",
    "not_text": "it compares text with a number, so leave the quotes out",
}


def warn_about_lists(decision: Decision, setup: Setup, warn: Callable[[str], None], folder: str | None) -> None:
    """Warnings, so that even `--quiet` shows a takedown that has missed. `folder` has the full lists."""
    is_measured = all(main_column(x.manifest.columns.values(), Role.MEASURES) for x in setup.inputs)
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
            if not is_measured and any(map(is_hash, report.examples)):
                text += ". File hashes are stored only with --set measure=true"
            warn(text)
        if report.ambiguous:
            warn(f"{start}: {report.ambiguous:,} of {report.entries:,} entries match several samples, and apply to all")
    if decision.copies_of_listed:
        text = f"duplicates of what --drop names stay in the result ({decision.copies_of_listed:,})"
        if decision.examples_of_copies:
            text += f": {', '.join(decision.examples_of_copies)}"
        if folder:
            text += f". To remove them too, remix the result with --drop {folder}/{COPIES}"
        warn(text)


def warn_about_conditions(decision: Decision, warn: Callable[[str], None]) -> None:
    """Such samples were dropped for what may be a slip, and not for their values."""
    for reason, cause in _CAUSES.items():
        if reason in decision.dropped:
            warn(f"--where drops {counted(decision.dropped[reason], 'sample')} as {reason}: {cause}")


def unmatched_counts(decision: Decision, setup: Setup) -> dict[str, int]:
    pairs = zip(decision.lists, setup.selection.lists, strict=True)
    return {names.name: report.unmatched for report, names in pairs if report.unmatched}


def describe_decision(decision: Decision) -> list[str]:
    read, dropped = sum(dataset.samples for dataset in decision.origin.datasets), sum(decision.dropped.values())
    lines = [f"Read {read:,} samples: {read - dropped:,} kept, {dropped:,} dropped."]
    if dropped:
        lines.append(f"Dropped: {describe_counts(decision.dropped)}.")
    for side, pieces in decision.sides.items():
        shards = sum(piece.kind == COPIED for piece in pieces)
        lines.append(f"{side or 'Result'}: {counted(decision.kept(side), 'sample')} in {counted(shards, 'shard')}.")
    return lines
