"""Traces a dataset back to the runs that read its images."""

import dataclasses

from wdsprep.dataset import layout
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.origins import Origin, Reading
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.storage import Folder, open_folder


def _own_origin(plan: Plan, folder: Folder) -> Origin:
    ledger, recipe = Ledger(folder), plan.recipe
    receipts = [x for x in ledger.receipts(sorted(ledger.finished())) if x and x.written]
    reading = Reading(
        spec=recipe.reading.model_dump(mode="json"),
        view_files=list(recipe.view_files),
        raw=plan.raw or f"{folder.url}/{layout.RAW}",
        colors=recipe.image.model_dump(mode="json", include={"color", "background"}),
        is_joined=bool(recipe.join),
        video=recipe.video.model_dump(mode="json", include={"start", "end"}) if recipe.video else None,
    )
    cut_short = [receipt.unit for receipt in receipts if receipt.partial or receipt.damage]
    return Origin(list(plan.sources), reading, plan.units, {x.unit: x.written for x in receipts}, cut_short)


def origins_of(location: str) -> list[Origin]:
    """Empty if the dataset does not say where its images came from."""
    folder = open_folder(location)
    plan = load_plan(folder)
    if not plan:
        return []
    if plan.origins or plan.remix:
        return list(plan.origins)
    if not plan.is_derived:
        return [_own_origin(plan, folder)]
    # Its parents may still know, though not whether their KEYs were kept.
    return [dataclasses.replace(origin, keeps_keys=False) for name in plan.sources for origin in origins_of(name)]
