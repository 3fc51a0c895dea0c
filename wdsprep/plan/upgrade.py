"""Brings a plan that the first release stored into today's layout. The file itself is never rewritten."""

import re
from typing import Any

from wdsprep.records import Basis

_BASES = {
    Basis.COMMAND: "^command ",
    Basis.LOCAL_TIME: r", modified -?\d+ ns$",
    Basis.ETAG: "ETag ",
    Basis.DIGEST: "(blob|digest|sha256) ",
}


def _basis(version: str) -> Basis:
    return next((basis for basis, pattern in _BASES.items() if re.search(pattern, version)), Basis.OTHER)


def upgraded(plan: dict[str, Any]) -> dict[str, Any]:
    """That release listed the copied encoders apart from the columns, and kept a version's basis in its text."""
    if "copied" not in plan:
        return plan
    is_derived = plan["units"][0][0] == "prepared"
    columns = []
    for column in plan["columns"]:
        info = column["info"]
        is_copied = info.get("encoder") in plan["copied"] or column["dtype"] in ("image", "json")
        entry = {name: column[name] for name in ("member", "dtype", "shape")}
        columns.append(entry | info | {"copied": is_derived and is_copied})
    return plan | {"columns": columns, "units": [[*unit, _basis(unit[2])] for unit in plan["units"]]}
