"""Single images from strangers' servers: small, many, and each with a deadline."""

import functools
import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from wdsprep.errors import Rejected, TransientError
from wdsprep.processes import in_background
from wdsprep.storage import retry
from wdsprep.storage.addresses import is_http
from wdsprep.storage.http.content_encoding import decoded
from wdsprep.storage.http.files import is_transient, requested_pause
from wdsprep.storage.http.session import certificate_fault
from wdsprep.storage.liveness import limited_wait

UNREACHABLE = "download_unreachable"  # may pass, unlike `download_failed`
_DEADLINE_IN_TIMEOUTS = 6
_LONGEST_PAUSE = 60
_OUTAGE_RUN = 200


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    """Without the handlers for file: and ftp:, which a list or a redirect could otherwise reach."""
    opener, r = urllib.request.OpenerDirector(), urllib.request
    for handler in (r.ProxyHandler, r.HTTPHandler, r.HTTPSHandler, r.HTTPRedirectHandler, r.UnknownHandler):
        opener.add_handler(handler())
    opener.add_handler(r.HTTPDefaultErrorHandler())
    opener.add_handler(r.HTTPErrorProcessor())
    return opener


@dataclass(frozen=True)
class Fetcher:
    timeout: float
    tries: int
    max_bytes: int
    user_agent: str = "wdsprep"
    opts_out: Callable[[Any], bool] | None = None  # takes a response's headers

    @property
    def longest_seconds(self) -> float:
        return self.tries * (self.timeout * _DEADLINE_IN_TIMEOUTS + _LONGEST_PAUSE) + 2**self.tries

    def _check_size(self, data: bytes | bytearray) -> None:
        if len(data) > self.max_bytes:
            raise Rejected("too_large", f"the download exceeds limits.member_bytes ({self.max_bytes:,})")

    def _download(self, url: str, deadline: float) -> bytes:
        request = urllib.request.Request(
            quote(url, safe="%/:=&?~#+!$,;'@()*[]|"), None, {"User-Agent": self.user_agent}
        )
        with _opener().open(request, timeout=self.timeout) as response:
            if self.opts_out and self.opts_out(response.headers):
                raise Rejected("opted_out", "the server's X-Robots-Tag forbids this use")
            data = bytearray()
            while time.monotonic() < deadline and (chunk := response.read1(2**16)):
                data += chunk
                self._check_size(data)
            if response.length or time.monotonic() >= deadline:
                raise TransientError("the download was cut off or too slow")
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
        except urllib.error.HTTPError as error:
            error.close()
            if is_transient(error.code):
                raise TransientError(f"HTTP {error.code}", requested_pause(error.headers)) from None  # type: ignore[arg-type]
            raise Rejected("download_failed", f"HTTP {error.code}") from None
        except (ValueError, http.client.InvalidURL):
            raise Rejected("bad_url", "the URL is malformed") from None
        except (OSError, http.client.HTTPException) as error:
            if fault := certificate_fault(error):  # another try would not help, but it may be our fault, like an outage
                raise Rejected(UNREACHABLE, fault) from None
            raise TransientError(str(getattr(error, "reason", error)) or "timed out") from None

    def __call__(self, url: str) -> bytes:
        """Raises Rejected."""
        if not is_http(url):
            raise Rejected("bad_url", f"{url[:80]!r} is not an http or https URL")
        try:
            return retry.retrying(lambda: self._attempt(url), self.tries, _LONGEST_PAUSE)
        except TransientError as fault:
            raise Rejected(UNREACHABLE, str(fault)) from None


def is_outage(reasons: list[str | None], whole: bool) -> bool:
    """Whether a unit's downloads, None for each success, speak of our network and not of dead links.

    `whole` says that all its rows were tried. The few that a filter leaves may well all be dead.
    """
    reasons = [reason for reason in reasons if reason not in ("bad_url", "opted_out")]
    if all(reasons) and (len(reasons) >= 20 or (whole and reasons.count(UNREACHABLE) > 1)):
        return True
    return reasons[-_OUTAGE_RUN:].count(UNREACHABLE) == _OUTAGE_RUN
