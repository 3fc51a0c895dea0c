"""`--anonymous`: what is left of a sample's record, and of the manifest's names."""

import posixpath
import re
from typing import Any

from wdsprep.dataset.identity import IDENTITY_FIELD, VIEW_IDENTITIES, Identity, identity_of, view_identities
from wdsprep.media.images.likeness import VIEW_MEASURES
from wdsprep.records import CLIP
from wdsprep.storage.addresses import is_url, scrub

_BLANKS = {"source": "", "source_key": "", "url": "", "meta": "{}", "sha256": ""}
_HARMLESS = ("width", "height", "crop", "crop_top_left", "size", "first_key", "repeats", CLIP)
_LOCAL_PATH = re.compile(r"(?P<library>timm:(?:[^/]+/)?|open_clip:(?:[^/]+/)?)?~?/.+", re.DOTALL)
_HIDDEN = "/anonymous"  # an absolute path, so that no working directory is ever put before it


def anonymous_record(record: dict[str, Any], measures: dict[str, Any], secret: bytes) -> dict[str, Any]:
    """Only fields that are known to be harmless stay. The others are blank, so that readers still find them.

    A file's hash can be looked up, so the picture's identity stands in for it, which is enough for a later split or
    takedown. One that follows from a name could be found by trying names, so it is mixed with the `secret`.
    """
    harmless = {name: value for name, value in record.items() if name in _HARMLESS or name in _BLANKS} | _BLANKS
    if of_views := view_identities(record, measures):
        harmless[VIEW_IDENTITIES] = of_views
    identity = identity_of(record, measures)
    if identity and not identity.is_proved:
        identity = Identity.guessed_from(secret + identity.digest)
    return harmless | ({IDENTITY_FIELD: str(identity)} if identity else {})


def anonymous_measures(measures: dict[str, Any]) -> dict[str, Any]:
    """Without the files' hashes, for which the record has stand-ins."""
    of_views = {view: anonymous_measures(own) for view, own in measures.get(VIEW_MEASURES, {}).items()}
    return measures | {"sha256": ""} | ({VIEW_MEASURES: of_views} if of_views else {})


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
