"""`wdsprep download` as a pass, against a server on loopback."""

import kit
import pytest
import servers


@pytest.mark.slow
def test_ranks_share_the_units_and_a_second_run_fetches_only_what_failed(site, tmp_path, cli):
    source = kit.write(tmp_path / "urls.txt", "\n".join(site.add(f"{n}.jpg", kit.jpeg(n)) for n in range(6)))
    settings = ["--set", "source.unit_size=3", "--set", "source.download.retries=0"]
    settings += ["--set", "source.download.private_hosts=true"]
    arguments = ["download", source, "--out", tmp_path / "raw", *settings]
    for n in (3, 4, 5):
        site.faults[f"{n}.jpg"] = [servers.status(503)]

    output = kit.finish(kit.start(*arguments, launcher=kit.ranks(2), module="wdsprep"), status=1)
    assert output.count("Incomplete: 3 images") == output.count("as in an outage") == 1
    assert sorted(hit.path for hit in site.log) == [f"{n}.jpg" for n in range(6)]

    site.log.clear()
    assert "Complete: 6 images" in cli(*arguments).out
    assert sorted(hit.path for hit in site.log) == ["3.jpg", "4.jpg", "5.jpg"]
