"""Warns at the start of a job whose units are too few or too large."""

from collections.abc import Sequence

from wdsprep.records import Unit
from wdsprep.sources.tars.source import unsliceable_bytes
from wdsprep.text import counted, human_bytes

_LARGE_SHARE = 0.1  # of one device's work
_REMEDY = "split a compressed or remote tar into several, or unpack it onto a local disk, where a large one is sliced"


def _too_few(units: Sequence[Unit], devices: int) -> str:
    remedy = "name more tars, or split these"
    if any(unit.kind != "tar" for unit in units):
        remedy = "choose a smaller --set source.unit_size=N and another --out"
    return (
        f"this job has {counted(len(units), 'unit')} for {devices:,} devices, so {devices - len(units):,} will stand "
        f"idle, and a kill would cost all the work that is not finished. To get more units, {remedy}"
    )


def grain_warnings(units: Sequence[Unit], pending: Sequence[Unit], devices: int) -> list[str]:
    """`units` are all that this job is responsible for."""
    warnings = []
    if 0 < len(units) < devices:
        warnings.append(_too_few(units, devices))
    tars = [unit for unit in pending if unit.kind == "tar"]
    largest = max(tars, key=lambda unit: unit.estimate, default=None)
    work_per_device = sum(unit.estimate for unit in units) / devices
    if largest and largest.estimate > _LARGE_SHARE * work_per_device and (size := unsliceable_bytes(largest)):
        warnings.append(
            f"{largest.source} ({human_bytes(size)}) is a single unit. One worker reads it for one device, while the "
            f"others may stand idle, and a kill would cost all the work on it. To get more units, {_REMEDY}"
        )
    return warnings
