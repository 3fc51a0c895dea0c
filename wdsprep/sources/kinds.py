"""The registry of sources. A new kind is a file with a `Source` in it, and a line here."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Kind:
    source: str  # MODULE:CLASS. It is imported when it is first needed, since some bring large libraries.
    suffixes: tuple[str, ...] = ()  # by which a file's name tells this kind
    first_bytes: bytes | None = None  # by which its content does
    plural: str = ""  # given for an archive of samples: a folder of such files, or a list of them, stands for them all


_TARS = ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst"
_TEXT_TABLES = tuple(f".{text}{packed}" for text in ("csv", "tsv", "jsonl") for packed in ("", ".gz", ".zst"))

KINDS = {
    "tar": Kind("wdsprep.sources.tars.source:Tars", _TARS, plural="tars"),
    "parquet": Kind("wdsprep.sources.tables.parquet:Parquet", (".parquet", ".pq"), b"PAR1", "parquet files"),
    "arrow": Kind("wdsprep.sources.tables.arrow:Arrow", (".arrow",), plural="Arrow files"),
    "zip": Kind("wdsprep.sources.trees.zips:Zips", (".zip",), b"PK\x03\x04", "zips"),
    "folder": Kind("wdsprep.sources.trees.folders:Folders"),
    "urls": Kind("wdsprep.sources.tables.urls.source:UrlLists", _TEXT_TABLES),
    "coco": Kind("wdsprep.sources.tables.coco:Coco"),
    "nested": Kind("wdsprep.sources.tars.nested:NestedTars"),
    "prepared": Kind("wdsprep.deriving.samples:PreparedShards"),
    "revisit": Kind("wdsprep.deriving.revisit:Revisits"),
    "void": Kind("wdsprep.sources.base:Void"),
}
PREPARED = "prepared"  # a shard of a prepared dataset
REVISIT = "revisit"  # an original source that is read again for a prepared dataset
NESTED = "nested"  # a tar of tars, told by its content
VOID = "void"  # a planned slice that its source lost before it was encoded
SHARDS = "shards"  # a text file that lists other sources, so it has no units of its own


def nameable_kinds() -> list[str]:
    """What `--kind` takes."""
    return [*(name for name in KINDS if name not in (PREPARED, REVISIT, NESTED, VOID)), SHARDS]


def kind_by_name(name: str) -> str | None:
    for kind, entry in KINDS.items():
        if name.lower().endswith(entry.suffixes):
            return kind
    return None


def without_archive_suffix(name: str) -> str:
    suffix = next((suffix for suffix in (*_TARS, ".zip") if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]
