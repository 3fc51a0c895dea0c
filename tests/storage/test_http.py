"""Certificates, credentials, mirrors, replicas and very large files."""

import base64
import contextlib
import gzip
import itertools
import re
import zlib

import kit
import pytest
import requests
import servers
import tls

from wdsprep import UsageError
from wdsprep.errors import Rejected
from wdsprep.storage.files import File
from wdsprep.storage.http.fetch import Fetcher

DATA = kit.tar_bytes(kit.pairs(range(4)))
NO_VAE = {"vae": "none", "image.keep": True}


@pytest.fixture
def secure(tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with contextlib.closing(tls.SecureSite(tmp_path)) as server:
        yield server


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_an_authority_of_ones_own_is_trusted(secure, encode, monkeypatch, variable):
    monkeypatch.setenv(variable, str(secure.certificate))
    urls = [secure.add(f"{n}.tar", DATA) for n in range(2)]
    assert kit.captions(encode(urls, NO_VAE)) == kit.numbered(range(4)) * 2


def test_an_unknown_certificate_is_refused_at_the_first_try(secure, encode):
    encode(secure.add("0.tar", DATA), NO_VAE, complete=False)
    assert re.search("certificate is refused.*SSL_CERT_FILE", encode.result.failures["planning"])
    assert secure.connections == 1
    with pytest.raises(Rejected, match="download_unreachable.*certificate is refused"):
        Fetcher(10, 3, 10**6, private_hosts=True)(secure.add("0.jpg", kit.jpeg(0)))
    assert secure.connections == 2


@pytest.fixture
def netrc(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(kit.write(tmp_path / "netrc", "default login other password dummy\n")))


def test_netrc_does_not_replace_the_hubs_token(hub, netrc, encode, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_allowed")
    hub.gated = True
    path = f"datasets/own/name/resolve/{hub.commit({'0.tar': DATA})}/0.tar"
    hub.faults[path] = [servers.status(307, Location=f"/{path}?again")]
    assert kit.captions(encode("hf://datasets/own/name", NO_VAE)) == kit.numbered(range(4))
    assert hub.faults[path] == []
    assert {hit.token for hit in hub.log} == {"Bearer hf_allowed"}
    assert {hit.token for hit in hub.cdn.log} == {None}


@pytest.mark.parametrize(("in_url", "sent"), [("me:mine@", b"me:mine"), ("", b"other:dummy")])
def test_netrc_serves_only_a_url_with_no_password(site, netrc, in_url, sent):
    File.at(site.add("0.tar", DATA).replace("://", f"://{in_url}"))
    assert [hit.token for hit in site.log] == [f"Basic {base64.b64encode(sent).decode()}"]


def test_an_image_gets_its_urls_own_password_and_no_other(site, netrc):
    fetch, url = Fetcher(10, 1, 10**6, private_hosts=True), site.add("0.jpg", b"picture")
    with contextlib.closing(servers.Site()) as other:
        site.faults["0.jpg"] = [servers.status(302, Location=other.add("1.jpg", b"moved"))]
        assert [fetch(url.replace("://", "://me:m%40%C3%AFne@")), fetch(url)] == [b"moved", b"picture"]
    assert [hit.token for hit in site.log] == [f"Basic {base64.b64encode('me:m@ïne'.encode()).decode()}", None]
    assert [hit.token for hit in other.log] == [None]


def test_an_image_comes_over_https_from_a_server_that_is_trusted(secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.certificate))
    assert Fetcher(10, 1, 10**6, private_hosts=True)(secure.add("0.jpg", b"picture")) == b"picture"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (servers.cut(3), "download_unreachable"),
        (servers.status(302, Location="/0.jpg"), "download_failed"),
        (servers.status(302, Location="file:///none.jpg"), "bad_url"),
    ],
    ids=["cut", "endless redirects", "redirect to a file"],
)
def test_an_image_that_does_not_arrive_whole_is_rejected(site, fault, reason):
    site.every = fault
    with pytest.raises(Rejected, match=reason):
        Fetcher(10, 1, 10**6, private_hosts=True)(site.add("0.jpg", b"picture"))


def test_the_endless_body_of_a_redirect_is_not_read(site):
    site.faults["0.jpg"] = [servers.trickle(b"HTTP/1.1 302 Found\r\nLocation: /0.jpg\r\n\r\n")]
    assert Fetcher(2, 1, 10**6, private_hosts=True)(site.add("0.jpg", b"picture")) == b"picture"


