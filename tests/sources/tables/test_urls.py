import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections import Counter

import kit
import pytest
import servers
from PIL import Image

from wdsprep import UsageError


def url_list(site, path, count):
    rows = [f"{site.add(f'{i}.jpg', kit.jpeg(i))},caption {i},{i}" for i in range(count)]
    return kit.write(path, "\n".join(["Link,alt,score", *rows]))


def test_each_failure_has_its_reason(site, tmp_path, encode):
    local = kit.write(tmp_path / "private.jpg", kit.jpeg(0))
    urls = [site.add(f"{i}.jpg", kit.jpeg(i)) for i in range(7)] + [f"{site.url}/gone.jpg", local.as_uri()]
    site.faults["1.jpg"] = [servers.status(503)]
    site.faults["2.jpg"] = [servers.trickle(b"HTTP/1.1 200 OK\r\n\r\n")] * 2
    site.faults["3.jpg"] = [servers.trickle(b"HTTP/1.1 200 OK\r\nX-Slow: ")] * 2
    site.faults["4.jpg"] = [lambda request, data: request.serve(data, headers={"X-Robots-Tag": "noai"})]
    site.files["5.jpg"] = b"<html>"
    fields = {"source.download.timeout": 0.4, "source.download.retries": 1}
    out = encode(kit.write(tmp_path / "urls.txt", "\n".join(urls)), fields)
    assert [sample["json"]["url"] for sample in kit.samples(out)] == [urls[0], urls[1], urls[6]]
    assert {int(skip["key"]): skip["reason"] for skip in kit.skips(out)} == {
        **{2: "download_unreachable", 3: "download_unreachable", 4: "opted_out"},
        **{5: "unreadable_image", 7: "download_failed", 8: "bad_url"},
    }


@pytest.mark.slow
def test_an_outage_is_not_done_and_a_download_is_reused(site, tmp_path, cli, encode):
    source, raw = url_list(site, tmp_path / "a.csv", 7), tmp_path / "raw"
    flags = ["--out", raw, "--caption-col", "alt", "--rows", 6, "--set", "source.unit_size=3"]
    for i in (3, 4, 5):
        site.faults[f"{i}.jpg"] = [servers.status(503)]
    assert "outage" in cli("download", source, *flags, "--set", "source.download.retries=0", status=1).out
    site.log.clear()
    cli("download", source, *flags)
    assert sorted(hit.path for hit in site.log) == ["3.jpg", "4.jpg", "5.jpg"]

    site.log.clear()
    fields = {"source.caption": "alt", "source.rows": 6, "source.unit_size": 3, "filter.where": "score != 1"}
    out = encode(source, fields, raw=raw)
    assert (kit.captions(out), site.log) == (kit.numbered([0, 2, 3, 4, 5]), [])
    assert json.loads(kit.samples(out)[1]["json"]["meta"])["score"] == "2"
    assert kit.captions(encode(raw)) == kit.numbered(range(6))


@pytest.mark.slow
def test_under_torchrun_each_wanted_row_is_fetched_once(site, tmp_path, small):
    source = url_list(site, tmp_path / "a.csv", 16)
    flags = ["--caption-col", "alt", "--set", "source.unit_size=4", "--set", "filter.where=score != 5"]
    kit.finish(kit.start(source, "--out", tmp_path / "out", *small, *flags, launcher=kit.ranks(2)))
    assert Counter(hit.path for hit in site.log) == {f"{i}.jpg": 1 for i in range(16) if i != 5}
    assert kit.captions(tmp_path / "out") == kit.numbered(i for i in range(16) if i != 5)
    first_shard = min(kit.receipt_times(tmp_path / "out").values()) / 1e9
    assert first_shard < max(path.stat().st_mtime for path in (tmp_path / "out/.wdsprep/raw").glob("*.tar"))


def test_img2datasets_own_settings(site, tmp_path, encode):
    image = kit.jpeg(0)
    columns = {"url": [site.add("a.jpg", image)] * 2, "md5": [hashlib.md5(image).hexdigest(), "0"]}
    settings = {"resize_mode": "keep_ratio", "image_size": 20, "verify_hash": ["md5", "md5"]}
    out = encode(kit.write(tmp_path / "a.parquet", kit.parquet_bytes(columns)), {"source.download": settings})
    assert [(s["json"]["width"], s["json"]["height"]) for s in kit.samples(out)] == [(48, 40)]  # the original's
    (downloaded,) = (out / ".wdsprep/raw").glob("*.tar")
    with tarfile.open(downloaded) as tar:
        assert [Image.open(tar.extractfile(x)).size for x in tar if x.name.endswith(".jpg")] == [(24, 20)]
    assert "hash mismatch" in kit.skips(out)[0]["detail"]


