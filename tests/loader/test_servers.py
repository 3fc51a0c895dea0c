"""Reading a dataset from servers as they really answer."""

import kit
import pytest
import servers

import wdsprep


@pytest.fixture
def served(tmp_path, encode, site):
    """A dataset's top files, without its folders."""
    out = encode(kit.write_tars(tmp_path / "in", 2, 3))
    site.files |= {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}
    return out


def test_a_server_may_refuse_the_files_that_it_lacks(tmp_path, served, site):
    site.every = lambda request, data: request.serve(data) if data else request.reply(403)
    loader = wdsprep.Loader(site.url, 2, shuffle=False, cache_dir=tmp_path / "cache")
    assert [caption for batch in loader for caption in batch["txt"]] == kit.captions(served)


def test_the_reader_pauses_as_long_as_the_server_asks(tmp_path, served, site, monkeypatch):
    pauses = []
    monkeypatch.setattr("wdsprep.storage.retry.time.sleep", pauses.append)
    site.faults["shard-000000.tar"] = [servers.status(429, Retry_After=120)]
    assert wdsprep.Dataset(site.url, cache_dir=tmp_path / "cache")[0]["txt"] == "caption 0"
    assert max(pauses) >= 120
