"""What an update can take from the version that it replaces."""

from wdsprep.jobs.ledger import Ledger
from wdsprep.pipeline.stock import Stock
from wdsprep.run.drafting import Draft


def old_version(draft: Draft, ledger: Ledger) -> list[Stock]:
    """The shards that are about to be replaced, less those that `verify` has found bad. Empty if there are none.

    The manifest stays until the change is complete, so a run that goes on after a kill finds the same.
    """
    if not (draft.stored and (manifest := ledger.manifest())):
        return []
    standing = {shard.sha256 for receipt in draft.receipts.values() for shard in receipt.shards}
    units = {shard.unit for shard in manifest.shards if shard.index_digest and shard.sha256 not in standing}
    units -= ledger.condemned()
    return [Stock.of(ledger.folder.location(""), manifest, units=units)] if units else []
