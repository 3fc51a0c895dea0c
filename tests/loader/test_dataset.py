import contextlib
import pickle
import shutil

import kit
import numpy as np
import pytest
import servers
import torch

import wdsprep
from wdsprep.dataset.remote.locks import locked


def size_of(cache):
    """Holds the lock under which downloads in the background take room."""
    with locked(cache / "locks" / "room", "measuring"):
        size = 0
        for path in cache.glob("*.shard*"):
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size
        return size


def test_it_gives_what_tarfile_gives(rich):
    dataset = pickle.loads(pickle.dumps(wdsprep.Dataset(rich)))
    assert len(dataset) == 61
    for ours, stock in zip(dataset, kit.samples(rich), strict=True):
        assert set(ours) == set(stock) - {"latent_range", "latent_flip_range"}
        assert [ours[name] for name in ("key", "txt", "json", "cls")] == [
            stock[x] for x in ("key", "txt", "json", "cls")
        ]
        low, high = stock["latent_range"].T[..., None, None]
        np.testing.assert_allclose(ours["latent"], low + stock["latent"] / 255 * (high - low), atol=1e-6)
        np.testing.assert_array_equal(ours["t_hidden"].numpy(), stock["t_hidden"], strict=True)
        np.testing.assert_array_equal(ours["png"].permute(1, 2, 0), stock["png"])
    assert dataset[-1]["key"] == stock["key"]


def test_chosen_columns(rich):
    assert list(wdsprep.Dataset(rich, columns=["latent", "txt"])[3]) == ["key", "latent", "txt"]
    with pytest.raises(wdsprep.UsageError, match="no column latents; it has latent, "):
        wdsprep.Dataset(rich, columns=["latents"])


def test_the_tars_and_the_manifest_are_enough(rich, tmp_path):
    copy = shutil.copytree(rich, tmp_path / "copy", ignore=shutil.ignore_patterns(".wdsprep", "index"))
    for ours, original in zip(wdsprep.Dataset(copy, cache_dir=tmp_path), wdsprep.Dataset(rich), strict=True):
        assert ours["key"] == original["key"]
        assert torch.equal(ours["latent_flip"], original["latent_flip"])


def test_an_unfinished_or_newer_dataset_is_refused(rich, tmp_path):
    copy = shutil.copytree(rich, tmp_path / "copy")
    kit.write(copy / "manifest.json", '{"format_version": 3}')
    with pytest.raises(wdsprep.UsageError, match="upgrade"):
        wdsprep.Dataset(copy)
    (copy / "manifest.json").unlink()
    with pytest.raises(wdsprep.UsageError, match="not complete"):
        wdsprep.Dataset(copy)


@pytest.mark.parametrize("where", ["http", "s3"])
def test_a_remote_folder_goes_through_a_bounded_cache(rich, tmp_path, request, where):
    files = {str(path.relative_to(rich)): path.read_bytes() for path in rich.rglob("*") if path.is_file()}
    if where == "s3":
        url = request.getfixturevalue("bucket").url
        request.getfixturevalue("bucket").client.pipe({f"{url}/{name}": data for name, data in files.items()})
    else:
        site = request.getfixturevalue("site")
        url, site.files = site.url, files
        site.faults["shard-000002.tar"] = [servers.status(503)] * 2
    cache = {"cache_dir": tmp_path / "cache", "cache_bytes": 450_000}
    assert sum(path.stat().st_size for path in rich.glob("*.tar")) > 600_000
    for remote, local in zip(wdsprep.Loader(url, 3, window=1, **cache), wdsprep.Loader(rich, 3, window=1), strict=True):
        assert remote["key"] == local["key"]
        assert torch.equal(remote["latent"], local["latent"])
        assert size_of(tmp_path / "cache") <= 450_000
    assert len([key for batch in wdsprep.Loader(url, 1, workers=2, **cache) for key in batch["key"]]) == 61


def test_a_corrupt_download_is_never_used(rich, site, tmp_path):
    site.files = {path.name: path.read_bytes().replace(b"id 1", b"id 7") for path in rich.iterdir() if path.is_file()}
    with pytest.raises(OSError, match="shard-000000.tar does not have its checksum"):
        wdsprep.Dataset(site.url, cache_dir=tmp_path)[0]


def test_a_refusal_is_not_tried_again(site):
    site.every = servers.status(403)
    with pytest.raises(PermissionError, match="credentials"):
        wdsprep.Dataset(site.url)
    assert len(site.log) == 1


def test_decoding_ignores_the_trainers_autocast_and_warns_of_nan(rich):
    latent = wdsprep.Dataset(rich)[0]["latent"]
    with torch.autocast("cpu", torch.bfloat16):
        inside = wdsprep.decode_latents(latent, rich)
    assert torch.equal(inside, wdsprep.decode_latents(latent, rich))
    with pytest.warns(UserWarning, match="not finite"):
        wdsprep.decode_latents(latent * torch.nan, rich)
