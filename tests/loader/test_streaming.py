"""From a URL, shards come ahead of their batches, and the first batches do not wait for a whole window."""

import itertools
import threading

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdsprep
from wdsprep.loader.order.census import Census
from wdsprep.loader.order.passes import Order

pytestmark = pytest.mark.filterwarnings("ignore:.*no class names")

counts = st.dictionaries(st.sampled_from(["8x8", "8x16"]), st.integers(1, 30), min_size=1)


def contents(batches):
    return [{name: value.tolist() if torch.is_tensor(value) else value for name, value in x.items()} for x in batches]


def downloads(site):
    """The names of the shards that were asked for whole."""
    return [hit.path for hit in site.hits(".tar") if not hit.range]


def hold_downloads(site, send_range=lambda request, data: request.serve(data)):
    """No whole shard is sent until the returned event is set."""
    released = threading.Event()

    def answer(request, data):
        if request.path.endswith(".tar") and "Range" in request.headers:
            return send_range(request, data)
        if request.path.endswith(".tar"):
            kit.wait_for(lambda: released.is_set() or site.closing.is_set())
        return request.serve(data) if data else request.reply(404)

    site.every = answer
    return released


@given(st.lists(counts, min_size=1, max_size=9), st.integers(1, 9), st.integers(1, 4), st.data())
def test_without_shuffling_just_the_shards_of_a_ranks_batches_are_expected(shards, batch_size, window, data):
    order = Order(Census(shards), batch_size, window, None)
    numbers = range(*sorted(data.draw(st.tuples(*[st.integers(0, len(order))] * 2))))
    batches = [order.batch(number)[1] for number in numbers]
    needed = {shard for picks in batches for shard in set(picks.shards) - picks.strays}
    assert {shard for each in range(10) for shard in order.shards_for(each, numbers)} == needed


@pytest.mark.parametrize("workers", [0, 2])
def test_the_first_batches_come_before_any_shard(sharded, site, serve, tmp_path, caplog, workers):
    url, released = serve(sharded), hold_downloads(site)
    batches = iter(wdsprep.Loader(url, 10, flip=True, workers=workers, cache_dir=tmp_path))
    first = list(itertools.islice(batches, 2))
    kit.wait_for(lambda: len(downloads(site)) == 8)
    assert not list(tmp_path.glob("*.shard"))
    if not workers:
        assert f"fetching shards of {site.url} into {tmp_path}: 0 of 24 done" in caplog.text
    released.set()
    assert contents([*first, *batches]) == contents(wdsprep.Loader(sharded, 10, flip=True))
    assert sorted(downloads(site)) == sorted(kit.digests(sharded))


def test_the_next_window_is_fetched_while_the_trainer_works(sharded, site, serve, tmp_path):
    batches = iter(wdsprep.Loader(serve(sharded), 2, window=4, cache_dir=tmp_path))
    next(batches)
    kit.wait_for(lambda: len(list(tmp_path.glob("*.shard"))) == 8)
    assert len(site.hits(".tar")) == 8
    assert len(list(batches)) == 59
    assert sorted(downloads(site)) == sorted(kit.digests(sharded))


def test_a_loop_that_is_left_starts_no_more_downloads(sharded, site, serve, tmp_path):
    url, released = serve(sharded), hold_downloads(site)
    loader = wdsprep.Loader(url, 2, cache_dir=tmp_path)
    for _ in range(3):
        next(iter(loader))
        kit.wait_for(lambda: len(downloads(site)) == 8)
    released.set()
    kit.wait_for(lambda: all(thread.name != "wdsprep-download" for thread in threading.enumerate()))
    assert len(downloads(site)) == 8


def test_a_mix_resumes_on_other_ranks_from_a_server_as_from_a_disk(sharded, trio, serve, tmp_path):
    def rest(first, second):
        options = {"every_sample": True, "window": 12, "cache_dir": tmp_path}
        old = wdsprep.Loader({first: 2, second: 1, trio[1]: 1}, 8, rank=0, world_size=3, **options)
        before = contents(itertools.islice(old, 2))
        new = wdsprep.Loader({first: 2, second: 1, trio[1]: 1}, 8, rank=1, world_size=2, **options)
        new.load_state_dict(old.state_dict())
        return before + contents(new)

    assert rest(serve(sharded, "s"), serve(trio[0], "a")) == rest(sharded, trio[0])


@pytest.mark.parametrize("fault", ["no ranges", "shifted ranges", "no indexes"])
def test_where_single_samples_cannot_be_had_the_batch_waits(sharded, site, serve, tmp_path, caplog, fault):
    url = serve(sharded)
    if fault == "no indexes":
        site.files = {name: data for name, data in site.files.items() if not name.startswith("index/")}
    answers = {"shifted ranges": lambda request, data: request.serve(data[512:] + data[:512])}
    released = hold_downloads(site, answers.get(fault, lambda request, data: request.serve(data, ranges=False)))
    threading.Thread(target=lambda: kit.wait_for(lambda: "whole shards" in caplog.text) and released.set()).start()
    assert contents(wdsprep.Loader(url, 10, cache_dir=tmp_path)) == contents(wdsprep.Loader(sharded, 10))


@pytest.mark.parametrize("share", [{}, {"window": 1, "rank": 2, "world_size": 3}], ids=["early reads", "leftovers"])
def test_a_spoiled_range_never_reaches_a_batch(sharded, site, serve, tmp_path, caplog, share):
    url = serve(sharded)
    released = hold_downloads(site, lambda request, data: request.serve(data.replace(b"source_key", b"sauce_key ")))
    if share:
        released.set()
    threading.Thread(target=lambda: kit.wait_for(lambda: "wrong part" in caplog.text) and released.set()).start()
    assert contents(wdsprep.Loader(url, 7, cache_dir=tmp_path, **share)) == contents(
        wdsprep.Loader(sharded, 7, **share)
    )
    assert f"the server sent a wrong part of {site.url}/shard-0000" in caplog.text


def test_a_shard_that_is_damaged_on_the_server_stops_the_epoch(sharded, site, serve, tmp_path):
    url = serve(sharded)
    site.files["shard-000003.tar"] = site.files["shard-000003.tar"].replace(b"s 16", b"s 61")
    with pytest.raises(OSError, match="shard-000003.tar does not have its checksum"):
        list(wdsprep.Loader(url, 10, cache_dir=tmp_path))
