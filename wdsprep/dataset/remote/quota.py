"""Whether a server may be asked for single samples, which costs it a request for each.

The Hub allows a few thousand requests in five minutes, which single samples would use up in seconds. Any other server
is taken to have a quota once it says "too many requests".
"""

import contextlib
import time
from pathlib import Path
from urllib.parse import urlsplit

from wdsprep.storage.addresses import fingerprint, is_http, scrub

_HUB_HOSTS = ("huggingface.co", "hf.co")


def _is_the_hub(url: str) -> bool:
    if not is_http(url):
        return url.startswith("hf://")
    from wdsprep.storage.http.session import hub_endpoint

    return urlsplit(url).hostname in _HUB_HOSTS or f"{url}/".startswith(f"{hub_endpoint()}/")


class RequestQuota:
    """One server's. The processes that share a cache tell each other through a file in `folder`."""

    def __init__(self, url: str, folder: Path) -> None:
        url = scrub(url)
        self._mark = folder / f"quota-{fingerprint(urlsplit(url).netloc)}"
        self._began = time.time()  # an older mark is from an earlier training run
        self._is_known = _is_the_hub(url)

    def note_refusal(self) -> None:
        self._is_known = True
        with contextlib.suppress(OSError):  # each other process then learns it from a refusal of its own
            self._mark.parent.mkdir(parents=True, exist_ok=True)
            self._mark.touch()

    def applies(self) -> bool:
        if not self._is_known:
            with contextlib.suppress(OSError):
                self._is_known = self._mark.stat().st_mtime >= self._began
        return self._is_known
