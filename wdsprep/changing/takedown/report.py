"""What a takedown tells of its lists, and which lists it refuses."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from wdsprep.changing.current import Current
from wdsprep.changing.takedown.matching import Matches, Stored
from wdsprep.dataset import layout
from wdsprep.dataset.identity import IDENTITY_FIELD
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.errors import UsageError
from wdsprep.jobs.outcome import Result
from wdsprep.records import frames_in
from wdsprep.text import counted, first_few


def _left(matches: Matches) -> dict[str, int]:
    """How many samples each side keeps."""
    leaving = Counter(sample.shard.dataset.side for sample in matches.stored)
    return {side: manifest.samples - leaving[side] for side, manifest in matches.manifests.items()}


def _check_whole_videos(matches: Matches) -> None:
    """A list of a few bad clips must not cost all other clips of their videos, which nothing could bring back."""

    def video(sample: Stored) -> tuple[str, str]:
        return sample.found.line[IDENTITY_FIELD], sample.found.line["source_key"]

    listed = {video(sample) for sample in matches.stored if sample.is_listed}
    others = [x for x in matches.stored if not x.is_listed and video(x) in listed]
    if others := [x for x in others if frames_in(x.shard.reader.sizes[x.row, 0].tolist()) > 1]:
        names = first_few(sorted({name or identity for identity, name in map(video, others)}))
        raise UsageError(
            f"a takedown takes whole videos for good, and these have {counted(len(others), 'clip')} whose KEY is not "
            f"listed, so nothing was dropped: {names}. If they are to go, list their names. To leave out single "
            "clips, list the KEYs that stay for `wdsprep remix --keep`"
        )


def check(matches: Matches, dataset: str) -> None:
    if not (matches.stored or matches.in_past):
        names, examples = (
            first_few([x.name for x in matches.lists]),
            [text for x in matches.lists for text in x.examples],
        )
        if not examples:
            raise UsageError(f"{names} has no entries, so nothing was dropped")
        raise UsageError(
            f"no entry of {names} matches a sample of {dataset} ({first_few(examples, 3)}), so nothing was dropped. "
            "List samples by KEY, source key, URL or the SHA-256 of their file"
        )
    _check_whole_videos(matches)
    left = _left(matches)
    if not any(left.values()):
        raise UsageError(
            f"every sample of {dataset} would go, so nothing was dropped. If you mean it, delete the folder"
        )
    for side in {sample.shard.dataset.side for sample in matches.stored if not left[sample.shard.dataset.side]}:
        raise UsageError(
            f"every sample of {side} would go, so nothing was dropped. Draw the sides anew, with "
            f"`wdsprep remix {dataset} --drop LIST --split ...`"
        )


def list_all(matches: Matches) -> Iterator[str]:
    for shard, _, is_listed, (line, *_) in matches.stored:
        place = "/".join(filter(None, [shard.dataset.side, shard.entry.name]))
        name = f" ({line['source_key']})" if line["source_key"] else ""
        yield f"{'Listed' if is_listed else 'A copy'}: {line['key']}{name} in {place}"
    yield from (f"No match: {entry}" for entry in matches.unmatched)


def describe(matches: Matches, verb: str, downloads: int = 0) -> list[str]:
    shards = {sample.shard.number for sample in matches.stored}
    lines = [f"{verb}: {counted(len(matches.stored), 'sample')} from {counted(len(shards), 'shard')}."]
    if copies := sum(not sample.is_listed for sample in matches.stored):
        lines.append(f"Among them, as copies of what is listed: {copies:,}.")
    if gone := sum(report.gone for report in matches.lists):
        lines.append(f"Listed, and left out by an earlier step: {gone:,}.")
    if downloads:
        lines.append(f"Removed from the downloads: {counted(downloads, 'picture')}.")
    return lines


def unmatched_counts(matches: Matches) -> dict[str, int]:
    return {report.name: report.unmatched for report in matches.lists if report.unmatched}


def of_a_dry_run(matches: Matches) -> Result:
    """The counts that the real run would give."""
    left, skipped = _left(matches), Counter({IN_DROP_LIST: len(matches.stored)})
    for manifest in matches.manifests.values():
        skipped.update(manifest.skipped)
    sides = {side: count for side, count in left.items() if side}
    return Result(
        complete=False,
        samples=sum(left.values()),
        skipped=dict(+skipped),
        sides=sides,
        unmatched=unmatched_counts(matches),
    )


def heading(side: str) -> str:
    return f"\n{side}:" if side else ""


def of_what_is_left_alone(sides: Mapping[str, Current], raws: Sequence[str], foreign: Sequence[str]) -> Iterator[str]:
    """`raws` are folders of downloads that lie elsewhere, and that other datasets may need."""
    for location in raws:
        if (owner := location.removesuffix(f"/{layout.RAW}")) != location:
            yield f"the samples' downloads belong to {owner}; run this command on that dataset too"
        else:
            yield f"the samples' downloads lie in {location}, which is unchanged; add --raw {location} to remove them"
    if foreign:
        yield f"these are no part of the dataset, and may still show the samples: {first_few(foreign)}"
    if (only := sides.get("")) and only.manifest.remix and only.manifest.remix.side:
        yield f"{only.folder.url} is one side of a split; name the folder above it, to reach the other sides too"
