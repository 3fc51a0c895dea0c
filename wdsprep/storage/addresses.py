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
    if is_http(url):
        url = re.sub(r"(?<=://)[^/]*@", "", url, count=1)
        return re.split(r"[?#]", url, maxsplit=1)[0]
    url = re.sub(r"(?<=://)[^/:]*:[^/]*@", "", url, count=1)
    return re.sub(r"\?[^/]*=.*", "", url)


def scrub_text(text: str) -> str:
    return _URL.sub(lambda match: scrub(match[0]), text)


def public_name(location: str) -> str:
    """The same for a source whose signature or token has been renewed, wherever that can be told."""
    if location.startswith("pipe:"):
        words = [scrub(word) for word in re.split(r"[\s'\";|<>()]+", location[5:])]
        tars = [x if is_url(x) else re.split("[:@=]", x)[-1] for x in words if _TAR_WORD.search(x)]
        return f"pipe:{' '.join(tars) or fingerprint(location)}"
    name = scrub(location)
    if not is_http(location):
        return name
    query, has_suffix = urlsplit(location).query, os.path.splitext(urlsplit(name).path)[1]
    if query and not has_suffix:  # then it is the query that names the file
        return f"{name}#{fingerprint(query)}"
    return name
