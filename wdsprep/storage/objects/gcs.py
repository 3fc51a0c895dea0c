"""Where Google Cloud Storage and its client, gcsfs, differ from the other stores."""

import logging
from collections.abc import Mapping
from typing import Any

PROTOCOLS = ("gs", "gcs")


def filesystem(**options: Any) -> Any:
    """gcsfs's plain class. Its default class also speaks gRPC, which hangs in a forked process."""
    from gcsfs.core import GCSFileSystem

    log = logging.getLogger("gcsfs")
    if not log.handlers:  # or else Python prints a traceback for each error, which gcsfs logs before it raises it
        log.addHandler(logging.NullHandler())
    return GCSFileSystem(**options)


def is_denial(error: Exception) -> bool:
    """gcsfs raises its own HttpError for 401, and a plain OSError for 403."""
    return getattr(error, "code", None) == 401 or str(error).startswith("Forbidden: ")


def is_object(info: Mapping[str, Any]) -> bool:
    return info.get("kind") == "storage#object" and bool(info.get("generation"))


def content_encoding(info: Mapping[str, Any]) -> str:
    """Empty for an object that is read as it is stored. Any other is listed with its compressed size."""
    encoding = info.get("contentEncoding") or ""
    if encoding.lower() == "identity":
        return ""
    return encoding
