"""The format hub, read by `datasets`, and its card, read by a Markdown parser."""

import ast
import dataclasses
import re
import tempfile
from pathlib import Path

import bs4
import datasets
import kit
import pytest
from huggingface_hub import DatasetCard
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import PLAIN, assert_same_samples, write_dataset
from markdown_it import MarkdownIt

from wdsprep.export.api import export_dataset

MARKUP = [*"`|\\*_[]()<>&#$:'\"{}! aé\n\r\u2028", "```", "\n---\n", "<script>", "[a](b)", "&amp;", "www.a.b", "!!int"]
TAGS = {"h1", "h2", "p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def rendered(folder):
    html = MarkdownIt("commonmark").enable("table").render(DatasetCard.load(folder / "README.md").text)
    return bs4.BeautifulSoup(html, "html.parser")


def rows(page):
    return [[cell.text for cell in row.find_all("td")] for row in page.find_all("tr")]


def run_card(folder):
    """Runs the card's code, and gives its `decode` and the last sample of its loop."""
    names = {}
    exec(rendered(folder).pre.text.replace("USER/NAME", str(folder)), names)
    return names["decode"], names["sample"]


def test_datasets_gives_exactly_the_samples(encoded, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("export", encoded, "--format", "hub", "--out", "latents-hub")
    decode, last = run_card(tmp_path / "latents-hub")
    manual = {}
    exec(re.search(r"```python\n(import datasets.*?)```", (kit.ROOT / "docs/exports.md").read_text(), re.S)[1], manual)
    samples = list(map(decode, manual["table"]))
    assert_same_samples(samples, tmp_path / "latents-hub")
    assert_same_samples([*samples[:-1], last], tmp_path / "latents-hub")


@pytest.mark.parametrize("streaming", [False, True])
def test_each_split_comes_with_every_kind_of_column(split, cli, tmp_path, streaming):
    cli("export", split, "--format", "hub", "--out", tmp_path / "x")
    decode, _ = run_card(tmp_path / "x")
    tables = datasets.load_dataset(str(tmp_path / "x"), streaming=streaming)
    assert list(tables) == ["train", "test", "val"]
    for name, table in tables.items():
        assert_same_samples(map(decode, table), split / name)


def test_datasets_knows_each_splits_size_from_the_card(split, cli, tmp_path):
    cli("export", split, "--format", "hub", "--out", tmp_path / "x")
    stated = datasets.load_dataset_builder(str(tmp_path / "x")).info.splits
    assert stated.keys() == {"train", "test", "val"}
    for name, sizes in stated.items():
        shard_bytes = sum(path.stat().st_size for path in (tmp_path / "x" / name).glob("shard-*.tar"))
        assert (sizes.num_examples, sizes.num_bytes) == (len(kit.samples(split / name)), shard_bytes)


def test_datasets_notices_a_lost_shard(cli, tmp_path):
    cli("export", write_dataset(tmp_path / "plain", [2, 2]), "--format", "hub", "--out", tmp_path / "x")
    (tmp_path / "x/shard-000001.tar").unlink()
    with pytest.raises(datasets.exceptions.NonMatchingSplitsSizesError):
        datasets.load_dataset(str(tmp_path / "x"))


def test_the_card_describes_the_dataset(encoded, cli, tmp_path, vae_path):
    cli("export", encoded, "--format", "hub", "--out", tmp_path / "x")
    found, manifest = rows(rendered(tmp_path / "x")), kit.manifest(encoded)
    assert ["train", "24", str(len(manifest["shards"]))] in [row[:3] for row in found]
    assert ["32x16", "8"] in found
    assert ["latent", f".../{vae_path.name}", "", manifest["models"]["latent"]["revision"]] in found
    assert ["latent", "one draw from the VAE's posterior", "[-1, 1]", "0.0", "0.18215"] in found
    assert ["latent.npy", "latent", "uint8", "[channel=4, height=?, width=?]"] in [row[:4] for row in found]
    assert {column["member"] for column in manifest["columns"].values()} < {row[0] for row in found if row}


def test_an_edited_card_is_kept(cli, tmp_path):
    plain = write_dataset(tmp_path / "plain", [2])
    cli("export", plain, "--format", "hub", "--out", tmp_path / "x")
    card = kit.write(tmp_path / "x/README.md", "mine")
    assert "README.md exists" in cli("export", plain, "--format", "hub", "--out", tmp_path / "x", status=2).err
    assert card.read_text() == "mine"


@settings(max_examples=40)
@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=6).map("".join))
def test_users_text_stays_text(text):
    with tempfile.TemporaryDirectory() as scratch:
        root, column = Path(scratch), dataclasses.replace(PLAIN[0], member=f"{text}.npy", encoder=text, view=text)
        models = {text: {"model": text, "revision": text}}
        write_dataset(root / "dataset", [1], [column], classes=[text], models=models)
        export_dataset(root / "dataset", root / "x", format="hub", quiet=True)
        page, header = rendered(root / "x"), DatasetCard.load(root / "x/README.md").data.to_dict()

    shown = text.replace("\n", "\\n").replace("\r", "\\r").replace("\u2028", "\\u2028")
    assert {tag.name for tag in page.find_all()} <= TAGS
    assert ["0", shown] in rows(page)
    assert [shown, shown, "", shown] in rows(page)
    assert header.keys() == {"tags", "configs", "dataset_info"}
    assert header["dataset_info"]["features"][0]["name"] == column.member
    (entries,) = [node for node in ast.walk(ast.parse(page.pre.text)) if isinstance(node, ast.Dict)]
    assert [key.value for key in entries.keys] == ["key", text, "json"]
