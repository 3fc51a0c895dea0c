"""Large files over HTTP. No message here holds a URL: it might be signed."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from wdsprep.errors import NotDamage, SourceError, TransientError, Unreachable
from wdsprep.records import Basis, Span, Version
from wdsprep.storage.http import session
from wdsprep.storage.http.answers import Refused, fault_of
from wdsprep.storage.retry import retrying
from wdsprep.storage.versions import ADVICE_ON_REPLICAS, ignores_etags

_LARGEST_PLAIN_DOWNLOAD = 50 * 10**9  # above this, the Hub's CDN answers 400 unless the range has an end
_RANGE_BYTES = 10 * 10**9
_TRIES_FOR_A_REPLICA = 10


def _get(url: str, span: str | None) -> requests.Response:
    headers = {"Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span}"
    try:
        response = session.get(url, headers)
    except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
        if fault := session.certificate_fault(error):
            raise Unreachable(fault) from None
        raise TransientError(f"cannot reach {urlsplit(url).hostname} ({type(error).__name__})") from None
    except (requests.RequestException, ValueError) as error:
        raise SourceError(f"the request failed ({type(error).__name__})") from None
    if response.status_code not in (200, 206):
        response.close()
        raise fault_of(response)
    return response


def get_json(url: str) -> tuple[Any, str]:
    """One page of an API's answer, and the next page's URL if there is one."""

    def attempt() -> tuple[Any, str]:
        with _get(url, None) as response:
            try:
                return response.json(), response.links.get("next", {}).get("url", "")
            except requests.RequestException as error:
                raise TransientError(f"the answer is cut off, or no JSON ({type(error).__name__})") from None

    return retrying(attempt)


def _stamp(headers: Mapping[str, str]) -> Version:
    etag = headers.get("ETag", "").removeprefix("W/").strip('"')
    if etag:
        return Version(f"ETag {etag}", Basis.ETAG)
    return Version(headers.get("Last-Modified", ""))


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _describe(response: requests.Response) -> tuple[int, int | None, Version]:
    """Where the body starts, the whole file's size, and its stamp."""
    headers = response.headers
    if response.status_code == 200:  # the server has ignored any range
        return 0, _number(headers.get("Content-Length", "")), _stamp(headers)
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", "").strip())
    if not span:
        raise SourceError("the server answers a range without saying which")
    return int(span[1]), _number(span[2]), _stamp(headers)


def read_url(url: str, span: Span | None) -> bytes:
    """One try at a small file, or at a range of a large one. Empty if the server does not give that range."""
    start, stop = span or (0, None)
    try:
        response = _get(url, span and (str(start) if stop is None else f"{start}-{stop - 1}"))
    except Refused as refusal:
        if not span or refusal.status not in (400, 416):
            raise
        if stop is not None:
            return b""
        response = _get(url, None)  # the server knows no range from the end, or the file is empty
    with response:
        if stop is not None and (response.status_code != 206 or _describe(response)[0] != start):
            return b""
        try:
            return response.content
        except requests.RequestException as error:
            raise TransientError(f"the connection broke ({type(error).__name__})") from None


def stat(url: str) -> tuple[int | None, Version]:
    """Size and stamp. It asks with GET, because a signature holds for one method only."""
    try:
        with retrying(lambda: _get(url, "0-0")) as response:
            if response.headers.get("Content-Length") == "1":
                response.raw.drain_conn()  # so that the connection can be used again
            return _describe(response)[1:]
    except Refused as refusal:
        if refusal.status == 416:
            return 0, Version()
        raise


def _span_from(offset: int, size: int | None) -> str | None:
    """The range to ask for. Where it ends before the file does, `Resuming` asks for the next one."""
    if size and size > _LARGEST_PLAIN_DOWNLOAD:
        stop = min(size, (offset // _RANGE_BYTES + 1) * _RANGE_BYTES)
        return f"{offset}-{stop - 1}"
    if offset:
        return f"{offset}-"
    return None


@dataclass
class Expected:
    """What every response for one file must state. What is not yet known is learnt from the first that states it."""

    size: int | None
    stamp: str
    is_pinned: bool = False  # the URL names one version, so the stamp does not matter

    def has_size(self, size: int | None) -> bool:
        return not (self.size and size) or self.size == size

    def has_stamp(self, stamp: str, size: int | None) -> bool:
        if self.is_pinned or (ignores_etags() and self.size and size):
            return True
        return not (self.stamp and stamp) or self.stamp == stamp


def _get_version(url: str, span: str | None, expected: Expected) -> requests.Response:
    """A response of the expected version. Raises NotDamage if the server has that version no more.

    The replicas behind one name may each have an ETag of their own. So while only that differs, the server is asked
    again, on a new connection. No byte is taken from a response with another ETag.
    """
    for _ in range(_TRIES_FOR_A_REPLICA):
        with contextlib.ExitStack() as unless_taken:
            response = unless_taken.enter_context(_get(url, span))
            _, size, stamp = _describe(response)
            if not expected.has_size(size):
                break
            if expected.has_stamp(stamp.text, size):
                expected.size, expected.stamp = expected.size or size, expected.stamp or stamp.text
                unless_taken.pop_all()
                return response
    planned, now = Version(expected.stamp, size=expected.size).text, Version(stamp.text, size=size).text
    advice = ADVICE_ON_REPLICAS if size and size == expected.size else ""
    raise NotDamage(f"it changed while the job was running ({planned}, now {now}){advice}")


def check_version(url: str, expected: Expected) -> None:
    """Raises NotDamage if the server has that version no more."""
    retrying(lambda: _get_version(url, "0-0", expected)).close()


class HttpDownload:
    """One response. It always starts from the original URL, since a redirect's target may work only once."""

    def __init__(self, url: str, offset: int, expected: Expected) -> None:
        self._response = _get_version(url, _span_from(offset, expected.size), expected)
        self.position, _, _ = _describe(self._response)
        if self.position > offset:
            self.close()
            raise SourceError("the server answers with another range than the one asked for")

    def read(self, size: int) -> bytes:
        try:
            data = self._response.raw.read1(size, decode_content=False)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise TransientError(f"the connection broke at byte {self.position:,} ({type(error).__name__})") from None
        self.position += len(data)
        return data

    def close(self) -> None:
        self._response.close()
