"""Takes columns or samples out of one dataset."""

from collections.abc import Sequence
from typing import Any

from wdsprep.changing import reporting
from wdsprep.changing.columns import without_columns
from wdsprep.changing.committing import Change, decide, revise
from wdsprep.changing.current import Current
from wdsprep.changing.revising import Chores, ReviseOrder, RevisePass, Workspace, pending, run_pass
from wdsprep.dataset.manifest import Manifest, columns_by_tar
from wdsprep.errors import UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.job import run_job
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.outcome import Result
from wdsprep.jobs.passes import JobPart, Pass
from wdsprep.plan.plan import Plan
from wdsprep.storage import open_folder
from wdsprep.text import counted, first_few, human_bytes


def take_out(current: Current, change: Change, chores: Chores, leader: Leader, part: JobPart | None = None) -> bool:
    """Revises these shards, and commits the change. False if some are left, since they failed or are another part's."""
    if sum(map(len, chores.values())) == current.manifest.samples:
        raise UsageError(f"no sample of {current.folder.url} would be left; delete the whole folder instead")
    members = [column.member for column in change.plan.columns]
    workspace = Workspace.of(
        current.folder, current.version, members, sorted((n, sorted(x)) for n, x in chores.items())
    )

    def steps() -> bool:
        order = ReviseOrder(plan=change.plan.outline(), digest=current.manifest.digest, workspace=workspace.name)
        mine = {number: chores[number] for number in pending(current, workspace, chores, part)}
        run_pass(leader, RevisePass(current.folder), order, mine)
        return decide(current, workspace, change, chores)

    return revise(current, workspace, steps)


def _describe_work(manifest: Manifest, plan: Plan) -> str:
    before = columns_by_tar(manifest.columns, manifest.groups)
    after = columns_by_tar({column.name: column for column in plan.columns}, plan.groups)
    rewritten = [shard.tar(group) for group in after if after[group] != before[group] for shard in manifest.shards]
    if not rewritten:
        return "They lie in groups of their own, so no other file is rewritten."
    size = human_bytes(sum(tar.bytes for tar in rewritten))
    return f"They lie beside other columns in {counted(len(rewritten), 'tar')} ({size}), which must be rewritten."


class DropColumnsJob:
    def __init__(self, location: str, names: Sequence[str], part: JobPart | None, quiet: bool) -> None:
        self._location, self._names, self._part, self.console = location, names, part, Console(quiet)

    def _planned(self) -> tuple[Current, Change, str]:
        current = Current.open(self._location)
        change = without_columns(current.plan, self._names, current.manifest.notes)
        gone = [column.name for column in current.plan.columns if column not in change.plan.columns]
        return current, change, first_few(gone)

    def check(self) -> None:
        """Raises UsageError if these columns cannot be dropped."""
        self._planned()

    def dry_run(self) -> Result:
        current, change, gone = self._planned()
        self.console.say(
            f"Columns that would be dropped: {gone or 'none'}. {_describe_work(current.manifest, change.plan)}"
        )
        self.console.say("This was a dry run, so nothing was changed.")
        return Result(complete=False, samples=current.manifest.samples, skipped=current.manifest.skipped)

    def run(self) -> Result:
        folder = open_folder(self._location)

        def passes() -> list[Pass[Any]]:
            return [RevisePass(folder)]

        return run_job(self.lead, passes, self.console, folder.url)

    def lead(self, leader: Leader) -> Result:
        current, change, gone = self._planned()
        if change.plan.columns == current.plan.columns:
            return reporting.as_it_stands(current.folder, self.console, "These columns have been dropped already.")
        self.console.note(f"Columns to drop: {gone}. {_describe_work(current.manifest, change.plan)}")
        if take_out(current, change, dict.fromkeys(range(len(current.manifest.shards)), ()), leader, self._part):
            return reporting.as_it_stands(current.folder, self.console, f"Dropped: {gone}.")
        return reporting.not_committed(self.console, leader.failures)
