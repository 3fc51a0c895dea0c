"""Finds a row's picture among the downloads of its list's other versions, since its link may have died meanwhile.

A picture is the row's if it came from the very same URL, or from a row that said the same but for its credentials,
if the URL's path names the picture.
"""

import json
from collections.abc import Collection, Iterator, Sequence

from wdsprep.dataset import layout
from wdsprep.sources.spec import DownloadSpec
from wdsprep.sources.tables.urls.dropping import LISTS
from wdsprep.sources.tables.urls.raw import Download, Picture, read_receipt, still_there, url_mark
from wdsprep.sources.tables.urls.rows import Link
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, names_a_picture
from wdsprep.storage.output.database import build_database, query

_SCHEMA = "CREATE TABLE rows (url_mark TEXT, row_mark TEXT, picture TEXT)"
_INDEXES = ("CREATE INDEX by_url ON rows (url_mark)", "CREATE INDEX by_row ON rows (row_mark)")


def _directory(series: str) -> str:
    return f"{layout.STATE}/versions/{series}"


def note_version(raw: Folder, series: str, version: str) -> None:
    """A series is the lists of one base name and one set of download settings. `version` begins its receipts' names."""
    if not raw.exists(name := f"{_directory(series)}/{version}"):
        raw.create(name, b"")


def marked(picture: Picture, link: Link) -> Picture:
    return picture._replace(url_mark=url_mark(link.address), row_mark=fingerprint(link.sample.meta, 24))


def _index_rows(raw: Folder, receipts: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    for name in receipts:
        if receipt := read_receipt(raw, name):
            yield from ((x.url_mark, x.row_mark, json.dumps(x)) for x in receipt.pictures.values())


def receipts_of(raw: Folder, beginnings: Collection[str]) -> list[str]:
    names = raw.names() if beginnings else []
    return sorted(x.removesuffix(".json") for x in names if x.endswith(".json") and x.startswith(tuple(beginnings)))


def of_any_selection(raw: Folder, name: str) -> Download:
    """All that is there of one unit, whichever of its rows were wanted."""
    receipts = [receipt for other in receipts_of(raw, [name]) if (receipt := read_receipt(raw, other))]
    pictures = {row: x for receipt in receipts for row, x in still_there(raw, receipt.pictures).items()}
    return Download(pictures=pictures, failures={row: x for each in receipts for row, x in each.failures.items()})


def index_other_versions(raw: Folder, series: str, version: str) -> str:
    """Once per job. Returns the name of the index in the raw folder, or "" if they have no downloads."""
    receipts = receipts_of(raw, set(raw.names(_directory(series))) - {version})
    if not receipts:
        return ""
    name = f"{LISTS}/{fingerprint(' '.join(receipts))}.sqlite"
    build_database(raw, name, _SCHEMA, _index_rows(raw, receipts), _INDEXES)
    return name


def find_pictures(links: Sequence[Link], raw: Folder, index: str, settings: DownloadSpec) -> dict[str, Picture]:
    """By row, for those that have one."""
    if not (index and links):
        return {}
    path, found = raw.local_copy(index), dict[str, Picture]()
    url_says_all = not (settings.bbox_col or settings.verify_hash)  # these make other cells count too

    def select(column: str, mark: str) -> list[Picture]:
        rows = query(path, f"SELECT picture FROM rows WHERE {column} = ? ORDER BY rowid LIMIT 1000", mark)
        return [Picture(*json.loads(text)) for (text,) in rows]

    for link in links:
        same_url = select("url_mark", url_mark(link.address)) if url_says_all else []
        pictures = same_url[:1] or select("row_mark", fingerprint(link.sample.meta, 24))
        if not names_a_picture(link.sample.url):  # what was taken for a credential may name it
            pictures = [picture for picture in pictures if picture.url_mark == url_mark(link.address)]
        if len({picture.checksum for picture in pictures}) == 1:  # else only the credentials told them apart
            size = pictures[0].original_size
            found[link.row] = marked(pictures[0]._replace(original_size=size and (size[0], size[1])), link)
    return still_there(raw, found)
