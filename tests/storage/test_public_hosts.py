"""Where the URL of an image may lead. The resolver is a stub, and no connection leaves loopback."""

import contextlib
import os
import socket
from types import SimpleNamespace

import pytest
import tls

from wdsprep.errors import Rejected
from wdsprep.storage.http.fetch import Fetcher
from wdsprep.storage.http.public_hosts import is_public

PUBLIC = "11.0.0.1"  # is never connected to: `network` puts the loopback server in its place
FETCH = Fetcher(10, 1, 10**6)


@pytest.fixture
def network(monkeypatch):
    """`answers` lists what each look-up of a name gives. `connected` gets the addresses that were asked for."""
    state = SimpleNamespace(answers={}, connected=[])

    def getaddrinfo(host, port, *_):
        if host in state.answers:
            turns = state.answers[host]
            addresses = turns.pop(0) if len(turns) > 1 else turns[0]
        elif host in (PUBLIC, "127.0.0.1"):
            addresses = [host]
        else:
            raise socket.gaierror("the stub knows no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in addresses]

    def connect(self, address, real=socket.socket.connect):
        state.connected.append(address[0])
        return real(self, ("127.0.0.1", address[1]))

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket.socket, "connect", connect)
    return state


def by_name(url):
    return url.replace("127.0.0.1", "photos.example")


def test_which_addresses_are_public():
    private = "127.0.0.9 10.0.0.1 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1%eth0"
    private += " fd00::1 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    public = [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2a00::1"]
    assert list(filter(is_public, private.split() + public)) == public


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("addresses", [["127.0.0.1"], [PUBLIC, "127.0.0.1"]])
def test_a_name_with_a_private_address_is_not_connected_to(site, network, scheme, addresses):
    network.answers["photos.example"] = [addresses]
    with pytest.raises(Rejected, match="private_host.*127.0.0.1.*source.download.private_hosts"):
        FETCH(by_name(site.add("0.jpg", b"picture")).replace("http", scheme))
    assert network.connected == []


def test_a_redirect_to_a_private_address_is_not_followed(site, network):
    network.answers["photos.example"] = [[PUBLIC]]
    site.every = lambda request, _: request.reply(302, headers={"Location": site.add("1.jpg", b"private")})
    with pytest.raises(Rejected, match="private_host"):
        FETCH(by_name(f"{site.url}/0.jpg"))
    assert network.connected == [PUBLIC]


def test_the_address_that_was_checked_is_the_one_connected_to(site, network):
    network.answers["photos.example"] = [[PUBLIC], ["127.0.0.1"]]
    assert FETCH(by_name(site.add("0.jpg", b"picture"))) == b"picture"
    assert network.connected == [PUBLIC]


def test_a_public_host_must_still_have_its_own_certificate(tmp_path, network, monkeypatch):
    with contextlib.closing(tls.SecureSite(tmp_path)) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        network.answers |= {"photos.example": [[PUBLIC]], "127.0.0.1": [[PUBLIC]]}
        url = server.add("0.jpg", b"picture")
        assert FETCH(url) == b"picture"
        with pytest.raises(Rejected, match="certificate is refused"):
            FETCH(by_name(url))


def test_a_private_proxy_is_asked_only_for_hosts_that_are_known_to_be_public(site, network, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    site.add("0.jpg", b"picture")
    network.answers |= {"photos.example": [[PUBLIC]], "inside.example": [["127.0.0.1"]]}
    assert FETCH("http://photos.example/0.jpg") == b"picture"
    for host, reason in ("inside.example", "private_host"), ("unknown.example", "download_unreachable"):
        with pytest.raises(Rejected, match=f"{reason}.*source.download.private_hosts"):
            FETCH(f"http://{host}/0.jpg")
    assert network.connected == ["127.0.0.1"]