def test_the_downloader_connects_to_nothing_but_the_listed_server(site, tmp_path):
    hook = f"""
import sys
def watch(event, arguments):
    if event == "socket.getaddrinfo":
        with open({str(tmp_path / "hosts")!r}, "a") as file:
            print(arguments[0], file=file)
        if arguments[0] != "127.0.0.1":
            raise OSError("blocked by the test")
sys.addaudithook(watch)
"""
    kit.write(tmp_path / "hook/sitecustomize.py", hook)
    command = [
        sys.executable,
        "-m",
        "wdsprep",
        "download",
        url_list(site, tmp_path / "a.csv", 1),
        "--out",
        tmp_path / "raw",
    ]
    environment = {k: v for k, v in os.environ.items() if "ALBUMENT" not in k} | {"PYTHONPATH": str(tmp_path / "hook")}
    subprocess.run(command, env=environment, check=True)
    assert set((tmp_path / "hosts").read_text().split()) == {"127.0.0.1"}


def test_without_the_extra_the_error_gives_the_install_command(site, tmp_path, encode, monkeypatch):
    monkeypatch.setitem(sys.modules, "img2dataset", None)
    with pytest.raises(UsageError, match=r"pip install '.\[urls\]'"):
        encode(url_list(site, tmp_path / "a.csv", 1))


@pytest.mark.slow
def test_two_lists_that_look_alike_stay_two_and_resizing_keeps_rotation_and_depth(site, tmp_path, encode):
    exif = Image.Exif()
    exif[0x0112] = 6
    images = {"x": kit.saved(kit.picture(0), exif=exif), "y": kit.saved(Image.new("I;16", (20, 20), 20000), "PNG")}
    x, y = (kit.write(tmp_path / name / "urls.txt", site.add(name, data)) for name, data in images.items())
    shutil.copystat(x, y)
    rotated, deep = kit.samples(encode([x, y], {"source.download.resize_mode": "no", "image.keep": True}))
    assert (rotated["json"]["width"], rotated["json"]["height"]) == (40, 48)
    assert (deep["png"] == 78).all()


def test_a_lists_own_key_label_and_nested_caption(site, tmp_path, encode):
    rows = [
        {"url": site.add(f"{n}.jpg", kit.jpeg(n)), "key": f"{2 - n:09d}", "kind": n + 5, "llm": {"short": f"text {n}"}}
        for n in range(3)
    ]
    source = kit.write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    fields = {"join.table": kit.write(tmp_path / "keep.jsonl", '{"key": "000000000"}'), "join.on": "key"}
    out = encode(source, fields | {"vae": "none", "source.label": "kind", "source.caption": "llm.short"})
    assert [(sample["txt"], sample["cls"]) for sample in kit.samples(out)] == [("text 2", 7)]


@pytest.mark.slow
def test_an_accepted_outage_is_fetched_again_unless_it_is_accepted_again(site, tmp_path, cli, encode):
    source, raw = url_list(site, tmp_path / "a.csv", 3), tmp_path / "raw"
    site.every = servers.status(503)
    cli("download", source, "--out", raw, "--accept-damaged", "--set", "source.download.retries=0", status=2)
    site.every = None
    with pytest.raises(UsageError, match="download_unreachable"):
        encode(source, {"vae": "none"}, raw=raw, accept_damaged=True)
    assert len(kit.samples(encode(source, {"vae": "none"}, raw=raw))) == 3


def test_resizing_keeps_profiles_the_background_and_the_size_and_skips_a_damaged_jpeg(site, tmp_path, encode):
    whole = kit.jpeg(0, (200, 200))
    images = {
        "profiled": kit.saved(Image.new("RGB", (400, 300), (202, 30, 30)), "PNG", icc_profile=kit.swapped_profile()),
        "transparent": kit.saved(Image.new("RGBA", (64, 64), (90, 90, 90, 0)), "PNG"),
        "damaged": whole[: len(whole) // 2] + whole[-2:],
    }
    source = kit.write(tmp_path / "urls.txt", "\n".join(site.add(*item) for item in images.items()))
    resizing = {"source.download.resize_mode": "center_crop", "source.download.image_size": 64}
    out = encode(source, resizing | {"vae": "none", "image.keep": True, "image.background": [0, 0, 0]})
    profiled, transparent = kit.samples(out)
    assert abs(profiled["png"].astype(int) - (30, 30, 202)).max() <= 3
    assert [profiled["json"][name] for name in ("width", "height", "crop")] == [400, 300, [50, 0, 350, 300]]
    assert transparent["png"].max() == 0
    assert [skip["reason"] for skip in kit.skips(out)] == ["failed_to_resize"]
