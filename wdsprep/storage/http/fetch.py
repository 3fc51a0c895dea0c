"""Single images from strangers' servers: small, many, and each with a deadline."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import requests
import urllib3

from wdsprep.errors import Rejected, TransientError
from wdsprep.processes import in_background
from wdsprep.storage.addresses import is_http, without_credentials
from wdsprep.storage.http.answers import Refused, fault_of
from wdsprep.storage.http.content_encoding import decoded
from wdsprep.storage.http.public_hosts import PublicHostsOnly
from wdsprep.storage.http.session import Session, SystemTrust, certificate_fault, login_of
from wdsprep.storage.liveness import limited_wait
from wdsprep.storage.retry import retrying

UNREACHABLE = "download_unreachable"  # may pass, unlike `download_failed`
_DEADLINE_IN_TIMEOUTS = 6
_LONGEST_PAUSE = 60


def _anonymous(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Keeps requests from sending a stranger the default password of .netrc."""
    return request


def _skip_body_of_redirect(response: requests.Response, **_: Any) -> None:
    """requests would read all of it, however long it is."""
    if response.is_redirect:
        response.close()


def _first_cause(error: BaseException) -> str:
    """The errors around it repeat the URL."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return without_credentials(str(error)) or "timed out"


@dataclass(frozen=True)
class Fetcher:
    timeout: float
    tries: int
    max_bytes: int
    private_hosts: bool = False  # whether a URL may lead to a private, loopback or link-local address
    user_agent: str = "wdsprep"
    opts_out: Callable[[Any], bool] | None = None  # takes a response's headers

    @property
    def longest_seconds(self) -> float:
        return self.tries * (self.timeout * _DEADLINE_IN_TIMEOUTS + _LONGEST_PAUSE) + 2**self.tries

    def _check_size(self, data: bytes | bytearray) -> None:
        if len(data) > self.max_bytes:
            raise Rejected("too_large", f"the download exceeds limits.member_bytes ({self.max_bytes:,})")

    def _download(self, url: str, deadline: float) -> bytes:
        """Each has a session of its own, so that no cookie passes from one row to another."""
        headers = {"User-Agent": self.user_agent, "Accept-Encoding": "identity"}
        with Session(SystemTrust() if self.private_hosts else PublicHostsOnly()) as session:
            session.auth = login_of(url) or _anonymous
            session.hooks["response"].append(_skip_body_of_redirect)
            with session.get(url, headers=headers, stream=True, timeout=self.timeout) as response:
                return self._content(response, deadline)

    def _content(self, response: requests.Response, deadline: float) -> bytes:
        if response.status_code >= 300:
            raise fault_of(response)
        if self.opts_out and self.opts_out(response.raw.headers):
            raise Rejected("opted_out", "the server's X-Robots-Tag forbids this use")
        data = bytearray()
        while chunk := response.raw.read1(2**16, decode_content=False):
            data += chunk
            self._check_size(data)
            if time.monotonic() >= deadline:
                raise TransientError("the download is too slow")
        content = decoded(bytes(data), response.headers.get("Content-Encoding", ""), self.max_bytes + 1)
        self._check_size(content)
        return content

    def _attempt(self, url: str) -> bytes:
        """In a thread that can be left behind: a timeout alone never ends a server that trickles headers."""
        seconds = self.timeout * _DEADLINE_IN_TIMEOUTS
        result = in_background(lambda: self._download(url, time.monotonic() + seconds))
        try:
            with limited_wait():
                return result.result(seconds)
        except Refused as refusal:
            raise Rejected("download_failed", str(refusal)) from None
        except requests.TooManyRedirects:
            raise Rejected("download_failed", "its redirects do not end") from None
        except ValueError:
            raise Rejected("bad_url", "the URL is malformed, or redirects to one that is not http or https") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            if fault := certificate_fault(error):  # another try would not help, but it may be our fault, like an outage
                raise Rejected(UNREACHABLE, fault) from None
            raise TransientError(_first_cause(error)) from None

    def __call__(self, url: str) -> bytes:
        """Raises Rejected."""
        if not is_http(url):
            raise Rejected("bad_url", f"{without_credentials(url)[:80]!r} is not an http or https URL")
        try:
            return retrying(lambda: self._attempt(url), self.tries, _LONGEST_PAUSE)
        except TransientError as fault:
            raise Rejected(UNREACHABLE, str(fault)) from None
