"""Sana's text with SmolLM2 as its encoder, against version 0.2.0, which computes every token of every caption."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import wdsprep
from benchmarks.kit import ROOT, Setup, code_of, line, verdict
from benchmarks.text import captions

COMMIT, MODEL = "82edf95", "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_TEMPLATE = {"prompt.options.complex_human_instruction": None}  # so that a case shows only its own gain


class Case(NamedTuple):
    captions: list[str]
    fields: dict[str, Any]
    target: float


def _save_pipeline(folder: Path) -> None:
    """With a narrow VAE, from which `--model` takes the stride. It never runs."""
    import diffusers
    from transformers import AutoModel, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, add_bos_token=True)  # as Sana's own does
    parts = tokenizer, AutoModel.from_pretrained(MODEL)
    vae = diffusers.AutoencoderDC(encoder_block_out_channels=(32,) * 6, decoder_block_out_channels=(32,) * 6)
    diffusers.SanaPipeline(*parts, vae, None, None).save_pretrained(folder)


def _cases(short: list[str]) -> dict[str, Case]:
    chance = random.Random(0)
    mixed = short[:64] + [" ".join(chance.choices(short, k=12)) for _ in range(64)]
    chance.shuffle(mixed)
    return {
        f"{len(short)} short captions after Sana's instruction": Case(short, {}, 5),
        "1,000 samples with one caption": Case(short[:1] * 1000, NO_TEMPLATE, 10),
        "64 short captions among 64 of twelve sentences": Case(mixed, NO_TEMPLATE, 1.5),
    }


def _run_jobs(code: Path, jobs: dict[str, dict[str, Any]]) -> dict[str, float]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("timed_job.py")), json.dumps(jobs)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(code)}, text=True)
    report = json.loads(output.splitlines()[-1])
    assert Path(report["code"]).is_relative_to(code), report
    return report["seconds"]


def _worst_distance(ours: str, theirs: str) -> float:
    datasets = wdsprep.Dataset(ours), wdsprep.Dataset(theirs)
    states = [[np.asarray(x[row]["prompt_hidden"], np.float64) for x in datasets] for row in range(len(datasets[0]))]
    return max(float(np.linalg.norm(one - other) / np.linalg.norm(other)) for one, other in states)


def run(setup: Setup) -> None:
    if setup.random_weights:
        raise SystemExit(f"this row needs {MODEL}; leave --random-weights out")
    _save_pipeline(model := setup.scratch / "sana")
    cases, jobs = _cases(captions(setup)), {}
    for number, (name, case) in enumerate(cases.items()):
        tars = setup.tars(f"reuse{number}", 1, len(case.captions), captions=case.captions)
        fields = {"model": str(model), "vae": "none", "image.size": 64} | case.fields
        jobs[name] = {"sources": tars, "set": fields, "device": setup.device, "precision": "fp32", "quiet": True}

    codes = {"then": code_of(COMMIT, setup.scratch), "now": ROOT}
    rounds: dict[str, list[dict[str, float]]] = {when: [] for when in codes}
    outs = {}
    for _ in range(setup.rounds):
        for when, code in codes.items():
            outs[when] = {name: tempfile.mkdtemp(dir=setup.scratch) for name in jobs}
            rounds[when].append(_run_jobs(code, {name: job | {"out": outs[when][name]} for name, job in jobs.items()}))
    for name, case in cases.items():
        then, now = (statistics.median(seconds[name] for seconds in rounds[when]) for when in codes)
        distance = _worst_distance(outs["now"][name], outs["then"][name])
        line(name, f"{now:.2f} s, from {then:.1f}", f"{verdict(then / now, case.target)}; within {distance:.3%}")
