import kit
import pytest

from wdsprep import UsageError
from wdsprep.plan.schedule import LimitedSchedule
from wdsprep.run import job

SIZES = [3, 3, 0, 9, 2, 3, 3, 3, 3, 3, 3, 3]


@pytest.fixture
def source(tmp_path):
    """38 good samples in uneven tars, each of which starts with an image that fails only in decoding."""
    for number, size in enumerate(SIZES):
        start = sum(SIZES[:number])
        files = {"bad.jpg": kit.jpeg(0)[:700]} | kit.pairs(range(start, start + size))
        kit.write_tar(tmp_path / "in" / f"{number:02d}.tar", files)
    return tmp_path / "in"


@pytest.mark.parametrize("limit", [1, 3, 4, 13, 15, 16, 38, 99])
def test_exactly_the_first_kept_samples(source, encode, limit):
    out = encode(source, {"limit": limit}, workers=3)
    assert kit.captions(out) == kit.numbered(range(min(limit, 38)))
    assert kit.manifest(out)["samples"] == min(limit, 38)


@pytest.mark.slow
def test_a_larger_limit_goes_on_and_gives_the_bytes_of_a_direct_run(source, encode):
    out = encode(source, {"limit": 5})
    first = kit.receipt_times(out)["000000.json"]
    for limit in (13, 20, None):
        assert kit.digests(encode(source, {"limit": limit}, out)) == kit.digests(encode(source, {"limit": limit}))
        assert kit.manifest(out)["samples"] == (limit or 38)
    assert kit.receipt_times(out)["000000.json"] == first
    with pytest.raises(UsageError, match="limit: stored null, now 5"):
        encode(source, {"limit": 5}, out)


def test_later_sources_are_not_read(site, encode):
    for number in range(9):
        site.add(f"{number}.tar", kit.tar_bytes(kit.pairs(range(number * 4, number * 4 + 4))))
    assert kit.captions(encode(f"{site.url}/{{0..8}}.tar", {"limit": 14}, workers=4)) == kit.numbered(range(14))
    assert {hit.path for hit in site.hits(".tar")} == {"0.tar", "1.tar", "2.tar", "3.tar"}


def test_a_failed_unit_holds_back_what_follows_it(source, encode):
    whole = (source / "01.tar").read_bytes()
    kit.write(source / "01.tar", whole[:2000])
    out = encode(source, {"limit": 20}, complete=False)
    assert kit.captions(out) == kit.numbered(range(3))
    kit.write(source / "01.tar", whole)
    assert kit.captions(encode(source, {"limit": 20}, out)) == kit.numbered(range(20))


def test_a_repaired_source_takes_its_place_before_the_limit(source, encode):
    whole = (source / "00.tar").read_bytes()
    kit.write(source / "00.tar", whole[:100])
    out = encode(source, {"limit": 2}, accept_damaged=True)
    assert kit.captions(out) == kit.numbered([3, 4])
    kit.write(source / "00.tar", whole)
    assert kit.captions(encode(source, {"limit": 2}, out)) == kit.numbered([0, 1])


@pytest.fixture
def rounds_for(monkeypatch):
    """Lays out the rounds for that many ranks, and gives the list that each round's width is added to."""

    def use(world):
        widths = []

        class Wide(LimitedSchedule):
            def __init__(self, plan, ledger, finished, _):
                super().__init__(plan, ledger, finished, world)

            def next_round(self):
                tasks = super().next_round()
                widths.extend([len(tasks)] * bool(tasks))
                return tasks

        monkeypatch.setattr(job, "LimitedSchedule", Wide)
        return widths

    return use


@pytest.mark.parametrize(("limit", "expected"), [(40, [8, 8]), (38, [8, 8]), (3, [8]), (14, [8, 1])])
def test_rounds_are_as_wide_as_the_world(tmp_path, encode, rounds_for, limit, expected):
    widths, source = rounds_for(8), kit.write_tars(tmp_path / "in", 20, 4)
    out = encode(source, {"limit": limit, "vae": "none"})
    assert (widths, kit.captions(out)) == (expected, kit.numbered(range(limit)))
    assert not (out / ".wdsprep/staged").exists()


@pytest.mark.parametrize("limit", [3, 6, 9, 15, 16, 23, 30, 38])
@pytest.mark.slow
def test_the_bytes_do_not_depend_on_how_the_rounds_fell(source, encode, rounds_for, limit):
    fields = {"limit": limit, "vae": "none", "image.keep": True}
    alone = encode(source, fields)
    for world in (2, 8):
        rounds_for(world)
        out = encode(source, fields)
        assert (kit.digests(out), kit.skips(out)) == (kit.digests(alone), kit.skips(alone))


@pytest.mark.slow
def test_url_lists_are_not_downloaded_far_past_the_limit(tmp_path, site, encode, rounds_for):
    urls = [site.add(f"{number}.jpg", kit.jpeg(number)) for number in range(12)]
    lists = [kit.write(tmp_path / f"{n}.txt", "\n".join(urls[n : n + 4])) for n in (0, 4, 8)]
    widths = rounds_for(8)
    encode(lists, {"limit": 2, "vae": "none", "source.download.private_hosts": True})
    assert (widths, len(site.hits(".jpg"))) == ([1], 4)


@pytest.mark.parametrize("world", [1, 2])
def test_a_broken_unit_past_the_limit_does_not_stop_the_job(tmp_path, encode, rounds_for, world):
    rounds_for(world)
    kit.write_tar(tmp_path / "in/0.tar", kit.pairs(range(20)))
    kit.write_tar(tmp_path / "in/1.tar", {f"{number}.jpg": b"junk" for number in range(1500)})
    assert kit.captions(encode(tmp_path / "in", {"limit": 10, "vae": "none"})) == kit.numbered(range(10))
