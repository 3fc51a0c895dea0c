"""A report on a finished or running job."""

import datetime
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.audit.spread import Spread, Survey
from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Manifest
from wdsprep.recipe.token_counts import TokenCounter
from wdsprep.run.reporting.cut_captions import cut_example
from wdsprep.run.reporting.summary import describe_column, describe_notes
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import without_credentials
from wdsprep.text import counted, first_few, human_bytes

_EXAMPLES = 3


def _examples(state: State) -> dict[str, list[dict[str, str]]]:
    """Reads only the lists that, by their receipts, have a reason that still lacks examples."""
    wanted = {reason: min(count, _EXAMPLES) for reason, count in state.manifest.skipped.items()}
    found: dict[str, list[dict[str, str]]] = {reason: [] for reason in wanted}
    for unit in sorted(state.finished):
        if not (lacking := {reason for reason in wanted if len(found[reason]) < wanted[reason]}):
            break
        if state.plan and (receipt := state.ledger.receipt(unit)) and lacking & receipt.skipped.keys():
            for line in (state.ledger.folder.read(layout.skips_name(unit)) or b"").splitlines():
                skip = json.loads(without_credentials(line.decode()))
                if len(examples := found.get(skip.pop("reason"), [{}] * _EXAMPLES)) < _EXAMPLES:
                    examples.append({"source": state.plan.units[unit].source, **skip})
    return found


def _first_passes(state: State) -> list[State]:
    """The scratch datasets in which the new columns of a prepared dataset are computed, one for each `--part`."""
    folder = state.ledger.folder
    locations = [folder.location(f"{layout.NEW_COLUMNS}/{name}") for name in folder.names(layout.NEW_COLUMNS)]
    return [State.of(location) for location in locations if open_folder(location).names(layout.PLANS)]


def _progress_of(passes: Sequence[State]) -> dict[str, int] | None:
    if not passes:
        return None
    return {
        "samples": sum(each.manifest.samples for each in passes),
        "planned": sum(len(each.plan.units) for each in passes if each.plan),
        "finished": sum(len(each.finished) for each in passes),
    }


def _survey(state: State, warn: Callable[[str], None]) -> Survey | None:
    try:
        return Survey(state.reader) if state.reader.shards else None
    except OSError as error:
        warn(f"showing only what the manifest says: {error}")
        return None


