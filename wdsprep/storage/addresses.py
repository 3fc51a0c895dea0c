"""URLs as they may be stored and shown: without their credentials.

`without_credentials` is the rule for data, such as a sample's URL, its metadata or a message. It keeps what names the
picture. `public_name` is for a source, which is known by its path alone.
"""

import hashlib
import os
import re
from urllib.parse import quote, unquote, urlsplit

_TAR_WORD = re.compile(r"\.(tar(\.\w+)?|t[gx]z|tbz2|tzst)$", re.IGNORECASE)

# The text may be JSON, which can write / as \/ and any character as \uXXXX. No match takes half of such an escape.
_ESCAPE = r"\\+(?:/|u[0-9a-fA-F]{4})"
_SLASHES = r":\\*/\\*/"
_LOGIN = re.compile(
    rf"""(?P<start>(?P<web>https?)?{_SLASHES})
    (?: (?P<login>(?:[^\s"\\/?\#]|\\+u[0-9a-f]{{4}})*)@
      | [^\s"\\/?\#@:\[]*:(?!\d*[\\/?\#])(?:[^\s"\\@]|{_ESCAPE}){{1,200}}@  # a password with a bare /, ? or #
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_QUERY = re.compile(rf"""[?#](?:[^\s"<>\\]|{_ESCAPE})+""")
_SEPARATOR = re.compile(r"([?#]|&amp;|&|\\+u0026)")
_LATER_PARAMETER = re.compile(rf"""(?:&amp;|&|;|\\+u0026)(?P<parameter>(?:[^\s"<>\\&;]|(?!\\+u0026){_ESCAPE})+)""")
_EQUALS = re.compile(r"=|\\+u003[dD]")
_PICTURE_SUFFIX = re.compile(r"\.(jpe?g|png|webp|avif|gif|bmp|tiff?|hei[cf]|jxl)$", re.IGNORECASE)

# A parameter, as NAME=VALUE, that gives access by itself.
_SECRET = re.compile(
    r"""( [\w.-]*(signature|token|secret|password|credentials?|(api|access|secret|auth)[_-]?key([_-]?id)?)_*
        | sig | sign | auth | authorization | hmac | jwt | passwd | pwd | session_?id
        | googleaccessid | key-pair-id | q-ak   # Google Cloud Storage, CloudFront, Tencent
        | hdnts | hdnea | temp_url_sig | rlkey  # Akamai, Swift, Dropbox
        | tempauth | wssecret | ik-s            # SharePoint, Wangsu, ImageKit
        )=.*
      | (s|hm|verify)=([0-9a-f]{32,}|\d{10}-.{20,})  # imgix and Reddit, Discord, Cloudflare
      | oh=(00_.+|[0-9a-f]{32})                      # Facebook and Instagram
      | md5=[\w-]{22}(==)?                           # nginx
      | key=AIza.+                                   # Google's API keys
    """,
    re.IGNORECASE | re.VERBOSE,
)
# The terms of a signature, such as its expiry. They go with it, so that a URL is the same once it is signed again.
_TERM = re.compile(
    r"""( x-(amz|goog|oss|tos)-(algorithm|date|expires|signedheaders|signature-version|content-sha256|checksum-mode)
        | x-id | expires | exp | policy | keyname | urlprefix | temp_url_expires | wstime | ik-t
        | s[vsperti] | srt | spr | sip | sdd | ses | sk[tesv] | s[kau]oid | sktid | scid  # Azure
        | q-(sign-algorithm|sign-time|key-time|header-list|url-param-list)                # Tencent
        | ex | is | oe | _nc_\w+                                                          # Discord, Facebook
        )=.*""",
    re.IGNORECASE | re.VERBOSE,
)


def is_url(location: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]*://", location))


def is_http(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def is_on_the_web(location: str) -> bool:
    """Whether it is on a web server or the Hub, where a dataset's folders can be neither listed nor written to."""
    return is_http(location) or location.startswith("hf://")


def fingerprint(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:length]


def _without_login(match: re.Match[str]) -> str:
    """Outside the web, a name with no password is part of the address, as in abfs://container@account."""
    is_address = not match["web"] and match["login"] is not None and ":" not in match["login"]
    return match[0] if is_address else match["start"]


def _without_inner_credentials(parameter: str) -> str:
    """Its value may be another URL, as with a server that resizes images."""
    name, equals, value = parameter.partition("=")
    if "%3a%2f%2f" not in value.lower():
        return parameter
    inner = unquote(value)
    public = without_credentials(inner)
    return parameter if public == inner else name + equals + quote(public, safe="", errors="replace")


def _public_query(query: str, has_a_suffix: bool) -> str:
    """`query` begins with its ? or #. `has_a_suffix` says that the path before it ends as a picture's does."""
    _, *parts = _SEPARATOR.split(query)
    spelled = [_EQUALS.sub("=", parameter) for parameter in parts[1::2]]
    secrets = [parameter for parameter in spelled if _SECRET.fullmatch(parameter)]
    public, opening = "", ""
    for separator, parameter, plain in zip(parts[::2], parts[1::2], spelled, strict=True):
        if separator in "?#":
            opening = separator
        if not (plain in secrets or (secrets and _TERM.fullmatch(plain))):
            public += (opening or separator) + _without_inner_credentials(parameter)
            opening = ""
    is_only_a_token = not public and len(spelled) == 1
    if is_only_a_token and not has_a_suffix:  # nothing else may tell this picture from the server's others
        return f"#{fingerprint(spelled[0])}"
    return public


def _unless_secret(match: re.Match[str]) -> str:
    """A space or a quote in a query ends `_QUERY`'s match, and a server may take ; for &."""
    return "" if _SECRET.fullmatch(_EQUALS.sub("=", match["parameter"])) else match[0]


def names_a_picture(url: str) -> bool:
    """Whether its path does, so that no credential can be what tells it from the server's other pictures."""
    return bool(_PICTURE_SUFFIX.search(re.split("[?#]", url)[0]))


def without_credentials(text: str) -> str:
    """A URL, or any text with URLs in it, without `user:password@`, signatures and tokens.

    All else stays as it is spelled, so JSON stays valid. To compare two URLs, pass both through this.
    """
    if not (("?" in text or "@" in text or "#" in text) and re.search(_SLASHES, text)):
        return text
    if "@" in text:
        text = _LOGIN.sub(_without_login, text)

    def public(match: re.Match[str]) -> str:
        start, end = match.span()
        query = match[0]
        ends_a_value = text.startswith(('"', "\\"), end) or (end == len(text) and is_url(text))
        if not ends_a_value:  # then this is the punctuation of a sentence
            query = query.rstrip(")]',.;:")
        has_a_suffix = bool(_PICTURE_SUFFIX.search(text, max(0, start - 5), start))
        return _public_query(query, has_a_suffix) + match[0][len(query) :]

    text = _QUERY.sub(public, text)
    return _LATER_PARAMETER.sub(_unless_secret, text) if "?" in text else text


def scrub(url: str) -> str:
    """A source's or a dataset's URL without user, password and query, none of which says where it lies."""
    if is_http(url):
        url = re.sub(r"(?<=://)[^/]*@", "", url, count=1)
        return re.split(r"[?#]", url, maxsplit=1)[0]
    url = re.sub(r"(?<=://)[^/:]*:[^/]*@", "", url, count=1)
    return re.sub(r"\?[^/]*=.*", "", url)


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
