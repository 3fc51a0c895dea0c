import contextlib
import gzip
import socket

import fsspec
import gcs
import kit
import pytest

import wdsprep
from wdsprep import UsageError
from wdsprep.storage import open_folder
from wdsprep.storage.files import File
from wdsprep.storage.objects import clients

pytest.importorskip("gcsfs")

NO_VAE = {"vae": "none", "image.keep": True}
TARS, OUT = "gs://bucket/tars/*.tar", "gs://bucket/out"
TABLE = "key,text\n" + "".join(f"{i:05d},new {i}\n" for i in range(6))
NEW_CAPTIONS = [f"new {i}" for i in range(6)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """aiohttp reads SSL_CERT_FILE when it is imported, which is too early for a test in this process."""
    import aiohttp.connector

    with contextlib.closing(gcs.Store(tmp_path_factory.mktemp("gcs"))) as server:
        aiohttp.connector._SSL_CONTEXT_VERIFIED.load_verify_locations(server.certificate)
        yield server
    clients._filesystem.cache_clear()


@pytest.fixture
def only_loopback(monkeypatch, tmp_path):
    """Stops any attempt of this process or a forked one to reach another host, and fails the test for it."""
    log = kit.write(tmp_path / "hosts", "")

    def check(host):
        if host != "127.0.0.1":
            log.write_text(str(host))
            raise OSError(f"{host} is not on loopback")

    def connect(self, address, real=socket.socket.connect):
        if self.family != socket.AF_UNIX:
            check(address[0])
        return real(self, address)

    def getaddrinfo(host, *arguments, real=socket.getaddrinfo, **options):
        check(host)
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield
    assert log.read_text() == ""


@pytest.fixture
def store(server, only_loopback, monkeypatch):
    """A bucket with three tars of two samples."""
    for name, value in server.client_environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})  # fsspec has read the environment already
    monkeypatch.setenv("WDSPREP_STALL_TIMEOUT", "20")
    server.objects.clear()
    server.refusal = None
    for number in range(3):
        server.add(f"tars/{number}.tar", kit.tar_bytes(kit.pairs([2 * number, 2 * number + 1])))
    return server


def joined(table):
    return NO_VAE | {"join.table": table, "join.on": "key", "join.caption": "text"}


def add_folder(store, **fields):
    for name, data in kit.pairs(range(6)).items():
        store.add(f"photos/{name}", data, **fields)
    return "gs://bucket/photos"


def test_forked_workers_read_every_kind_of_source(store, encode):
    rows = {"image": [kit.jpeg(8)], "caption": ["caption 8"]}
    archives = [store.add("a.zip", kit.zip_bytes(kit.pairs([6, 7]))), store.add("b.parquet", kit.parquet_bytes(rows))]
    assert kit.captions(encode([TARS, *archives], NO_VAE, workers=2)) == kit.numbered(range(9))
    assert kit.captions(encode(add_folder(store), NO_VAE, workers=2)) == kit.numbered(range(6))


def test_an_output_resumes_and_is_read_by_the_loaders_workers(store, encode, tmp_path):
    fields = joined(store.add("t.csv", TABLE))
    encode(TARS, fields, OUT, part=(0, 2), workers=2)
    first = store.objects["out/shard-000000.tar"]
    assert "out/manifest.json" not in store.objects
    encode(TARS, fields, OUT, workers=2)
    assert store.objects["out/shard-000000.tar"] is first
    assert store.files_under("out/.wdsprep/uploads/") == {}
    copy = kit.write_files(tmp_path / "copy", store.files_under("out/"))
    assert kit.digests(copy) == kit.digests(encode(TARS, fields))

    loader = wdsprep.Loader(OUT, 2, columns=["txt"], workers=2, cache_dir=tmp_path / "cache")
    assert sorted(caption for batch in loader for caption in batch["txt"]) == NEW_CAPTIONS


