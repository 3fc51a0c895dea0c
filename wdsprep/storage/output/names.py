"""The files that an output folder needs for itself, whatever it holds."""

STATE = ".wdsprep"
TEMPORARY = f"{STATE}/tmp"
LOCK = f"{STATE}/lock"
LOCK_GATE = f"{STATE}/locks/gate"

_UNIT_LOCKS = 64  # units whose numbers differ by a multiple of this share a lock file


def unit_lock_name(unit: int) -> str:
    return f"{STATE}/locks/{unit % _UNIT_LOCKS:02d}"
