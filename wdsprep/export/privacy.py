"""What a published dataset leaves out: where and by whom a photo was taken, local paths, and credentials."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from wdsprep.dataset.manifest import Manifest
from wdsprep.storage.addresses import without_credentials

# A field of a source's metadata is private if its name has one of these words, as in `exif` or `GPSLatitude`.
_PRIVATE_WORDS = {
    *("exif", "xmp", "iptc", "makernote", "serial", "serialnumber"),
    *("gps", "gpsinfo", "geo", "geotag", "geolocation", "geohash", "location", "coordinates", "geometry"),
    *("latitude", "longitude", "altitude", "lat", "lon", "lng", "latlon", "latlng"),
}
# The same for whole names, without their case and punctuation. These are EXIF's tags where a tool has flattened them.
_PRIVATE_NAMES = re.compile(
    r"gps.*|exif.*|makernotes?|(camera)?ownername|hostcomputer|imageuniqueid|usercomment|capturedevice"
    r"|(subsec|offset|date)time(original|digitized)|datetaken|createdate"
)
# Some tools store a tag's name as a value, as in `{"name": "GPSLatitude", "value": 48.86}`, or all tags as one text.
_GPS_TAG = re.compile(r"(?:\w{1,16}[ :])?GPS ?(?:Lat|Lon|Alt|Info|Pos|Dest|Coord)\w*")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_ELIDED = ".../"  # stands for the folders of a path. No model on the Hub has such a name.
_PUBLIC_PROTOCOLS = ("http", "https", "hf")
_URL = re.compile(r"(?P<protocol>[a-zA-Z][\w+.-]{0,31})://[^\s'\"<>]+")
_ROOT = r"(?:~\w*/|/(?=[^\s/])|[A-Za-z]:[\\/]|\\\\)"
# A model may have its library before its path, as in `timm:vit_base//models/vit.pt`.
_WHOLE_PATH = re.compile(rf"(?P<library>[a-z_]{{2,}}:(?:[^/\s]+/)?)?(?P<path>{_ROOT}.*)")
_PATH_IN_TEXT = re.compile(rf"(?<![^\s'\"=(\[,]){_ROOT}[^\s'\"/\\]+[/\\][^\s'\"]+")
_KNOWLEDGE_GRAPH_ID = re.compile(r"/[mg]/[0-9a-z_]+")  # a label of Open Images, such as /m/01g317


def _last_name(path: str) -> str:
    if _KNOWLEDGE_GRAPH_ID.fullmatch(path):
        return path
    return _ELIDED + re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _public_url(found: re.Match[str]) -> str:
    """An address in a bucket tells of the owner's own machines, as a path does."""
    url = without_credentials(found[0])
    return url if found["protocol"].lower() in _PUBLIC_PROTOCOLS else _last_name(url)


def public_text(text: str) -> str:
    """With each absolute path cut down to its last name, and each URL free of credentials."""
    if "/" not in text and "\\" not in text:
        return text
    if whole := _WHOLE_PATH.fullmatch(text.removeprefix("file://")):  # only then can a path hold spaces
        return (whole["library"] or "") + _last_name(whole["path"])
    return _PATH_IN_TEXT.sub(lambda found: _last_name(found[0]), _URL.sub(_public_url, text))


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {public_text(name): _without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return public_text(value) if isinstance(value, str) else value


def public_manifest(manifest: Manifest) -> Manifest:
    """Error messages and examples are free text that quotes the sources, so they go altogether."""
    document: dict[str, Any] = manifest.as_json() | {"examples": {}}
    document["damaged"] = [entry | {"error": ""} for entry in document["damaged"]]
    document["notes"] = {name: count for name, count in manifest.notes.items() if name not in manifest.examples}
    public = _without_paths(document) | {"classes": manifest.classes}
    return Manifest.model_validate(public)


def record_without_credentials(member: bytes) -> bytes:
    return without_credentials(member.decode()).encode()


def _names_a_position(items: Iterable[Any]) -> bool:
    return any(isinstance(item, str) and _GPS_TAG.fullmatch(item) for item in items)


@functools.lru_cache(4096)
def _is_private(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    return not _PRIVATE_WORDS.isdisjoint(words) or bool(_PRIVATE_NAMES.fullmatch("".join(words)))


@dataclass
class PublicRecords:
    """Makes each sample's KEY.json fit to publish."""

    left_out: set[str] = field(default_factory=set)  # the names of the private fields that it has met

    def _of_text(self, text: str) -> str:
        """Metadata is JSON text, and img2dataset puts more JSON text into it."""
        if text.lstrip().startswith(("{", "[")):
            try:
                parsed = json.loads(text)
                public = self._of_value(parsed)
                return text if public == parsed else json.dumps(public)
            except RecursionError:  # what cannot be looked through is not published
                return ""
            except ValueError:
                pass
        if tag := _GPS_TAG.search(text):
            self.left_out.add(tag[0])
            return ""
        return public_text(text)

    def _of_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._of_text(value)
        if not isinstance(value, dict | list):
            return value
        if _names_a_position(value.values() if isinstance(value, dict) else value):
            self.left_out.add("GPS")
            return type(value)()
        if isinstance(value, list):
            return [self._of_value(item) for item in value]
        private = set(filter(_is_private, value))
        self.left_out |= private
        return {public_text(name): self._of_value(item) for name, item in value.items() if name not in private}

    def __call__(self, member: bytes) -> bytes:
        record = json.loads(member)
        public = {name: self._of_value(item) for name, item in record.items()}
        return member if public == record else json.dumps(public).encode()