def test_a_large_file_goes_up_and_comes_down_whole(store):
    data = b"".join(b"%08d" % n * 128 for n in range(17 * 1024))  # more than one upload request, or one block, takes
    open_folder(OUT).write("large", data)
    with File.at(f"{OUT}/large").open(ahead=True) as file:
        assert file.read() == data == store.objects["out/large"].data


@pytest.mark.slow
def test_the_commands_need_only_the_environment(store, site, small, tmp_path, cli):
    """A URL list's downloads are written by processes of their own."""
    rows = "".join(f"{site.add(f'{i}.jpg', kit.jpeg(i))},caption {i}\n" for i in (6, 7))
    table = store.add("list.csv", f"url,caption\n{rows}")
    flags = ["--workers", 2, "--set", "source.download.private_hosts=true"]
    output = kit.finish(kit.start(TARS, table, "--out", OUT, *small, *flags, launcher=kit.ranks(2)))
    assert "Traceback" not in output
    assert kit.captions(kit.write_files(tmp_path / "copy", store.files_under("out/"))) == kit.numbered(range(8))
    assert "Good: 8 samples" in cli("verify", OUT).out


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_names_the_credentials(store, cli, tmp_path, status):
    store.refusal = status
    local = kit.write_tars(tmp_path / "in", 1, 1)
    for source, out in (TARS, tmp_path / "out"), (local, OUT):
        assert "check the store's credentials" in cli("encode", source, "--out", out, "--vae", "none", status=2).err


def test_a_table_with_gzip_encoding_is_refused_and_not_cut_short(store, encode):
    table = store.add("t.csv", gzip.compress(TABLE.encode()), encoding="gzip")
    encode(TARS, joined(table), complete=False)
    assert "t.csv is stored with Content-Encoding: gzip" in encode.result.failures["planning"]
    encode(store.add("list.csv", gzip.compress(b"url\n" + b"none\n" * 99), encoding="gzip"), NO_VAE, complete=False)
    assert "list.csv is stored with Content-Encoding: gzip" in encode.result.failures["planning"]
    for name, encoding in ("t.csv.gz", ""), ("u.csv.gz", "identity"):
        table = store.add(name, gzip.compress(TABLE.encode()), encoding=encoding)
        assert kit.captions(encode(TARS, joined(table))) == NEW_CAPTIONS


@pytest.mark.parametrize("name", ["tars/2.tar", "photos/00005.txt"])
def test_a_source_with_gzip_encoding_is_never_taken_for_damaged(store, cli, tmp_path, name):
    add_folder(store)
    store.add(name, gzip.compress(store.objects[name].data * 9), encoding="gzip")
    source = f"gs://bucket/{name.partition('/')[0]}"
    flags = ["--out", tmp_path / "out", "--vae", "none", "--set", "source.unit_size=1", "--accept-damaged"]
    for _ in range(2):
        run = cli("encode", source, *flags, status=1)
        assert f"{name} is stored with Content-Encoding: gzip" in run.out + run.err


def test_the_reader_names_a_shards_gzip_encoding(store, encode, tmp_path):
    encode(TARS, NO_VAE, OUT)
    name = "out/shard-000000.tar"
    store.add(name, gzip.compress(store.objects[name].data), encoding="gzip")
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        wdsprep.Dataset(OUT, cache_dir=tmp_path / "cache")[0]


def test_new_metadata_is_no_change_but_new_bytes_are(store, encode):
    sources, fields = [TARS, add_folder(store)], joined(store.add("t.csv", TABLE)) | {"source.unit_size": 3}
    out = encode(sources, fields, part=(0, 2))
    store.change_metadata()
    assert kit.captions(encode(sources, fields, out)) == NEW_CAPTIONS * 2
    store.add("tars/0.tar", store.objects["tars/0.tar"].data.replace(b"caption", b"CAPTION"))
    with pytest.raises(UsageError, match="another source.*tars/0.tar"):
        encode(sources, fields, out)
