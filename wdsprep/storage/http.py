"""Large files over HTTP. No message here holds a URL: it might be signed."""

import email.utils
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from wdsprep.errors import NotDamage, SourceError, TransientError, Unreachable
from wdsprep.records import Basis, Version
from wdsprep.storage.retry import network_timeout, retrying

_local = threading.local()


class Refused(Unreachable):
    """An answer that another try would not change."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"the server answers {response.status_code} {response.reason}")
        self.status, self.headers = response.status_code, response.headers


def _session() -> requests.Session:
    if getattr(_local, "process", None) != os.getpid():  # a forked worker must not share its parent's sockets
        _local.process, _local.session = os.getpid(), requests.Session()
    return _local.session


def hub_endpoint() -> str:
    from huggingface_hub import constants

    return constants.ENDPOINT.rstrip("/")


def _authorization(url: str) -> dict[str, str]:
    """The Hub's token, for the Hub alone. requests drops the header on a redirect to another host."""
    from huggingface_hub import get_token

    is_the_hub = urlsplit(url)[:2] == urlsplit(hub_endpoint())[:2]
    if is_the_hub and (token := get_token()):
        return {"Authorization": f"Bearer {token}"}
    return {}


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def requested_pause(headers: Mapping[str, str]) -> float:
    """From Retry-After, or from the RateLimit header that the Hub sends."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if date := email.utils.parsedate_tz(value):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0.0


def _get(url: str, span: str | None) -> requests.Response:
    headers = {"Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span}"
    try:
        response = _session().get(url, headers=headers | _authorization(url), stream=True, timeout=network_timeout())
    except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
        raise TransientError(f"cannot reach {urlsplit(url).hostname} ({type(error).__name__})") from None
    except (requests.RequestException, ValueError) as error:
        raise SourceError(f"the request failed ({type(error).__name__})") from None
    if response.status_code not in (200, 206):
        response.close()
        if is_transient(response.status_code):
            raise TransientError(str(Refused(response)), requested_pause(response.headers))
        raise Refused(response)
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


def read_url(url: str, span: tuple[int, int] | None) -> bytes:
    """One try at a small file, or at a range of a large one. Empty if the server does not give that range."""
    with _get(url, span and f"{span[0]}-{span[1] - 1}") as response:
        if span and (response.status_code != 206 or _describe(response)[0] != span[0]):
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


class HttpDownload:
    """One response. It always starts from the original URL, since a redirect's target may work only once."""

    def __init__(self, url: str, offset: int, expected: dict[str, int | str | None]) -> None:
        """`expected` holds `size` and `version`. What it lacks is learnt here, and holds from then on."""
        self._response = _get(url, f"{offset}-" if offset else None)
        try:
            self.position, size, stamp = _describe(self._response)
            for name, value in (("size", size), ("version", stamp.text)):
                if value and (known := expected.get(name) or value) != value:
                    raise NotDamage(f"it changed while the job was running ({known}, now {value})")
                expected[name] = expected.get(name) or value
            if self.position > offset:
                raise SourceError("the server answers with another range than the one asked for")
        except SourceError:
            self.close()
            raise

    def read(self, size: int) -> bytes:
        try:
            data = self._response.raw.read1(size, decode_content=False)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise TransientError(f"the connection broke at byte {self.position:,} ({type(error).__name__})") from None
        self.position += len(data)
        return data

    def close(self) -> None:
        self._response.close()
