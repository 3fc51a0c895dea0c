"""Lists the original sources of prepared datasets, and refuses any that is no longer as it was encoded."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wdsprep import sources
from wdsprep.dataset import layout
from wdsprep.dataset.columns import MEASURES
from wdsprep.dataset.manifest import Manifest
from wdsprep.errors import UsageError
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.merging import match_units
from wdsprep.plan.origins import Origin
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.records import Basis, Unit, Version
from wdsprep.sources import stored
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.kinds import REVISIT, VOID
from wdsprep.sources.prepared import ShardAccess, manifest_of
from wdsprep.sources.revisit import Reading, RevisitAccess
from wdsprep.sources.selection.join_index import INDEXES
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import fingerprint
from wdsprep.storage.files import File
from wdsprep.storage.output.database import build_database


def _own_origin(plan: Plan, folder: Folder) -> Origin:
    ledger, recipe = Ledger(folder), plan.recipe
    receipts = [x for x in ledger.receipts(sorted(ledger.finished())) if x and x.written]
    reading = Reading(
        spec=recipe.source.model_dump(mode="json"),
        view_files=recipe.view_files,
        raw=plan.raw or f"{folder.url}/{layout.RAW}",
        is_older=plan.has_an_older_reading,
        colors=recipe.image.model_dump(mode="json", include={"color", "background"}),
        is_joined=bool(recipe.join),
    )
    cut_short = [receipt.unit for receipt in receipts if receipt.partial or receipt.damage]
    return Origin(plan.sources, reading, plan.units, {x.unit: x.sketch for x in receipts}, cut_short)


def origins_of(location: str) -> tuple[list[Origin], bool]:
    """Those that a dataset's plan knows, and whether its keys are still those of the only one."""
    folder = open_folder(location)
    plan = load_plan(folder)
    if not plan:
        return [], False
    if not plan.is_derived:
        return [_own_origin(plan, folder)], False
    if plan.origins or not plan.has_an_older_reading:
        return list(plan.origins), False
    parents = [name for name in plan.sources if manifest_of(name)]  # the first release noted only these
    return [origin for name in parents for origin in origins_of(name)[0]], False


@dataclass(frozen=True)
class Parent:
    """A prepared dataset that is a source of this call."""

    location: str
    manifest: Manifest
    origins: list[Origin]
    follows_origin: bool

    @classmethod
    def at(cls, source: str) -> "Parent":
        manifest, location = manifest_of(source), open_folder(source).location("").rstrip("/")
        assert manifest
        return cls(location, manifest, *origins_of(source))

    @functools.cached_property
    def name(self) -> str:
        return open_folder(self.location).url

    @functools.cached_property
    def share_kept(self) -> float:
        """Of the samples that its sources are thought to hold."""
        in_sources = sum(unit.estimate for origin in self.origins for unit in origin.units)
        return min(1, self.manifest.samples / max(1, in_sources))

    def shards(self) -> dict[int, list[ShardAccess]]:
        """By unit."""
        members, found = [column.member for column in self.manifest.columns.values()], defaultdict(list)
        for shard in self.manifest.shards:
            file = File(f"{self.location}/{shard.name}", f"{self.name}/{shard.name}", shard.bytes)
            found[shard.unit].append(ShardAccess(file, members, shard.sha256, []))
        return found

    @property
    def digest(self) -> str:
        return fingerprint(" ".join(shard.sha256 for shard in self.manifest.shards), 16)


def listed_again(origin: Origin, parent: Parent, context: Context) -> list[Unit]:
    """The origin's units, each with its access if it is among the sources that are named now."""
    names = context.originals or origin.names
    if not context.originals and any(name.startswith("pipe:") for name in names):
        raise UsageError(f"the images of {parent.name} came from a pipe:, which is not stored; name it with --source")
    listing = Listing(lambda _: None, _by_source(origin.units))
    try:
        sources.list_units(names, origin.reading.context(context), listing)
    except UsageError as error:
        raise UsageError(
            f"the new columns need the images that {parent.name} was made from, and {error}. "
            "Say where they are now with --source"
        ) from None
    receipts = {index: Receipt.model_construct(sketch=sketch) for index, sketch in origin.sketches.items()}
    units, changes, _ = match_units(origin.units, listing, receipts, updating=False)
    for unit, now in changes:
        raise UsageError(
            f"{unit.label} has changed since {parent.name} was made from it ({unit.version.text}, now {now.text}), so "
            "a new column might land on the wrong sample. Name an unchanged copy with --source, or encode it anew"
        )
    return units[: len(origin.units)]


