"""How the models ran in a job that 0.1.0 or 0.2.0 began, so that it goes on with the same batch size and precision."""

import contextlib
import json

from wdsprep.storage import Folder


def earlier_tuning(folder: Folder, name: str) -> str:
    """Today's JSON for the record of that name, or nothing. Those releases kept one for each value of `--compile`."""
    for flag in ("auto", "on", "off"):
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # there is none, or it is damaged
            record = json.loads(folder.read(f"{name.removesuffix('.json')}-compile-{flag}.json") or b"")
            if "precisions" in record:  # 0.1.0, whose empty variant may mean that no other form was tried
                forms = record.get("variants", {})
                record["choices"] = {
                    encoder: {"precision": precision, "form": forms.get(encoder) or None}
                    for encoder, precision in record["precisions"].items()
                }
            return json.dumps(record)
    return ""