@dataclass(frozen=True)
class Inspection:
    manifest: Manifest
    complete: bool
    units: tuple[int, int] | None  # finished and planned; None for a copy that left .wdsprep behind
    failures: list[dict[str, str]]
    examples: dict[str, list[dict[str, str]]]  # of skipped samples, by reason
    cut_example: str
    survey: Survey | None
    spread: Spread | None
    token_lengths: Spread | None  # only of a complete dataset, so that asking how far a job is stays quick
    new_columns: dict[str, int] | None  # how far their first pass has come, until the dataset is complete
    remarks: list[str]

    @classmethod
    def of(cls, state: State, trusted: bool, warn: Callable[[str], None]) -> "Inspection":
        units, failures, passes = None, [], []
        if state.plan:
            units = len(state.finished), len(state.plan.units)
        if not state.complete:
            passes = _first_passes(state)
            failures = [failure for each in (state, *passes) for failure in each.ledger.failures(each.finished)]
        survey, tokens = _survey(state, warn), None
        if survey and state.complete:
            tokens = survey.token_lengths(TokenCounter(state.manifest, trusted, warn))
        receipts = (state.ledger.receipt(unit) for unit in sorted(state.finished))
        examples = _examples(state), cut_example(state.location, state.manifest, receipts)
        spreads = survey.spread() if survey else None, tokens
        return cls(
            state.manifest,
            state.complete,
            units,
            failures,
            *examples,
            survey,
            *spreads,
            _progress_of(passes),
            state.remarks(),
        )

    @property
    def bytes_per_sample(self) -> int | None:
        if not self.manifest.samples:
            return None
        return round(self.manifest.total_bytes / self.manifest.samples)

    def as_json(self) -> dict[str, Any]:
        return {
            "complete": self.complete,
            "units": self.units and {"planned": self.units[1], "finished": self.units[0]},
            "new_columns": self.new_columns,
            "failures": self.failures,
            "remarks": self.remarks,
            "shards": len(self.manifest.shards),
            "bytes": self.manifest.total_bytes,
            "bytes_per_sample": self.bytes_per_sample,
            "skipped_examples": self.examples,
            "spread": self.spread and self.spread.as_json(),
            "token_lengths": self.token_lengths and self.token_lengths.as_json(),
            "column_bytes": self.survey and self.survey.column_bytes,
            "enlarged": self.survey and self.survey.enlarged,
            "clips": self.manifest.clips,
            "clip_seconds": self.survey and self.survey.clip_seconds,
            "missing": dict(self.manifest.missing) | (self.survey.empty_answers if self.survey else {}),
            "estimated": bool(self.survey and not self.survey.is_exact),
        } | {name: value for name, value in self.manifest.as_json().items() if name != "shards"}

    def _totals(self) -> list[str]:
        manifest = self.manifest
        state = f"{'Complete' if self.complete else 'Incomplete'}: {manifest.samples:,} samples"
        if self.units:
            state += f", {self.units[0]:,} of {self.units[1]:,} units"
        size = f"Shards: {len(manifest.shards):,}, {human_bytes(manifest.total_bytes)}"
        if self.bytes_per_sample:
            size += f", {human_bytes(self.bytes_per_sample)} a sample"
        lines = [f"{state}.", f"{size}."]
        if self.new_columns:
            progress = "{samples:,} samples, {finished:,} of {planned:,} units".format_map(self.new_columns)
            lines.insert(1, f"New columns, which are computed before any shard is written: {progress}.")
        return lines

    def _columns(self) -> list[str]:
        manifest, sizes = self.manifest, self.survey.column_bytes if self.survey else {}
        lines = [
            "Columns, with sizes estimated from some shards:"
            if self.survey and not self.survey.is_exact
            else "Columns:"
        ]
        for name, column in manifest.columns.items():
            lines.append(describe_column(column))
            if name in sizes:
                whole, each = human_bytes(sizes[name]), human_bytes(sizes[name] / manifest.samples)
                lines[-1] = f"{lines[-1]:<50} {whole:>9} {sizes[name] / sum(sizes.values()):>4.0%} {each:>9} a sample"
        for group, names in manifest.groups.items():
            size = human_bytes(sum(shard.groups[group].bytes for shard in manifest.shards))
            lines.append(f"Group {layout.COLUMNS}/{group}, {size}: {', '.join(names)}")
        return lines

    def _of_the_samples(self) -> list[str]:
        lines = self.spread.lines("Spread") if self.spread else []
        lines += self.token_lengths.lines("Tokens in a caption before any cut,") if self.token_lengths else []
        if self.survey:
            about, enlarged = "" if self.survey.is_exact else "about ", self.survey.enlarged
            if enlarged is not None:
                whole = counted(self.manifest.samples, "sample" if self.manifest.video else "picture")
                lines.append(f"Enlarged: {about}{enlarged:,} of {whole}")
            lines += [
                f"No caption from {x}: {about}{counted(n, 'sample')}" for x, n in self.survey.empty_answers.items()
            ]
        return lines

    def _footage(self) -> str:
        manifest, rate = self.manifest, (self.manifest.video or {}).get("fps")
        clips = counted(manifest.clips, "clip")
        if manifest.clips:
            clips += " at their videos' own rates" if rate in (None, "native") else f" at {rate:g} frames a second"
        if manifest.clips and self.survey:
            about = "" if self.survey.is_exact else "about "
            clips += f", {about}{datetime.timedelta(seconds=round(self.survey.clip_seconds))} in all"
        return f"Video: {clips}; {counted(manifest.samples - manifest.clips, 'still')}"

    def lines(self) -> list[str]:
        manifest = self.manifest
        lines = [*self._totals(), *self._columns()]
        lines += [f"Model {name}: {x['model']} at {x['revision'][:19]}" for name, x in manifest.models.items()]
        if manifest.buckets:
            buckets = [f"{name} ({count:,})" for name, count in Counter(manifest.buckets).most_common()]
            lines.append(f"Buckets{', as width x height x frames' * bool(manifest.clips)}: {first_few(buckets, 12)}")
        if manifest.video:
            lines.append(self._footage())
        if manifest.latent_statistics:
            lines.append("Latents, per channel:")
            lines += [f"  {name:<5}{_numbers(values)}" for name, values in manifest.latent_statistics]
        lines += self._of_the_samples()
        if manifest.remix:
            names = [dataset.path or "an unnamed dataset" for dataset in manifest.remix.datasets]
            lines.append(f"Remixed from: {first_few(names)}")
        if manifest.classes:
            lines.append(f"Classes: {len(manifest.classes):,}")
        for reason, count in Counter(manifest.skipped).most_common():
            lines.append(f"Skipped as {reason}: {count:,}")
            lines += [_describe_skip(skip) for skip in self.examples[reason]]
        lines += [f"Failed: {failure['source']}: {failure['error']}" for failure in self.failures[:10]]
        return lines + describe_notes(manifest, self.cut_example) + self.remarks


def report_as_json(sides: Mapping[str, Inspection]) -> dict[str, Any]:
    """Of a dataset, whose one side has no name, or of a split."""
    if "" in sides:
        return sides[""].as_json()
    return {
        "complete": all(side.complete for side in sides.values()),
        "samples": sum(side.manifest.samples for side in sides.values()),
        "sides": {name: side.as_json() for name, side in sides.items()},
    }


def report_as_text(sides: Mapping[str, Inspection]) -> str:
    if "" in sides:
        return "\n".join(sides[""].lines())
    return "\n\n".join("\n".join([f"Side {name}:", *side.lines()]) for name, side in sides.items())


def _numbers(values: list[float]) -> str:
    shown = [f"{value:7.3f}" for value in values[:8]]
    if len(values) > 8:
        shown.append("...")
    return " ".join(shown)


def _describe_skip(skip: dict[str, str]) -> str:
    """A sample that `remix` dropped is better known by its source key than by its old KEY."""
    return f"  {skip.get('source_key') or skip['key']} in {skip['source']}: {skip['detail']}".rstrip(": ")
