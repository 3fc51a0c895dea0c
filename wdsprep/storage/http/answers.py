"""What a server's status and headers say about trying again."""

import email.utils
import re
import time
from collections.abc import Mapping

import requests

from wdsprep.errors import TransientError, Unreachable
from wdsprep.storage.retry import TooManyRequests


class Refused(Unreachable):
    """An answer that another try would not change."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"the server answers {response.status_code} {response.reason}")
        self.status, self.headers = response.status_code, response.headers


def _is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def _requested_pause(headers: Mapping[str, str]) -> float:
    """From Retry-After, or from the RateLimit header that the Hub sends."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if date := email.utils.parsedate_tz(value):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0.0


def fault_of(response: requests.Response) -> Unreachable:
    """For an answer that is no success: a TransientError if it may pass, and otherwise Refused."""
    refusal = Refused(response)
    if not _is_transient(refusal.status):
        return refusal
    kind = TooManyRequests if refusal.status == 429 else TransientError
    return kind(str(refusal), _requested_pause(response.headers))
