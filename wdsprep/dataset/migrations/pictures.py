"""What tells which picture a sample of format 1 shows. Its record has no `sha256`."""

import posixpath
from collections.abc import Mapping
from typing import Any


def measured_sha256(measures: Mapping[str, Any]) -> str:
    """Empty unless the dataset was measured."""
    return measures.get("sha256", "")


def picture_name(record: Mapping[str, Any]) -> str:
    """Equal for all samples of one file, wherever their source lies. Empty if the record is anonymous."""
    if record["url"]:
        return record["url"]
    if record["source_key"]:
        return f"{posixpath.basename(record['source'])}/{record['source_key']}"
    return ""
