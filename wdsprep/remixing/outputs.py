"""The datasets that a remix makes: their folders, their plans and their manifests."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.dataset import empty_caption, layout, past
from wdsprep.dataset.layout import TRAIN
from wdsprep.dataset.manifest import Checksummed, Manifest, Remixed
from wdsprep.errors import UsageError
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan import completion
from wdsprep.plan.plan import Plan, check_unused, load_plan, refusal, save_plan
from wdsprep.recipe import differences
from wdsprep.records import Basis, Unit, Version
from wdsprep.remixing.index import DECISION, DROPPED, Decision, IndexPiece
from wdsprep.remixing.setup import RemixSetup, meaning_of, side_folder
from wdsprep.storage import Folder, open_folder, tar


def check_same_call(folder: Folder, stored: Remixed, setup: RemixSetup) -> None:
    changes = list(differences((), meaning_of(stored), meaning_of(setup.origin)))
    if changes:
        raise refusal(folder, "call", changes)


def check_out(top: Folder, setup: RemixSetup) -> None:
    """Refuses an `--out` that is an input, or that holds anything but this very remix."""
    sides = setup.sides
    folders = [side_folder(top, side) for side in sides]
    for dataset in setup.inputs:
        url = dataset.reader.url if dataset.is_remote else open_folder(dataset.reader.url).url
        if any(f"{folder.url}/".startswith(f"{url}/") for folder in folders):
            raise UsageError(f"the result would be written into its own input {url}; choose another --out")
    if TRAIN not in sides and top.exists(f"{TRAIN}/{DECISION}"):
        raise UsageError(f"{top.url} was started with --split; add that again, or choose another --out")
    for folder in dict.fromkeys([top, *folders]):
        check_unused(folder)
        stored = load_plan(folder)
        if stored and not stored.remix:
            raise UsageError(f"{folder.url} is the output of `wdsprep encode`; choose another --out")
        if stored and stored.remix:
            check_same_call(folder, stored.remix, setup)


def _units(side: str, pieces: Sequence[IndexPiece]) -> list[Unit]:
    units, start = [], 0
    for index, piece in enumerate(pieces):
        span = start, start + piece.samples
        units.append(Unit(piece.kind, side or "remix", Version(piece.digest, Basis.DIGEST), span, piece.samples, index))
        start += piece.samples
    return units


def make_plan(setup: RemixSetup, decision: Decision, side: str) -> Plan:
    """Each unit is one piece of the index, and gives at most one shard."""
    schema, pieces = setup.schema, decision.sides[side]
    # A new label and a new record may each take another tar block, and nothing else grows.
    largest = max(piece.bytes + piece.samples * 2 * tar.BLOCK for piece in pieces) + len(tar.END)
    return Plan(
        recipe=schema.recipe.model_copy(update={"shard_bytes": max(schema.recipe.shard_bytes, largest)}),
        models=schema.models,
        columns=schema.columns,
        classes=schema.classes,
        units=_units(side, pieces),
        sources=[dataset.path for dataset in decision.origin.datasets if dataset.path],
        remix=decision.origin.model_copy(update={"side": side}),
    )


def _store_empty_caption(setup: RemixSetup, folder: Folder) -> None:
    names = {column.name for column in setup.schema.columns if column.is_array and column.caption is not None}
    if not names or folder.exists(layout.EMPTY_CAPTION):
        return
    arrays = {name: array for name, array in setup.inputs[0].reader.empty_caption().items() if name in names}
    empty_caption.store(folder, arrays)


@dataclass(frozen=True)
class Output:
    side: str
    plan: Plan
    ledger: Ledger

    @classmethod
    def stored(cls, top: Folder, side: str) -> "Output":
        folder = side_folder(top, side)
        plan = load_plan(folder)
        if not (plan and plan.remix):
            raise UsageError(f"{folder.url} holds no plan of this remix; all ranks and parts need the same --out")
        return cls(side, plan, Ledger(folder))

    @classmethod
    def begin(cls, top: Folder, side: str, setup: RemixSetup, decision: Decision) -> "Output":
        """Saves its plan, unless an earlier run or another part has."""
        folder, plan = side_folder(top, side), make_plan(setup, decision, side)
        if not folder.exists(layout.plan_name(0)):
            save_plan(folder, dataclasses.replace(plan, origins=setup.image_origins))
        output = cls.stored(top, side)
        if output.plan.units != plan.units:
            raise UsageError(f"{folder.url} is from another remix; move it away, or choose another --out")
        _store_empty_caption(setup, folder)
        return output

    def audit(self) -> tuple[list[Receipt], list[Unit]]:
        """The receipts that hold, and the units that lack one."""
        return completion.audit(self.plan, self.ledger, self.plan.units)

    def store_past(self, setup: RemixSetup, decision: Decision) -> list[Checksummed]:
        """Every side gets all of it, since a dropped sample's copy may be on any."""
        pieces = [piece for piece in decision.sides[setup.sides[0]] if piece.kind == DROPPED]
        lines = (line for piece in pieces for line in setup.workspace.piece(piece.digest).splitlines())
        readers, dropped = [dataset.reader for dataset in setup.inputs], map(past.as_past, map(json.loads, lines))
        return past.hand_on(readers, self.ledger.folder, setup.warn_once, dropped, setup.request.anonymous)

    def manifest(self, setup: RemixSetup, receipts: Sequence[Receipt]) -> Manifest:
        """Its runtimes are those in which the columns were computed."""
        runtimes = {str(runtime): runtime for dataset in setup.inputs for runtime in dataset.manifest.runtimes}
        manifest = completion.summarize(self.plan, receipts)
        return manifest.model_copy(update={"runtimes": [runtimes[name] for name in sorted(runtimes)]})
