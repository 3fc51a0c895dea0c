"""How an HTTP request is sent: which certificates are trusted, and which credentials go with it."""

import functools
import os
import ssl
import threading
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
import urllib3

from wdsprep.storage.retry import network_timeout

_local = threading.local()


def hub_endpoint() -> str:
    from huggingface_hub import constants

    return constants.ENDPOINT.rstrip("/")


def hub_token() -> str | None:
    """The token that huggingface_hub would send, which is none if the user has switched that off.

    `build_hf_headers` gets it from the same function, but also makes a request of its own for its user agent.
    """
    from huggingface_hub.utils import get_token_to_send

    return get_token_to_send(None)


class _Bearer(requests.auth.AuthBase):
    def __init__(self, token: str) -> None:
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def login_of(url: str) -> requests.auth.AuthBase | None:
    """The user and the password that the URL itself holds."""
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return None
    return requests.auth.HTTPBasicAuth(unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or ""))


def _credentials(url: str) -> requests.auth.AuthBase | None:
    """The URL's own, or else the Hub's token for the Hub alone."""
    if login := login_of(url):
        return login
    if urlsplit(url)[:2] != urlsplit(hub_endpoint())[:2]:
        return None
    token = hub_token()
    if token:
        return _Bearer(token)
    return None


@functools.cache
def _trust(*places: str | bool | None) -> ssl.SSLContext:
    """One for each set of `places` that certificates come from, since loading them takes longer than a download."""
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    context.load_verify_locations(requests.utils.DEFAULT_CA_BUNDLE_PATH)
    return context


class SystemTrust(requests.adapters.HTTPAdapter):
    """Trusts what Python trusts by default, which obeys SSL_CERT_FILE, as well as requests' own bundle."""

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        if host["scheme"] != "https":
            return host, pool
        return host, {**pool, "ssl_context": _trust(verify, os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))}

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """requests would load its bundle again for each connection. The context has it, and demands a certificate."""
        if verify is not True:
            super().cert_verify(conn, url, verify, cert)


class Session(requests.Session):
    """For one thread of one process. It looks in .netrc only while its `auth` is None."""

    def __init__(self, adapter: SystemTrust) -> None:
        super().__init__()
        self.process = os.getpid()
        self.mount("http://", adapter)
        self.mount("https://", adapter)

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """Called for each redirect. Credentials follow it only within their own host."""
        if self.auth is None:
            super().rebuild_auth(prepared_request, response)
        elif self.should_strip_auth(response.request.url, prepared_request.url):
            prepared_request.headers.pop("Authorization", None)


def get(url: str, headers: dict[str, str]) -> requests.Response:
    """Returns once the headers have come. Raises requests' own errors."""
    session = getattr(_local, "session", None)
    if session is None or session.process != os.getpid():  # a forked worker must not share its parent's sockets
        session = _local.session = Session(SystemTrust())
    session.auth = _credentials(url)
    return session.get(url, headers=headers, stream=True, timeout=network_timeout())


def certificate_fault(error: BaseException) -> str:
    """Why the server's certificate was refused, if that is what led to this error. Otherwise empty."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = getattr(cause, "verify_message", "") or "it cannot be verified"
            return (
                f"the server's certificate is refused ({reason.rstrip('.')}); "
                "to trust an authority of your own, set SSL_CERT_FILE to a file that holds its certificate"
            )
        cause = cause.__cause__ or cause.__context__
    return ""
