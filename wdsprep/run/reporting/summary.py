"""The closing words of a run."""

import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from wdsprep.dataset import layout
from wdsprep.dataset.columns import Column
from wdsprep.dataset.corrections import CORRECTED
from wdsprep.dataset.manifest import Manifest, columns_by_tar
from wdsprep.jobs.outcome import Result, describe_failures
from wdsprep.jobs.progress import Totals
from wdsprep.records import Failure, bucket_shape, frames_in
from wdsprep.run.reporting.cut_captions import CUT, describe_cuts
from wdsprep.sources import NOT_NAMED
from wdsprep.storage.addresses import is_url
from wdsprep.text import counted, first_few, human_bytes, human_rate, human_time

_LONGEST_PATTERN = 400  # a longer one is too long to show or type
_PACE = {
    "device": "The device set the pace",
    "workers": "The workers set the pace: more --workers, more units or a faster source would help",
    "writer": "The writer set the pace: a faster disk would help",
}
_WRITER_LACKS_CORES = "The writer set the pace, by hashing and not by waiting for the disk: more cores would help"
_NOTES = {
    "empty_captions": "have an empty caption",
    CORRECTED: "have a caption that a table has corrected",
    "repeated_frames": "show some frames twice, since their video has a lower rate or a pause",
    "missing_labels": "have no label, and -1 in its place",
}
_NAME_EVERY_SOURCE = "Name every planned source, or add --update to drop those that are gone."


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {reason}" for reason, n in sorted(counts.items(), key=lambda item: -item[1]))


def _note(name: str, count: int) -> str:
    encoder, _, what = name.rpartition("_")
    generic = {"widened": f"needed a wider type in {encoder}"}
    generic["missing"] = f"lack the caption {encoder}, which is then empty"
    faults = {"empty": "was empty", "unfinished": "reached max_tokens", "looping": "looped", "refused": "was refused"}
    generic |= {fault: f"have no caption from {encoder}, since its answer {how}" for fault, how in faults.items()}
    generic["unasked"] = f"have no text from {encoder} and keep their caption, since their picture was gone or unfit"
    generic["filled"] = f"had no caption, and have the text of {encoder} as theirs"
    generic["unmasked"] = f"have no file for the mask {encoder}, so their weights are 1"
    generic["unaligned"] = f"have another aspect ratio in the view {encoder}, which is then cut on its own"
    return f"{count:,} samples {_NOTES.get(name) or generic.get(what, f'are noted as {name}')}."


def describe_shape(shape: Sequence[int | None]) -> str:
    return " x ".join(str(side or "?") for side in shape)


def describe_column(column: Column) -> str:
    return f"  {column.name:<21} {column.dtype:<9}{describe_shape(column.shape)}".rstrip()


def describe_size(manifest: Manifest) -> str:
    return f"{counted(manifest.samples, 'sample')} in {counted(len(manifest.shards), 'shard')}"


def _describe_lengths(manifest: Manifest) -> list[str]:
    if not manifest.recipe.get("video"):
        return []
    counts = Counter[int]()
    for name, count in manifest.buckets.items():
        counts[frames_in(bucket_shape(name))] += count
    lengths = (f"{count:,} of {counted(frames, 'frame')}" for frames, count in sorted(counts.items(), reverse=True))
    return [f"Lengths: {', '.join(lengths)}."]


def _describe_missing(manifest: Manifest) -> list[str]:
    by_count: dict[int, list[str]] = {}
    for name, count in manifest.missing.items():
        by_count.setdefault(count, []).append(name)
    return [
        f"{count:,} samples have no value in {first_few(names)}, so a Loader that reads that leaves them out. "
        "If their pictures are back, `wdsprep add` with no flag computes the values."
        for count, names in by_count.items()
    ]


def describe_groups(manifest: Manifest) -> str:
    """What a reader that knows nothing of the groups of columns gets, and what it misses."""
    own = ", ".join(column.name for column in columns_by_tar(manifest.columns, manifest.groups)[None])
    others = ", ".join(name for names in manifest.groups.values() for name in names)
    return (
        f"Stock webdataset gives only {own} from these shards. The rest lies in {layout.COLUMNS}/ ({others}): "
        "wdsprep.Loader reads all columns, and `wdsprep export --format webdataset` joins them into plain tars."
    )


