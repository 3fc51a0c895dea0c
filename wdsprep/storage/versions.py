"""Two versions of a remote file that read differently, and yet stand for the same bytes."""

import os
import re

from wdsprep.storage.addresses import is_http

_REPLICAS = (
    "If its server has several copies that differ only in their ETags, set WDSPREP_IGNORE_ETAGS=1 to go by size alone"
)


def ignores_etags() -> bool:
    """Whether the user has asked that a file on a web server be known by its size alone."""
    return os.environ.get("WDSPREP_IGNORE_ETAGS", "").lower() in ("1", "true", "yes", "on")


def _differ_only_in_etags(source: str, planned: str, now: str) -> bool:
    size = re.match(r"\d+ bytes", planned)
    return is_http(source) and size is not None and now.startswith(size[0])


def _has_gcs_etag(source: str, planned: str) -> bool:
    """Asks the store whether the object has the very etag that the first release planned it with."""
    if not (source.startswith(("gs://", "gcs://")) and ", etag " in planned):
        return False
    from wdsprep.storage.objects import files as objects
    from wdsprep.storage.objects import gcs

    try:
        info = objects.info_of(source)
    except OSError:  # then it counts as changed, which loses nothing
        return False
    return planned == f"{info['size']} bytes, etag {info.get('etag')}" and not gcs.content_encoding(info)


def is_unchanged(source: str, planned: str, now: str) -> bool:
    """Takes a source's name, and the texts of the version that was planned and of the one that is listed now."""
    if planned == now:
        return True
    if _differ_only_in_etags(source, planned, now):
        return ignores_etags()
    return _has_gcs_etag(source, planned)


def advice(source: str, planned: str, now: str) -> str:
    """A sentence to append to the message that a source has changed. Empty unless it may not have."""
    if _differ_only_in_etags(source, planned, now):
        return f". {_REPLICAS}"
    return ""
