"""Runs the manual's commands and Python blocks, as a reader would who follows one page in an empty folder."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import numpy as np
import pipelines
import pytest
import torch
import typer
from manual import pages, props
from PIL import Image

import wdsprep
from wdsprep import commands
from wdsprep.recipe.loading import load_recipe
from wdsprep.storage import LocalFolder

# Why a command is not run, and what tells such a command.
NOT_RUN = {
    "it installs packages from an outside host": r"^(pip install|make (encode|test))\b",
    "it reads or writes at an outside host": r"\b(https?|hf|s3|gs)://|^hf upload|--nnodes",
    "it needs Slurm": r"\b(sbatch|srun|scancel|scontrol|squeue|sacct)\b",
    "it needs a GPU": r"^(make gpu-report|vllm serve)",
    "it is a long benchmark or stress run": r"^make bench|stress/(chaos|fuzz)",
}
NEEDS_AN_EARLIER_ONE = "it reads the output of a command that is not run"
# These libraries need an environment of their own, in which tests/export/test_outside_readers.py runs their blocks.
OTHER_ENVIRONMENT = re.compile(r"^(from megatron|import streaming|import litdata)\b", re.MULTILINE)
SHOWN_ONLY = {"", "text", "json"}


def words_of(command):
    return shlex.split(command, comments=True)


def output_of(command):
    words = words_of(command)
    if "--out" in words:
        return words[words.index("--out") + 1]
    return None


def inputs_of(command):
    words = words_of(command)
    return [word for before, word in itertools.pairwise(words) if before != "--out"]


def reasons_not_to_run(page):
    """For each command of the page; None for one that is run."""
    reasons, made, not_made = {}, set(props.INPUTS), set()
    for command in (x for block in pages.blocks(page) if block.language == "sh" for x in block.commands):
        words = words_of(command)
        reason = next((why for why, pattern in NOT_RUN.items() if re.search(pattern, " ".join(words))), None)
        if not reason and set(inputs_of(command)) & (not_made - made):
            reason = NEEDS_AN_EARLIER_ONE
        reasons[command] = reason
        (not_made if reason else made).add(output_of(command))
    return reasons


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert {block.language for block in pages.blocks(page)} <= {"sh", "python", "yaml", *SHOWN_ONLY}


@pytest.mark.parametrize("page", pages.PAGES)
def test_a_command_that_is_not_run_still_has_real_flags_and_targets(page):
    subcommands = typer.main.get_command(commands.app).commands
    targets = re.findall(r"^([\w-]+):", (kit.ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in (command for command, reason in reasons_not_to_run(page).items() if reason):
        program, name, *arguments = words_of(command)
        if program == "wdsprep":
            subcommands[name].make_context(name, arguments)  # raises on an unknown or missing flag
        if program == "make":
            assert name in targets


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    found = {}
    for name, save in props.MODELS.items():
        folder = tmp_path_factory.mktemp("model")
        save(folder)
        found[name] = props.files_of(folder)
    return found


@pytest.fixture
def model_hub(repositories, monkeypatch, tmp_path):
    """This process and its children get every model from a Hub on loopback."""
    with contextlib.closing(props.ModelHub(repositories)) as hub:
        settings = hub.client_settings(tmp_path) | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setenv(name, str(settings[name]))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
        yield hub


class Reader:
    """Follows a page. `printed` has what its commands printed, and `names` the variables of its Python blocks."""

    def __init__(self, cli, site):
        self._cli, self._site, self._provided = cli, site, set()
        self.printed, self.names = "", {"__name__": "__main__"}

    def _provide_inputs(self, words):
        """Each is made when the page first names it, unless the page has made it."""
        for name, make in props.INPUTS.items():
            is_named = any(f"{word}/".startswith(f"{name}/") for word in words)
            if is_named and name not in self._provided and not os.path.exists(name):
                make(Path(name).absolute(), self._site)
                self._provided.add(name)

    def type(self, command):
        words = words_of(command)
        self._provide_inputs(inputs_of(command))
        if words[0] == "wdsprep" and "list.parquet" in words:  # its pictures are on loopback
            command += " --set source.download.private_hosts=true"
            words = [*words, "--set", "source.download.private_hosts=true"]
        needs_a_shell = re.search(r"[*?{<>|&;$]", re.sub(r"'[^']*'|#.*", "", command))
        if words[0] == "wdsprep" and not needs_a_shell:  # in this process, which has imported the libraries
            result = self._cli(*words[1:])
            self.printed += result.out + result.err
            return
        on_two_ranks = re.sub(r"--nproc.per.node[= ]\w+", "--nproc_per_node=2", command)
        shortened = re.sub(r"--steps (\d+)000\b", lambda steps: f"--steps {2 * int(steps[1])}", on_two_ranks)
        result = subprocess.run(["bash", "-eo", "pipefail", "-c", shortened], capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        self.printed += result.stdout + result.stderr

    def type_all(self, block):
        """An example may give its output the name that an earlier one did. It does not mean to resume that job."""
        in_use = set()
        for command in block:
            in_use.update(inputs_of(command))
            output = output_of(command)
            if output and output not in in_use and "--update" not in words_of(command):
                shutil.rmtree(output, ignore_errors=True)
                in_use.add(output)
            self.type(command)

    def execute(self, code):
        self._provide_inputs(re.findall(r'"([^"]+)"', code))
        exec(code, self.names)

    def follow(self, page):
        blocks, reasons = pages.blocks(page), reasons_not_to_run(page)
        for block in blocks:
            if block.file_name:
                with open(block.file_name, "a") as file:
                    file.write(f"{block.code}\n")
        for block in blocks:
            if block.language == "yaml":
                load_recipe(block.file_name or kit.write(Path("shown.yaml"), block.code))
            elif block.language == "python" and not block.file_name and not OTHER_ENVIRONMENT.search(block.code):
                self.execute(block.code)
            elif block.language == "sh":
                self.type_all([command for command in block.commands if not reasons[command]])


@pytest.fixture
def reader(model_hub, cli, site, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return Reader(cli, site)


CHECKED_MORE_CLOSELY = {"README.md", "captioners.md", "captions.md", "views.md", "columns.md", "lora.md", "remix.md"}
CHECKED_MORE_CLOSELY |= {"video.md"}


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(pages.PAGES.keys() - CHECKED_MORE_CLOSELY))
def test_a_pages_examples_run(reader, page):
    reader.follow(page)
    assert "Traceback" not in reader.printed


@pytest.mark.slow
def test_the_readme_leads_from_photos_to_a_lora_and_a_training_step(reader):
    reader.follow("README.md")
    trained = reader.names["unet"]
    untrained = type(trained).from_pretrained(reader.names["model"], subfolder="unet")
    assert 0 < (trained.conv_in.weight.cpu() - untrained.conv_in.weight).norm() < 1
    assert (len(kit.samples("latents")), os.path.exists("sheet.png")) == (props.COUNT, True)
    pipeline = pipelines.build("SD 1.5")
    pipeline.load_lora_weights("lora")
    assert all(x.any() for name, x in pipeline.unet.named_parameters() if "lora" in name)
    assert pipeline.get_active_adapters()


@pytest.mark.slow
def test_the_lora_page_trains_on_one_process_and_on_two(reader):
    reader.follow("lora.md")
    assert reader.printed.count("the LoRA is in lora") == 2  # of the two processes, only the first prints
    assert reader.names["loss"].isfinite()
    assert torch.load("lora/checkpoint.pt")["step"] == 4


@pytest.mark.slow
def test_the_captions_page_shows_what_is_printed(reader):
    reader.follow("captions.md")
    (shown,) = (block.code for block in pages.blocks("captions.md") if block.language == "text")
    assert shown in reader.printed
    assert set(kit.captions("chinese-latents")) == {"一只猫坐在窗台上"}


@pytest.mark.slow
def test_the_video_page_stores_the_clips_that_it_describes(reader):
    reader.follow("video.md")
    (shown,) = (block.code for block in pages.blocks("video.md") if block.language == "text")
    assert shown in reader.printed
    assert kit.manifest("latents")["buckets"] == {"832x480x33": 1, "832x480x17": 1}
    assert [sample["json"]["clip"]["start"] for sample in kit.samples("spans")] == [1]
    assert [sample["control_latent"].shape[1:] for sample in kit.samples("controlled")] == [(5, 60, 104)]
    assert Image.open("motion.webp").n_frames > 1
    assert "the LoRA is in lora" in reader.printed


@pytest.mark.slow
def test_the_page_on_new_columns_stores_those_that_it_names(reader):
    reader.follow("columns.md")
    assert {"latent", "t5_hidden", "dino_patches", "hi_latent"} <= kit.manifest("with-text")["columns"].keys()
    assert {"dino_patches", "hi_latent", "measures.json"} <= kit.manifest("plain")["columns"].keys()
    assert "t5_hidden" not in kit.manifest("plain")["columns"]
    assert kit.manifest("with-text")["samples"] == kit.manifest("plain")["samples"] == props.COUNT


@pytest.mark.slow
def test_the_views_page_stores_the_columns_that_it_names(reader):
    reader.follow("views.md")
    named = {
        "sizes": {"latent", "mid_latent", "hi_latent"},
        "pairs": {"latent", "control_latent", "prompt_hidden"},
        "masked": {"mask_weights"},
        "mixed": {"caption_1.txt", "prompt_hidden_1"},
    }
    for out, columns in named.items():
        assert columns <= kit.manifest(out)["columns"].keys(), out
        assert kit.manifest(out)["samples"] == props.COUNT, out
    assert set(kit.captions("masked")) == {"a photo of sks dog"}
    assert kit.captions("with-trigger")[-1] == "a photo of sks dog. A cat on a sofa."


@pytest.mark.slow
def test_the_remix_page_leads_from_raw_tars_to_a_training_set_and_copies_a_latent_once(reader, monkeypatch):
    detailed = [np.random.default_rng(n).integers(0, 256, (48, 64, 3), np.uint8) for n in range(8)]
    photos = {str(n): Image.fromarray(pixels).resize((640, 480)) for n, pixels in enumerate(detailed)}
    photos |= {"copy": photos["0"].resize((320, 240)), "blurred": kit.picture(0, (640, 480))}
    for number, names in enumerate([list(photos)[:5], list(photos)[5:]]):
        members = [[(f"{x}.jpg", kit.saved(photos[x])), (f"{x}.txt", f"caption {x}")] for x in names]
        kit.write_tar(Path(f"data/{number}.tar"), itertools.chain(*members))
    kit.write(Path("takedown.txt"), "3.jpg\n")
    written, publish, type_in = [], LocalFolder.publish, reader.type

    def note_file(folder, temporary, name):
        written[-1][1].append(temporary.path.read_bytes())
        publish(folder, temporary, name)

    monkeypatch.setattr(LocalFolder, "publish", note_file)
    monkeypatch.setattr(reader, "type", lambda command: (written.append((command, [])), type_in(command)))
    reader.follow("remix.md")

    skips = {skip["source_key"]: skip["reason"] for skip in kit.skips("final/train") if skip["key"]}
    assert skips == {"copy": "duplicate", "blurred": "filtered"}
    rewritten = 0
    for side in ("final/train", "final/val"):
        for sample in wdsprep.Dataset(side):
            latent = sample["latent"].numpy().tobytes()
            writes = [command.split()[1] for command, files in written for data in files if latent in data]
            assert writes in (["add", "add"], ["add", "add", "drop"])  # computed, copied, and beside the listed one
            assert sample["t5_hidden"].ndim == 2
            rewritten += "drop" in writes
    assert rewritten in (1, 5)  # one shard's
    train, val = kit.caption_numbers("final/train"), kit.caption_numbers("final/val")
    assert (sorted(train + val), len(val)) == ([0, 1, 2, 4, 5, 6, 7], 1 if rewritten == 1 else 2)
    assert next(iter(reader.names["train"]))["latent"].shape == (2, 4, 32, 32)
    assert 3 not in kit.caption_numbers("after-takedown")


@pytest.mark.slow
def test_the_captioners_page_leads_from_tars_to_a_scored_recaptioned_and_encoded_set(reader):
    reader.follow("captioners.md")
    final = wdsprep.Dataset("final")
    samples = [final[number] for number in range(len(final))]
    assert samples
    assert {"nsfw", "fit", "latent", "prompt_hidden"} <= samples[0].keys()
    assert all(x["nsfw"] < 0.9 and x["txt"] == x["long.txt"] != "" for x in samples)
    assert all(x["json"]["replaced_caption"].startswith("photo ") for x in samples)
