"""Jobs whose units are too few, too large, or awkward to stream."""

import gzip
import os

import kit
import pytest

NO_VAE = {"vae": "none"}


@pytest.mark.parametrize("compressed", [True, False])
def test_a_huge_compressed_tar_is_warned_of(tmp_path, encode, capfd, compressed):
    data = kit.tar_bytes(kit.pairs(range(4)))
    small = kit.write(tmp_path / "0.tar", data)
    huge = kit.write(tmp_path / "1.tar", gzip.compress(data) if compressed else data)
    os.truncate(huge, 1_200_000_000)  # sparse, and never read: the limit falls before it
    encode([small, huge], NO_VAE | {"limit": 2})
    warning = capfd.readouterr().err
    words = ("1.tar (1.2 GB)", "stand idle", "a kill would cost", "To get more units")
    assert [word in warning for word in words] == [compressed] * 4


def test_many_large_tars_are_no_cause_for_a_warning(tmp_path, encode, capfd):
    for number in range(12):
        os.truncate(kit.write_tar(tmp_path / f"in/{number:02d}.tar", kit.pairs([number]), "w:gz"), 1_200_000_000)
    kit.write_tar(tmp_path / "in/00.tar", kit.pairs([0]))
    encode(tmp_path / "in", NO_VAE | {"limit": 1})
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["txt", "cls"])
def test_a_stream_whose_sidecars_follow_its_images_is_encoded_once(tmp_path, encode, on_decoding, suffix):
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(40)} | {f"{n}.{suffix}": str(n) for n in range(40)}
    first = kit.write_tar(tmp_path / "0.tar", {"a.jpg": kit.jpeg(99), f"a.{suffix}": "99"})
    source, log = kit.write_tar(tmp_path / "1.tar.gz", files, "w:gz"), tmp_path / "log"

    def note(seed):
        with open(log, "a") as file:
            print(seed, file=file)

    on_decoding(range(3, 40), note)  # the check at the start may look at the first three
    out = encode([first, source], NO_VAE, batch_size=2)
    assert [int(sample[suffix]) for sample in kit.samples(out)] == [99, *range(40)]
    assert sorted(map(int, log.read_text().split())) == list(range(3, 40))


def test_a_stream_with_no_captions_at_all_is_read_once(site, encode):
    urls = [site.add(f"{n}.tar", kit.tar_bytes({f"{k}.jpg": kit.jpeg(k + n) for k in range(20)})) for n in range(4)]
    assert len(kit.samples(encode(urls, NO_VAE))) == 80
    assert len(site.hits("1.tar")) == 1
