"""A report on a finished or running job."""

import json
from typing import Any

from wdsprep.audit.state import State
from wdsprep.format import layout
from wdsprep.run.reporting.summary import describe_column, describe_notes
from wdsprep.text import human_bytes

_EXAMPLES = 3


def _examples(state: State) -> dict[str, list[dict[str, str]]]:
    """Reads only the lists that, by their receipts, have a reason that still lacks examples."""
    wanted = {reason: min(count, _EXAMPLES) for reason, count in state.manifest["skipped"].items()}
    found: dict[str, list[dict[str, str]]] = {reason: [] for reason in wanted}
    for unit in sorted(state.finished):
        if not (lacking := {reason for reason in wanted if len(found[reason]) < wanted[reason]}):
            break
        if state.plan and (receipt := state.ledger.receipt(unit)) and lacking & receipt.skipped.keys():
            for line in (state.ledger.folder.read(layout.skips_name(unit)) or b"").splitlines():
                skip = json.loads(line)
                if len(examples := found.get(skip.pop("reason"), [{}] * _EXAMPLES)) < _EXAMPLES:
                    examples.append({"source": state.plan.units[unit].source, **skip})
    return found


def inspect(location: str) -> dict[str, Any]:
    state = State.of(location)
    manifest, size = state.manifest, sum(shard["bytes"] for shard in state.manifest["shards"])
    return {
        "complete": state.complete,
        "units": {"planned": len(state.plan.units), "finished": len(state.finished)} if state.plan else None,
        "failures": [] if state.complete else state.ledger.failures(state.finished),
        "shards": len(manifest["shards"]),
        "bytes": size,
        "bytes_per_sample": round(size / manifest["samples"]) if manifest["samples"] else None,
        "skipped_examples": _examples(state),
    } | {name: value for name, value in manifest.items() if name != "shards"}


def _numbers(values: list[float]) -> str:
    return " ".join(f"{value:7.3f}" for value in values[:8]) + (" ..." if len(values) > 8 else "")


def describe_report(report: dict[str, Any]) -> list[str]:
    units = f", {report['units']['finished']:,} of {report['units']['planned']:,} units" if report["units"] else ""
    each = f", {human_bytes(report['bytes_per_sample'])} a sample" if report["samples"] else ""
    lines = [
        f"{'Complete' if report['complete'] else 'Incomplete'}: {report['samples']:,} samples{units}.",
        f"Shards: {report['shards']:,}, {human_bytes(report['bytes'])}{each}.",
        "Columns:",
        *(describe_column(name, column["dtype"], column["shape"]) for name, column in report["columns"].items()),
    ]
    lines += [f"Model {name}: {model['model']} at {model['revision'][:19]}" for name, model in report["models"].items()]
    buckets = sorted(report["buckets"].items(), key=lambda item: -item[1])
    if buckets:
        more = f", and {len(buckets) - 12} more" if len(buckets) > 12 else ""
        lines.append("Buckets: " + ", ".join(f"{name} ({count:,})" for name, count in buckets[:12]) + more)
    if statistics := report["latent_statistics"]:
        lines += ["Latents, per channel:", *(f"  {name:<5}{_numbers(values)}" for name, values in statistics.items())]
    lines += [f"Classes: {len(report['classes']):,}"] if report["classes"] else []
    for reason, count in sorted(report["skipped"].items(), key=lambda item: -item[1]):
        lines.append(f"Skipped as {reason}: {count:,}")
        lines += [
            f"  {x['key']} in {x['source']}: {x['detail']}".rstrip(": ") for x in report["skipped_examples"][reason]
        ]
    lines += [f"Failed: {failure['source']}: {failure['error']}" for failure in report["failures"][:10]]
    return lines + describe_notes(report)
