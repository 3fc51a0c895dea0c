"""Tells dead links from downloads that fail for a cause on our side, whose unit must not count as done."""

from collections.abc import Sequence

from wdsprep.errors import Rejected, TransientError, Unreachable, UsageError
from wdsprep.sources.base import Context, Damage
from wdsprep.storage.http.fetch import UNREACHABLE
from wdsprep.storage.http.public_hosts import PRIVATE, TO_ALLOW

_MANY = 20
_OUTAGE_RUN = 200
_ALL_PRIVATE = (
    "its URLs all lead to private, loopback or link-local addresses, which are refused. If you trust the list, add "
    f"{TO_ALLOW}. To go on without these rows, add --accept-damaged"
)


def _is_all_private(reasons: list[str | None], whole: bool, is_first: bool) -> bool:
    """A single row says little, unless the list has no other."""
    is_telling = len(reasons) >= _MANY or (whole and (len(reasons) > 1 or is_first))
    return set(reasons) == {PRIVATE} and is_telling


def _is_outage(reasons: list[str | None], whole: bool) -> bool:
    if all(reasons) and (len(reasons) >= _MANY or (whole and reasons.count(UNREACHABLE) > 1)):
        return True
    return reasons[-_OUTAGE_RUN:].count(UNREACHABLE) == _OUTAGE_RUN


def check_downloads(
    outcomes: Sequence[Rejected | None], whole: bool, is_first: bool, context: Context
) -> Unreachable | None:
    """Raises if a unit's downloads, with None for each success, fail as a whole. If that is accepted, returns why.

    `whole` says that all its rows were tried. The few that a filter leaves may well all be dead. `is_first` says that
    the unit begins its list.
    """
    reasons = [x.reason if x else None for x in outcomes if not x or x.reason not in ("bad_url", "opted_out")]
    if _is_all_private(reasons, whole, is_first):
        if context.damage is Damage.REFUSED:
            raise UsageError(f"a URL list cannot be downloaded: {_ALL_PRIVATE}")
        return Unreachable(_ALL_PRIVATE)
    if not _is_outage([reason for reason in reasons if reason != PRIVATE], whole):
        return None
    failures = list(filter(None, outcomes))
    error = TransientError(
        f"{len(failures)} of its {len(outcomes)} downloads failed, as in an outage ({failures[-1].detail})"
    )
    if not context.accepts(error):
        raise error
    return error