def _by_source(units: Sequence[Unit]) -> dict[str, list[Unit]]:
    found = defaultdict(list)
    for unit in units:
        if unit.kind != VOID:
            found[unit.source].append(unit)
    return found


def _revisits(parent: Parent, origin: Origin, context: Context, label: str) -> Iterator[Unit]:
    manifest, shards = parent.manifest, parent.shards() if parent.follows_origin else {}
    name, digest = parent.name, parent.digest
    sizes = {shard.name: shard.samples for shard in manifest.shards}
    for unit in listed_again(origin, parent, context):
        if unit.index not in (shards or origin.sketches):  # it gave no sample, and only keeps the others' numbers
            yield Unit(VOID, unit.source + label, Version("no samples"), (unit.index, unit.index))
            continue
        if unit.access is None:
            raise UsageError(
                f"{unit.source}, which {parent.name} was made from, is not among the sources; name it with --source"
            )
        own = shards.get(unit.index)
        access = RevisitAccess(
            original=dataclasses.replace(unit, access=None),
            way=sources.access_as_json(unit),
            reading=origin.reading,
            dataset=name,
            folder=parent.location,
            shards=own,
            classes=manifest.classes,
            members=len(manifest.columns),
            may_download=MEASURES.name in manifest.columns,
            is_cut_short=unit.index in origin.cut_short,
        )
        content, estimate = digest, math.ceil(unit.estimate * parent.share_kept)
        if own:
            content = fingerprint(" ".join(shard.sha256 for shard in own), 16)
            estimate = sum(sizes[shard.file.name.rpartition("/")[2]] for shard in own)
        yield Unit(
            REVISIT, unit.source + label, Version(f"digest {content}", Basis.OTHER), unit.span, estimate, access=access
        )


def list_revisits(parents: Sequence[Parent], context: Context, listing: Listing) -> None:
    """Fills the listing with a unit for each original one."""
    for parent in parents:
        if not parent.origins:
            raise UsageError(
                f"the new columns need the images that {parent.name} was made from, and it does not say where they "
                f"are: it is anonymous, or has no {layout.STATE} folder. Encode from the original sources"
            )
        if parent.manifest.remix and parent.manifest.remix.settings["shuffle"] is not None:
            listing.warn(f"{parent.name} is shuffled, and the result will be in its sources' order; shuffle that again")
        label = f" (for {parent.name})" if len(parents) > 1 else ""
        for origin in parent.origins:
            listing.units += _revisits(parent, origin, context, label)
        listing.classes = list(dict.fromkeys(listing.classes + parent.manifest.classes))
        listing.captions |= "txt" in parent.manifest.columns
        listing.labels |= "cls" in parent.manifest.columns
    listing.origins = dict.fromkeys(("captions", "labels"), "the prepared dataset")


def stored_index_name(parents: Sequence[Parent]) -> str:
    """Empty if each sample's key tells where its image is."""
    digests = [f"{parent.name} {parent.digest}" for parent in parents if not parent.follows_origin]
    return f"{INDEXES}/stored-{fingerprint(' '.join(digests))}.sqlite" if digests else ""


def build_stored_index(parents: Sequence[Parent], folder: Folder) -> None:
    """This reads all their shards once."""

    def rows() -> Iterator[stored.Row]:
        for parent in parents:
            if not parent.follows_origin:
                yield from stored.scan_all([x for shards in parent.shards().values() for x in shards], parent.name)

    build_database(folder, stored_index_name(parents), stored.SCHEMA, rows(), [stored.INDEX])
