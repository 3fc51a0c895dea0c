"""Whether an ETag counts as part of a remote file's version."""

import os

ADVICE_ON_REPLICAS = (
    ". If its server has several copies that differ only in their ETags, set WDSPREP_IGNORE_ETAGS=1 to go by size alone"
)


def ignores_etags() -> bool:
    """Whether the user has asked that a file on a web server be known by its size alone."""
    return os.environ.get("WDSPREP_IGNORE_ETAGS", "").lower() in ("1", "true", "yes", "on")
