"""Names for remote things that leave their credentials out."""

import hashlib
import os
import re
from urllib.parse import urlsplit

_URL = re.compile(r"[a-zA-Z][\w+.-]*://[^\s'\"]+")
_TAR_WORD = re.compile(r"\.(tar(\.\w+)?|t[gx]z|tbz2|tzst)$", re.IGNORECASE)


def is_url(location: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]*://", location))


def is_http(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def fingerprint(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:length]


def scrub(url: str) -> str:
    """Without user, password and query: any parameter might be a signature."""
    url = re.sub(r"(?<=://)[^/]*@" if is_http(url) else r"(?<=://)[^/:]*:[^/]*@", "", url, count=1)
    return re.split(r"[?#]", url, maxsplit=1)[0] if is_http(url) else re.sub(r"\?[^/]*=.*", "", url)


def scrub_text(text: str) -> str:
    return _URL.sub(lambda match: scrub(match[0]), text)


def public_name(location: str) -> str:
    """The same for a source whose signature or token has been renewed, wherever that can be told."""
    if location.startswith("pipe:"):
        words = [scrub(word) for word in re.split(r"[\s'\";|<>()]+", location[5:])]
        tars = [x if is_url(x) else re.split("[:@=]", x)[-1] for x in words if _TAR_WORD.search(x)]
        return f"pipe:{' '.join(tars) or fingerprint(location)}"
    name = scrub(location)
    query = urlsplit(location).query if is_http(location) else ""
    return f"{name}#{fingerprint(query)}" if query and not os.path.splitext(urlsplit(name).path)[1] else name