def describe_notes(manifest: Manifest, cut_example: str = "") -> list[str]:
    lines = [_note(name, count) for name, count in manifest.notes.items() if not name.endswith(CUT)]
    lines += describe_cuts(manifest, cut_example)
    lines += [f"{count:,} samples lack the view {view}." for view, count in manifest.absent_views.items()]
    lines += _describe_missing(manifest)
    if manifest.has_repeats:
        showings = sum(sum(shard.showings_by_sizes.values()) for shard in manifest.shards)
        lines.append(f"With their repeats, an epoch of wdsprep.Loader has {counted(showings, 'sample')}.")
    if manifest.groups:
        lines.append(describe_groups(manifest))
    if manifest.demonstration:
        lines.append(manifest.demonstration)
    return lines + [f"Accepted as damaged: {x.source}: {x.error}" for x in manifest.damaged[:10]]


def warnings_of(manifest: Manifest) -> list[str]:
    """What may not have been read as its owner meant it."""
    lines = []
    for reason, what in (("not_a_number", "text with a number"), ("not_text", "a number with text")):
        if count := manifest.skipped.get(reason):
            lines.append(f"filter.where would compare {what} in {counted(count, 'sample')}, skipped as {reason}")
    return lines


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
        f"{human_rate(totals.written * world / busy)} once started, on {world} x {runtime}.",
        f"{pace} ({shares}).",
    ]


def _state(result: Result) -> str:
    if result.shards:
        return "Complete"
    return "This part is complete. All parts so far" if result.complete else "Incomplete"


def shards_pattern(url: str, manifest: Manifest) -> str:
    """The dataset's shards, as webdataset names them."""
    escaped = re.sub(r"[{}\\]", r"\\\g<0>", url)  # webdataset would expand the folder's own braces
    return f"{escaped}/{layout.shard_pattern([shard.name for shard in manifest.shards])}"


def _needs_the_loader(manifest: Manifest) -> bool:
    """webdataset cannot batch by bucket, and knows no repeats, no groups and no missing values."""
    sizes = {name for shard in manifest.shards for name in shard.showings_by_sizes}
    return manifest.has_repeats or len(sizes) > 1 or bool(manifest.groups or manifest.missing)


def describe_shards(pattern: str, url: str, needs_the_loader: bool) -> list[str]:
    """Where the shards are, and a line of Python that reads them.

    webdataset expands braces but no glob, and needs another program for each kind of store.
    """
    is_too_long = len(pattern) - len(url) > _LONGEST_PATTERN
    would_be_expanded = any(mark in url for mark in ("{", "}", "\\", "::"))
    shown, argument = pattern, repr(pattern)
    if is_too_long or would_be_expanded:
        shown = f"{url}/shard-*.tar"
        argument = f"sorted(glob.glob({glob.escape(url) + '/shard-*.tar'!r}))"
    reader = f"webdataset.WebDataset({argument}, shardshuffle=100).decode()"
    if is_url(url) or needs_the_loader:
        reader = f"wdsprep.Loader({url!r}, batch_size=1)"
    return [f"Shards: {shown}", f"Read them with: {reader}"]


def describe_dataset(
    manifest: Manifest,
    result: Result,
    url: str,
    failures: Mapping[str, Failure],
    missing: int,
    cut_example: str = "",
) -> list[str]:
    lines = [f"{_state(result)}: {describe_size(manifest)} ({human_bytes(manifest.total_bytes)})."]
    lines += _describe_lengths(manifest) if manifest.samples else []
    if result.skipped:
        verb = "Dropped" if manifest.remix else "Skipped"
        lines.append(f"{verb}: {describe_counts(result.skipped)}. Each is listed in {url}/.wdsprep/skipped.")
    if manifest.recipe["join"] and manifest.read:
        matched = manifest.read - result.skipped.get("not_in_join", 0)
        lines.append(f"The join matched {matched:,} of {manifest.read:,} samples ({matched / manifest.read:.1%}).")
    lines += describe_notes(manifest, cut_example)
    if result.shards:
        lines += describe_shards(result.shards, url, _needs_the_loader(manifest))
    elif result.complete:
        lines.append("The part that finishes last writes the manifest.")
    else:
        is_one_unnamed = any(failure.error == NOT_NAMED for failure in failures.values())
        lines += describe_failures(failures, missing, [_NAME_EVERY_SOURCE] if is_one_unnamed else [])
    return lines
