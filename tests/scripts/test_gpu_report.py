import functools
import json
import os
import subprocess
import sys
import time

import kit
import pytest
import torch

from benchmarks.gpu_report import table
from benchmarks.gpu_report.meters import BusyMeter
from benchmarks.gpu_report.parts import Part

FORMS = ("triton", "library", "compiled")


@pytest.mark.parametrize(
    ("cases", "models_alone", "compiles"),
    [(["buckets"], ["qwen-vae", "qwen-text", "wan-clip"], False), (["256", "1024"], [], True)],
    ids=["traced only", "compiled"],
)
@pytest.mark.slow
def test_the_small_report_runs_every_part(tmp_path, cases, models_alone, compiles):
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_report",
        "--small",
        "--json",
        tmp_path / "r.json",
        "--cases",
        *cases,
    ]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": str(int(not compiles))}
    run = subprocess.run([*command, *models_alone], cwd=kit.ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert "passed" in report["tests"]["kernels"]["passed"]
    assert "PASSED" in report["tests"]["kernels"]["output"]
    assert list(report["cases"]) == cases
    for results in report["cases"].values():
        assert set(results) == {*FORMS, *table.BASELINES}
        assert all(form in results[form]["runtime"] for form in FORMS)
        for figures in results.values():
            assert figures["ratios"]["plain"] == figures["images_per_second"] / results["plain"]["images_per_second"]
            assert figures["error"] < 0.05
            assert len(figures["kernels"]) == 10
    assert all(words in run.stdout for words in ("images/s", "vs compiled", "costliest kernels", "two products"))
    if models_alone:
        assert set(report["qwen_vae"]) == {*FORMS, "2d"}
        assert max(figures["error"] for figures in report["qwen_vae"].values()) < 0.05
        assert report["qwen_text"]["runtime"].startswith("lean")
        assert max(figures["distance"] for figures in report["qwen_text"]["cases"].values()) < 0.05
        assert all(words in run.stdout for words in ("ms an image", "short captions", "long captions"))
        assert set(report["wan_clip"]) == {"triton", "library", "plain"}
        assert all(x["error"] < 0.05 and len(x["kernels"]) == 10 for x in report["wan_clip"].values())
        assert all(words in run.stdout for words in ("s a clip", "the start of Wan's clip"))


def test_the_made_up_language_model_has_the_published_size_and_template(tmp_path):
    from benchmarks.gpu_report import qwen_image
    from wdsprep.recipe import Recipe

    model = qwen_image.random_language_model(qwen_image.language_config(False), torch.device("meta"), torch.bfloat16)
    assert sum(x.numel() for x in model.model.language_model.parameters()) == 7_070_619_136
    (encoder,) = Recipe.model_validate({"model": qwen_image.write_pipeline(tmp_path, True), "vae": None}).bind()
    assert len(encoder.template_start("text_encoder")) == 34


@pytest.mark.slow
def test_a_part_that_raises_dies_or_hangs_is_reported_and_costs_no_other():
    raises, dies, hangs = (Part(functools.partial(*x)) for x in ((int, "x"), (os._exit, 7), (time.sleep, 600)))
    for part in (raises, dies, hangs):
        part.go()
    results = {"triton": raises.result(100), "plain": dies.result(100), "compiled": hangs.result(0.1)}
    results["library"] = {"images_per_second": 1234.5, "busy_percent": 97.2, "peak_megabytes": 2100.0}
    table.add_ratios(results)
    report = dict.fromkeys(("hardware", "model", "photos"), "") | {"cases": {"256": results}}
    report |= {"qwen_vae": {"2d": results["plain"]}, "qwen_text": results["triton"]}
    report |= {"wan_clip": {"plain": results["plain"]}}
    text = table.describe(report | {"tests": {"jobs": results["plain"]}, "attention": results["compiled"]})
    assert all(x in text for x in ("ValueError", "died with status 7", "out of time", "1,234.5", "97%", "2,100 MB"))
    assert (text.count("died with status 7"), text.count("ValueError")) == (4, 2)


def test_the_busy_meter_asks_for_its_own_card(tmp_path, monkeypatch):
    script = '#!/bin/sh\n[ "$1" = --id=GPU-abc ] && printf "90\\n[N/A]\\n100\\n"\n'
    kit.write(tmp_path / "nvidia-smi", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    meter = BusyMeter("abc")
    meter._thread.join(60)
    assert meter.stop(0, time.perf_counter()) == 95
