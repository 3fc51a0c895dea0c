"""The closing words of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.run.options import Result
from wdsprep.run.reporting.progress import Totals
from wdsprep.text import counted, human_bytes, human_time

_PACE = {
    "device": "The device set the pace",
    "workers": "The workers set the pace: more --workers, more units or a faster source would help",
    "writer": "The writer set the pace: a faster disk would help",
}
_WRITER_LACKS_CORES = "The writer set the pace, by hashing and not by waiting for the disk: more cores would help"
_NOTES = {
    "unstored_captions": "had a caption that is not stored, because the first samples had none; "
    "to keep them, encode into a new folder with --set source.store_captions=true",
    "unstored_labels": "had a label that is not stored, because the first samples had none; "
    "to keep them, encode into a new folder with --set source.store_labels=true",
    "empty_captions": "have an empty caption",
    "missing_labels": "have no label, and -1 in its place",
}


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {reason}" for reason, n in sorted(counts.items(), key=lambda item: -item[1]))


def _note(name: str, count: int) -> str:
    encoder, _, what = name.rpartition("_")
    generic = {"cut": f"had their caption cut for {encoder}", "widened": f"needed a wider type in {encoder}"}
    return f"{count:,} samples {_NOTES.get(name) or generic.get(what, name)}."


def describe_column(name: str, dtype: str, shape: Sequence[int | None]) -> str:
    return f"  {name:<22}{dtype:<9}{' x '.join('?' if side is None else str(side) for side in shape)}".rstrip()


def describe_size(summary: Mapping[str, Any]) -> str:
    return f"{counted(summary['samples'], 'sample')} in {counted(len(summary['shards']), 'shard')}"


def describe_notes(summary: Mapping[str, Any]) -> list[str]:
    lines = [_note(name, count) for name, count in summary["notes"].items()]
    lines += [summary["demonstration"]] if "demonstration" in summary else []
    return lines + [f"Accepted as damaged: {x['source']}: {x['error']}" for x in summary["damaged"][:10]]


def describe_run(totals: Totals, world: int, runtime: str, elapsed: float) -> list[str]:
    busy = sum(totals.seconds.values())
    if not (busy and totals.written):
        return []
    shares = ", ".join(f"{name} {totals.seconds[name] / busy:.0%}" for name in _PACE)
    slowest = max(_PACE, key=totals.seconds.__getitem__)
    pace = _PACE[slowest]
    if slowest == "writer" and totals.writer_seconds["cpu"] > totals.writer_seconds["disk"]:
        pace = _WRITER_LACKS_CORES
    return [
        f"This run: {totals.written:,} samples in {human_time(elapsed)}, "
        f"{totals.written * world / busy:,.1f} images/s once started, on {world} x {runtime}.",
        f"{pace} ({shares}).",
    ]


def describe_dataset(summary: Mapping[str, Any], result: Result, url: str, missing: int) -> list[str]:
    size = human_bytes(sum(shard["bytes"] for shard in summary["shards"]))
    state = "Complete" if result.shards else "This part is complete" if result.complete else "Incomplete"
    lines = [f"{state}: {describe_size(summary)} ({size})."]
    if result.skipped:
        lines.append(f"Skipped: {describe_counts(result.skipped)}. Each is listed in {url}/.wdsprep/skipped.")
    if summary["recipe"]["join"] and summary["read"]:
        matched = summary["read"] - result.skipped.get("not_in_join", 0)
        lines.append(f"The join matched {matched:,} of {summary['read']:,} samples ({matched / summary['read']:.1%}).")
    lines += describe_notes(summary)
    if result.shards:
        lines.append(f"Shards: {result.shards}")
        lines.append(f"Read them with: webdataset.WebDataset({result.shards!r}, shardshuffle=100).decode()")
    elif result.complete:
        lines.append("The part that finishes last writes the manifest.")
    return lines + ([] if result.complete else describe_failures(result.failures, missing))


def describe_failures(failures: Mapping[str, str], missing: int) -> list[str]:
    lines = [f"Failed: {source}: {error}" for source, error in list(failures.items())[:10]]
    lines += [f"... and {len(failures) - 10:,} more."] if len(failures) > 10 else []
    advice = " If a source is beyond repair, add --accept-damaged." if failures else ""
    return [*lines, f"Units left to do: {missing:,}. Run the same command again to go on.{advice}"]
