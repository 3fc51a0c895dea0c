"""Before a run that an earlier release began goes on: does today's code read its sources as that release did?

Some finished units are read again, with no model, and their first samples are compared with the stored ones. If they
differ, going on would mix two meanings in one dataset.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wdsprep.captioning.stored import with_stored_answers
from wdsprep.dataset.columns import RECORD, Column, Role, with_role
from wdsprep.errors import SourceError, UsageError
from wdsprep.jobs.receipts import Receipt
from wdsprep.pipeline.probe import Findings
from wdsprep.pipeline.work import Work
from wdsprep.plan.plan import Plan
from wdsprep.plan.unfinished import read_finished_units
from wdsprep.records import Unit
from wdsprep.run.drafting import Draft
from wdsprep.run.site import Site
from wdsprep.run.startup import start_first_rank

_UNITS = 6
_SAMPLES = 64  # of each unit

Facts = dict[str, Any]  # what is compared of one sample


def _facts(members: Mapping[str, bytes]) -> Facts:
    record = json.loads(members[RECORD.member])
    texts = {name: data.decode() for name, data in members.items() if name != RECORD.member}
    return {"name": record["source_key"], "size": f"{record['width']}x{record['height']}"} | texts


def _stored(plan: Plan, receipt: Receipt, columns: Sequence[Column], location: str) -> dict[str, Facts]:
    samples = read_finished_units(location, plan, [receipt]).scan([column.name for column in columns])
    suffixes = [column.member for column in columns]
    return {key: _facts(dict(zip(suffixes, members, strict=True))) for key, members in samples}


def _read_again(unit: Unit, work: Work, columns: Sequence[Column], count: int) -> dict[str, Facts]:
    findings = Findings()
    findings.look(unit, work, thorough=True, samples=count, patient=True)
    for error in findings.failures.values():
        raise SourceError(f"{unit.label} cannot be compared with what an earlier release made of it: {error}")
    return {
        key: _facts({column.member: batch.members[column.member][row] for column in columns})
        for batch in findings.batches
        for row, key in enumerate(batch.keys)
    }


def _differences(stored: Mapping[str, Facts], now: Mapping[str, Facts], is_whole: bool) -> Iterator[str]:
    """`is_whole` says that `now` has all of the unit's samples."""
    for key, facts in now.items():
        if key not in stored:
            yield f"{facts['name']} is a sample now, and was not stored as {key}"
            continue
        for name, value in facts.items():
            if value != stored[key][name]:
                yield f"the {name} of {key} is stored as {stored[key][name]!r}, and is now {value!r}"
    for key in sorted(stored.keys() - now.keys()) if is_whole else ():
        yield f"{stored[key]['name']} is stored, and is no sample now"


def _first_difference(draft: Draft, units: Sequence[Unit], site: Site) -> str | None:
    plan, location = draft.plan, site.ledger.folder.location("")
    columns = with_role(plan.columns, Role.CAPTION, Role.LABEL, Role.RECORD)
    with start_first_rank(draft, site) as setup:
        for unit in units:
            receipt = draft.receipts[unit.index]
            count = min(_SAMPLES, receipt.written) if receipt.partial else _SAMPLES
            work = with_stored_answers(
                setup.work_for(plan), read_finished_units(location, plan, [receipt]), [unit.index]
            )
            now = _read_again(unit, work, columns, count)
            for difference in _differences(_stored(plan, receipt, columns, location), now, len(now) < count):
                return f"in {unit.label}, {difference}"
    return None


def _units_to_compare(draft: Draft) -> list[Unit]:
    """One of each kind, and others that are spread over the run."""
    finished = [draft.plan.units[index] for index, receipt in sorted(draft.receipts.items()) if not receipt.damage]
    named = [unit for unit in finished if unit.access is not None]
    of_each_kind = {unit.kind: unit for unit in named}
    return list(dict.fromkeys([*named[:: len(named) // _UNITS + 1], *of_each_kind.values()]))


def check_earlier_units(draft: Draft, site: Site) -> None:
    """Marks the draft's plan as checked, or refuses it. In an update, a difference has all units encoded again."""
    units = _units_to_compare(draft)
    if draft.receipts and not units:  # the call names none of them, so a later one must check
        return
    difference = _first_difference(draft, units, site) if units else None
    if not difference:
        draft.plan = replace(draft.plan, is_checked=True)
        return
    finding = f"an earlier release of wdsprep began {site.context.out}, and read its sources otherwise: {difference}"
    if not site.context.updating:
        raise UsageError(f"{finding}. Going on would mix two meanings in one dataset; add --update to encode it again")
    for unit in (draft.plan.units[index] for index, receipt in draft.receipts.items() if receipt.written):
        if unit.access is None:
            raise UsageError(f"{finding}. All units must be encoded again, so name {unit.source} too, or drop it")
    site.console.warn(f"{finding}. All units are encoded again")
    draft.start_over()
