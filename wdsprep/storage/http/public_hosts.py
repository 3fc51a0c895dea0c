"""Keeps the URLs of a list, which strangers wrote, out of the private network that the job runs in."""

import ipaddress
import socket
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from wdsprep.errors import Rejected, TransientError
from wdsprep.storage.http.session import SystemTrust

PRIVATE = "private_host"  # the reason for the skip
TO_ALLOW = "--set source.download.private_hosts=true"
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(text: str) -> bool:
    """An IPv6 address that stands for an IPv4 address is judged as that one."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _public_addresses(host: str) -> list[str]:
    """Raises Rejected if the host has any other."""
    found = socket.getaddrinfo(host, None, urllib3.util.connection.allowed_gai_family(), socket.SOCK_STREAM)
    addresses = [str(entry[4][0]) for entry in found]
    for address in addresses:
        if not is_public(address):
            raise Rejected(PRIVATE, f"it leads to the private address {address}, which needs {TO_ALLOW}")
    return addresses


class _Connection(urllib3.connection.HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """Connects to the very addresses that were checked, since a second look-up could give others."""
        failure = OSError(f"{self.host} has no address")
        for address in _public_addresses(self.host):
            try:
                return urllib3.util.connection.create_connection(
                    (address, self.port), self.timeout, socket_options=self.socket_options
                )
            except OSError as error:
                failure = error
        raise failure


class _SecureConnection(_Connection, urllib3.connection.HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


class PublicHostsOnly(SystemTrust):
    """Raises Rejected for a request, or a redirect, to a host that is not public.

    The user's proxy may itself be private. It makes the connection, so there the host is checked beforehand.
    """

    def __init__(self) -> None:
        super().__init__()
        self.poolmanager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}

    def get_connection_with_tls_context(self, request: Any, verify: Any, proxies: Any = None, cert: Any = None) -> Any:
        if requests.utils.select_proxy(request.url, proxies):
            host = urlsplit(request.url).hostname or ""
            try:
                _public_addresses(host)
            except socket.gaierror:
                raise TransientError(
                    f"{host} cannot be looked up here to check that it is public; if only your proxy can look up "
                    f"names, add {TO_ALLOW}"
                ) from None
        return super().get_connection_with_tls_context(request, verify, proxies, cert)
