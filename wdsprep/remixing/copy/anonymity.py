"""`--anonymous`: what is left of a sample's record, and of the manifest's names."""

import json
import posixpath
import re
from typing import Any

from wdsprep.storage.addresses import is_url, scrub

_BLANKS = {"source": "", "source_key": "", "url": "", "meta": "{}"}
_GEOMETRY = ("width", "height", "crop", "crop_top_left", "size")
_LOCAL_PATH = re.compile(r"(?P<library>timm:(?:[^/]+/)?|open_clip:(?:[^/]+/)?)?~?/.+", re.DOTALL)
_HIDDEN = "/anonymous"  # an absolute path, so that no working directory is ever put before it


def anonymous_record(member: bytes) -> bytes:
    """Only fields that are known to be harmless stay. The others are blank, so that readers still find them."""
    record = json.loads(member)
    harmless = {name: value for name, value in record.items() if name in _GEOMETRY or name in _BLANKS}
    return json.dumps(harmless | _BLANKS).encode()


def without_paths(value: Any) -> Any:
    """JSON in which each local path and URL is cut down to its last name. Names on the Hub stay."""
    if isinstance(value, dict):
        return {name: without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    if is_url(value):
        return f"{_HIDDEN}/{posixpath.basename(scrub(value).rstrip('/'))}"
    path = _LOCAL_PATH.fullmatch(value)
    if path:
        return f"{path['library'] or ''}{_HIDDEN}/{posixpath.basename(value)}"
    return value
