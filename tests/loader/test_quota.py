"""A server that counts requests is asked for whole shards, and never for single samples."""

import threading

import kit
import pytest
import servers

import wdsprep


def keys(loader):
    return [batch["key"] for batch in loader]


def single_reads(site):
    return [hit for hit in site.hits(".tar") if hit.range]


@pytest.mark.parametrize("address", ["hf://datasets/own/name", "{}/datasets/own/name/resolve/main"])
@pytest.mark.parametrize("share", [{}, {"window": 2, "rank": 2, "world_size": 3}], ids=["a window", "leftovers"])
def test_the_hub_is_asked_once_for_each_shard(sharded, hub, tmp_path, address, share):
    hub.commit({str(x.relative_to(sharded)): x.read_bytes() for x in sharded.rglob("*") if x.is_file()})
    loader = wdsprep.Loader(address.format(hub.url), 7, cache_dir=tmp_path / "shards", **share)
    assert keys(loader) == keys(wdsprep.Loader(sharded, 7, **share))
    asked = [hit.path for hit in hub.hits(".tar") if "/resolve/" in hit.path]
    assert len(asked) == len(set(asked)) > 0


def test_a_refused_sample_is_the_last_that_is_asked_for(sharded, site, serve, tmp_path):
    url, refused = serve(sharded), threading.Event()

    def answer(request, data):
        if request.path.endswith(".tar") and "Range" in request.headers:
            refused.set()
            return request.reply(429)
        if request.path.endswith(".tar"):
            refused.wait(30)
        return request.serve(data) if data else request.reply(404)

    site.every = answer
    assert keys(wdsprep.Loader(url, 1, cache_dir=tmp_path)) == keys(wdsprep.Loader(sharded, 1))
    assert len(single_reads(site)) == 1


@pytest.mark.parametrize("refused", ["shard-000000.tar", ".parquet"])
def test_a_refusal_holds_for_all_who_share_the_cache(sharded, site, serve, tmp_path, refused):
    url = serve(sharded)
    other = wdsprep.Loader(url, 10, workers=2, cache_dir=tmp_path)
    site.faults[min(path for path in site.files if refused in path)] = [servers.status(429)]
    assert wdsprep.Dataset(url, cache_dir=tmp_path)[0]["txt"] == kit.captions(sharded)[0]
    assert keys(other) == keys(wdsprep.Loader(sharded, 10))
    assert single_reads(site) == []


def test_an_object_store_is_spared_too(sharded, bucket, proxy, tmp_path):
    bucket.client.put(f"{sharded}/", f"{bucket.url}/", recursive=True)
    verdicts, asked = [429], []

    def rule(method, path):
        if method == "GET" and path.endswith(".tar"):
            asked.append(path)
        return verdicts.pop() if verdicts and path.endswith("manifest.json") else None

    proxy.rule = rule
    assert keys(wdsprep.Loader(bucket.url, 10, cache_dir=tmp_path)) == keys(wdsprep.Loader(sharded, 10))
    assert (verdicts, len(asked)) == ([], 24)
