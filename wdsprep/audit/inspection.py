"""A report on a finished or running job."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wdsprep.audit.spread import Spread, spread_of
from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Manifest
from wdsprep.run.reporting.summary import describe_column, describe_notes
from wdsprep.storage.addresses import without_credentials
from wdsprep.text import first_few, human_bytes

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


@dataclass(frozen=True)
class Inspection:
    manifest: Manifest
    complete: bool
    units: tuple[int, int] | None  # finished and planned; None for a copy that left .wdsprep behind
    failures: list[dict[str, str]]
    examples: dict[str, list[dict[str, str]]]  # of skipped samples, by reason
    spread: Spread | None

    @classmethod
    def of(cls, state: State) -> "Inspection":
        units, failures = None, []
        if state.plan:
            units = len(state.finished), len(state.plan.units)
        if not state.complete:
            failures = state.ledger.failures(state.finished)
        return cls(state.manifest, state.complete, units, failures, _examples(state), spread_of(state.reader))

    @property
    def bytes_per_sample(self) -> int | None:
        if not self.manifest.samples:
            return None
        return round(self.manifest.total_bytes / self.manifest.samples)

    def as_json(self) -> dict[str, Any]:
        return {
            "complete": self.complete,
            "units": self.units and {"planned": self.units[1], "finished": self.units[0]},
            "failures": self.failures,
            "shards": len(self.manifest.shards),
            "bytes": self.manifest.total_bytes,
            "bytes_per_sample": self.bytes_per_sample,
            "skipped_examples": self.examples,
            "spread": self.spread and self.spread.as_json(),
        } | {name: value for name, value in self.manifest.as_json().items() if name != "shards"}

    def _totals(self) -> list[str]:
        manifest = self.manifest
        state = f"{'Complete' if self.complete else 'Incomplete'}: {manifest.samples:,} samples"
        if self.units:
            state += f", {self.units[0]:,} of {self.units[1]:,} units"
        size = f"Shards: {len(manifest.shards):,}, {human_bytes(manifest.total_bytes)}"
        if self.bytes_per_sample:
            size += f", {human_bytes(self.bytes_per_sample)} a sample"
        return [f"{state}.", f"{size}."]

    def lines(self) -> list[str]:
        manifest = self.manifest
        lines = [*self._totals(), "Columns:", *map(describe_column, manifest.columns.values())]
        lines += [f"Model {name}: {x['model']} at {x['revision'][:19]}" for name, x in manifest.models.items()]
        if manifest.buckets:
            buckets = [f"{name} ({count:,})" for name, count in Counter(manifest.buckets).most_common()]
            lines.append(f"Buckets: {first_few(buckets, 12)}")
        if manifest.latent_statistics:
            lines.append("Latents, per channel:")
            lines += [f"  {name:<5}{_numbers(values)}" for name, values in manifest.latent_statistics]
        if self.spread:
            lines += self.spread.lines()
        if manifest.remix:
            names = [dataset.path or "an unnamed dataset" for dataset in manifest.remix.datasets]
            lines.append(f"Remixed from: {first_few(names)}")
        if manifest.classes:
            lines.append(f"Classes: {len(manifest.classes):,}")
        for reason, count in Counter(manifest.skipped).most_common():
            lines.append(f"Skipped as {reason}: {count:,}")
            lines += [_describe_skip(skip) for skip in self.examples[reason]]
        lines += [f"Failed: {failure['source']}: {failure['error']}" for failure in self.failures[:10]]
        return lines + describe_notes(manifest)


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