def test_a_token_that_is_switched_off_is_not_sent(hub, encode, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_allowed")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub.commit({"0.tar": DATA})
    assert kit.captions(encode("hf://datasets/own/name", NO_VAE)) == kit.numbered(range(4))
    assert {hit.token for hit in hub.log} == {None}
    hub.gated = True
    with pytest.raises(UsageError, match="HF_HUB_DISABLE_IMPLICIT_TOKEN.*unset"):
        encode("hf://datasets/own/name", NO_VAE)


def test_a_listing_stays_on_the_mirror(hub, site, encode, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_allowed")
    hub.commit({f"{n:02d}.txt": b"" for n in range(45)} | {"last.tar": DATA})
    hub.url = site.url  # the links to next pages now name another host
    assert kit.captions(encode("hf://datasets/own/name/last.tar", NO_VAE)) == kit.numbered(range(4))
    assert [hit.token for hit in hub.hits("/tree/")] == ["Bearer hf_allowed"] * 3
    assert site.log == []


def test_the_mock_hub_lists_only_the_folder_that_is_asked_for(hub):
    hub.commit({"a/1": b"", "ab/2": b"", "3": b""})
    tree = f"{hub.url}/api/models/own/name/tree/main"
    assert [entry["path"] for entry in requests.get(f"{tree}/a").json()] == ["a/1"]
    assert requests.get(f"{tree}/b").status_code == 404


def serve_in_turns(site, copies):
    """`copies` maps each replica's ETag to its bytes."""
    turns = itertools.cycle(copies.items())

    def answer(request, *_):
        etag, data = next(turns)
        request.serve(data, headers={"ETag": f'"{etag}"'})

    site.answer = answer


def test_only_the_replica_with_the_planned_etag_is_read(site, encode):
    other = DATA.replace(b"caption", b"CAPTION")
    serve_in_turns(site, {"planned": DATA, "second": other, "third": other})
    assert kit.captions(encode(f"{site.url}/0.tar", NO_VAE)) == kit.numbered(range(4))


def test_a_new_etag_is_a_change_until_etags_are_ignored(site, encode, monkeypatch):
    def serve_with_a_new_etag(request, data):
        request.serve(data, headers={"ETag": f'"{len(site.log)}"'})

    urls = [site.add(f"{n}.tar", DATA) for n in range(2)]
    out = encode(urls, NO_VAE, part=(0, 2))
    done = kit.receipt_times(out)
    site.every = serve_with_a_new_etag
    encode(urls, NO_VAE, out, complete=False, accept_damaged=True)
    assert re.search("changed while.*WDSPREP_IGNORE_ETAGS=1", encode.result.failures[urls[1]])
    site.answer = lambda request, path, _: serve_with_a_new_etag(request, site.files[path])  # size probes too
    with pytest.raises(UsageError, match="another source.*WDSPREP_IGNORE_ETAGS=1"):
        encode(urls, NO_VAE, out)

    monkeypatch.setenv("WDSPREP_IGNORE_ETAGS", "1")
    assert kit.captions(encode(urls, NO_VAE, out)) == kit.numbered(range(4)) * 2
    assert done.items() < kit.receipt_times(out).items()
    site.add("0.tar", DATA + bytes(512))
    with pytest.raises(UsageError, match="another source"):
        encode(urls, NO_VAE, out)


def test_a_file_of_over_50_gb_is_read_in_closed_ranges(site):
    size, piece = 60 * 10**9, 3000

    def content(start, stop):
        return bytes(offset % 251 for offset in range(start, stop))

    def answer(request, *_):
        """Like the Hub's CDN, but it hangs up after one piece."""
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if not span or int(span[2]) - int(span[1]) >= 50 * 10**9:
            return request.reply(400)
        start, stop = int(span[1]), int(span[2]) + 1
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}", "Content-Length": stop - start}
        request.reply(206, content(start, min(stop, start + piece)), headers, sent=piece)

    site.answer = answer
    with File.at(f"{site.url}/huge.tar").open() as file:
        for start in 0, 20 * 10**9 - 1000, size - 1000:
            file.seek(start)
            assert file.read(2000) == content(start, min(size, start + 2000))


def fetch_encoded(site, body, encoding, max_bytes=10**6):
    site.every = lambda request, _: request.serve(body, headers={"Content-Encoding": encoding})
    return Fetcher(10, 1, max_bytes, private_hosts=True)(f"{site.url}/0.jpg")


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("X-Gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("deflate, gzip", lambda data: gzip.compress(zlib.compress(data))),
        ("gzip", bytes),
        ("deflate", bytes),
        ("utf-8", bytes),
    ],
)
def test_an_images_content_encoding_is_undone(site, encoding, pack):
    assert fetch_encoded(site, pack(kit.jpeg(0)), encoding) == kit.jpeg(0)


@pytest.mark.parametrize(
    ("body", "encoding", "reason"),
    [
        (gzip.compress(bytes(10_001)), "gzip", "too_large"),
        (zlib.compress(bytes(10**6)), "deflate", "too_large"),
        (gzip.compress(kit.jpeg(0))[:-20], "gzip", "download_failed"),
    ],
    ids=["large gzip", "large deflate", "cut gzip"],
)
def test_an_encoded_image_that_is_too_large_or_cut_is_rejected(site, body, encoding, reason):
    with pytest.raises(Rejected, match=reason):
        fetch_encoded(site, body, encoding, max_bytes=10_000)
