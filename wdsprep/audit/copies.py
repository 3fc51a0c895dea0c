"""`verify --deep` of a remix: holds a few shards' first samples against the datasets that they were copied from."""

from collections.abc import Sequence

from wdsprep.audit.replay import choose_units
from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.dataset.layout import TRAIN
from wdsprep.errors import UsageError
from wdsprep.remixing.copy.fetching import fetching
from wdsprep.remixing.copy.rewriting import Rewriter
from wdsprep.remixing.index import UnitRows, Workspace
from wdsprep.remixing.inputs import Input, open_inputs, shards_of
from wdsprep.storage import open_folder

_SAMPLES = 8  # per shard


def _inputs(state: State, sources: Sequence[str]) -> list[Input]:
    assert state.manifest.remix
    recorded = state.manifest.remix.datasets
    locations = list(sources) or [dataset.path for dataset in recorded]
    if not all(locations):
        raise UsageError("an anonymous dataset does not say what it was remixed from; name that with --source")
    inputs = open_inputs(locations)
    if [dataset.digest for dataset in inputs] != [dataset.digest for dataset in recorded]:
        raise UsageError("those are not the datasets that were remixed; name each with --source, in the same order")
    return inputs


def _workspace(state: State) -> Workspace:
    """All sides of a split have their index in train's folder."""
    assert state.manifest.remix
    if state.manifest.remix.side in ("", TRAIN):
        return Workspace(state.ledger.folder)
    above = state.ledger.folder.location("").rstrip("/").rpartition("/")[0]
    return Workspace(open_folder(f"{above}/{TRAIN}"))


def verify_copies(state: State, bad: set[str], sources: Sequence[str], seed: int) -> tuple[dict[str, str], int]:
    """Faults by shard, and the number of samples compared."""
    manifest, plan, store = state.manifest, state.plan, state.reader
    if not (plan and manifest.remix):
        raise UsageError(f"{store.files.url} has no {layout.STATE} folder, which says where its samples came from")
    shards = shards_of(_inputs(state, sources))
    unit_rows = UnitRows(_workspace(state), shards)
    columns, units = list(manifest.columns.values()), choose_units(state, seed)
    rewriter = Rewriter(shards, columns, manifest.classes, manifest.remix.settings["anonymous"])
    faults, count = dict[str, str](), 0
    for number, shard in enumerate(store.shards):
        if shard.unit not in units or shard.name in bad:
            continue
        rows = unit_rows.of(plan.units[shard.unit])[:_SAMPLES]
        with fetching(shards, rows, lambda: None) as fetcher:
            fresh = rewriter.rewrite(fetcher.fetch(rows), rows)
        for row, members in enumerate(zip(*(fresh.column(column.member) for column in columns), strict=True)):
            key, stored = store.read(number, row, list(manifest.columns))
            count += 1
            if stored != list(members):
                faults.setdefault(shard.name, f"{key} is not the sample that it was copied from")
    return faults, count
