import argparse
import dataclasses
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_report import contenders, inputs, models_alone, qwen_image, table, wan_clip
from benchmarks.gpu_report.inputs import Setting
from benchmarks.gpu_report.parts import Part, gpu_tests
from wdsprep.processes import usable_cores

_TOTAL_SECONDS = 450
_PREPARATION_SECONDS = 170
_PART_SECONDS = 75
_TEST_GROUPS = {"kernels": ["tests/encoders"], "jobs": ["tests", "--ignore=tests/encoders"]}
_SMALL_TEST_GROUPS = {"kernels": ["tests/encoders/vae", "-k", "attention"]}
_CONTENDERS: dict[str, Callable[[Setting], dict[str, Any]]] = {
    "triton": functools.partial(contenders.whole_job, form="triton"),
    "plain": functools.partial(contenders.plain_loop, compiled=False),
    "library": functools.partial(contenders.whole_job, form="library"),
    "compiled": functools.partial(contenders.whole_job, form="compiled"),
    "plain compiled": functools.partial(contenders.plain_loop, compiled=True),
}
_QWEN_VAE, _QWEN_TEXT, _WAN_CLIP = "qwen-vae", "qwen-text", "wan-clip"
_CASE_NAMES = [*(case.name for case in inputs.CASES), _QWEN_VAE, _QWEN_TEXT, _WAN_CLIP]
# The most telling contenders run first, in case time runs out.
_ORDER = ("triton", "plain", "2d", "text", "library", "compiled", "plain compiled")


class _Run(NamedTuple):
    case: str
    contender: str
    function: Callable[[], dict[str, Any]]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-report ARGS=")
    parser.add_argument("--images", type=Path, help="a folder of JPEG photos; default: made-up ones")
    parser.add_argument("--cases", nargs="+", choices=_CASE_NAMES, default=_CASE_NAMES, help="default: all")
    parser.add_argument("--json", type=Path, default=Path("gpu-report.json"), help="where to save the figures")
    parser.add_argument("--small", action="store_true", help="a tiny model on the CPU, to test the report itself")
    arguments = parser.parse_args()
    if not (arguments.small or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device; to try the report without one, add --small")
    arguments.photos = []
    if arguments.images:
        found = sorted(path for path in arguments.images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        arguments.photos = [path.read_bytes() for path in found[:512]]
        if not found:
            parser.error(f"{arguments.images} holds no JPEG")
    return arguments


def _test_and_compile(settings: Sequence[Setting], small: bool, scratch: Path, deadline: float) -> dict[str, Any]:
    """Runs the groups of GPU tests side by side. Nothing is timed yet, so spare cores fill torch.compile's cache."""
    groups = _SMALL_TEST_GROUPS if small else _TEST_GROUPS
    logs = {name: scratch / f"{name}.log" for name in groups}
    for log in logs.values():
        log.touch()
    parts = [Part(functools.partial(gpu_tests, selection, logs[name])) for name, selection in groups.items()]
    for name in ("compiled", "plain compiled"):
        for setting in settings:
            if len(parts) < usable_cores() // 2:
                parts.append(Part(functools.partial(_CONTENDERS[name], dataclasses.replace(setting, seconds=0))))
    for part in parts:
        part.go()
    results = [part.result(deadline - time.monotonic()) for part in parts]
    return {name: result | {"output": logs[name].read_text()} for name, result in zip(groups, results, strict=False)}


def _one_at_a_time(functions: Sequence[Callable[[], dict[str, Any]]], deadline: float, each: float) -> list[Any]:
    """The next part does its imports while this one runs."""
    results, upcoming = [], Part(functions[0])
    for following in [*functions[1:], None]:
        part = upcoming
        if time.monotonic() < deadline:
            part.go()
        if following:
            upcoming = Part(following)
        results.append(part.result(min(each, deadline - time.monotonic())))
        print(f"{len(results)} of {len(functions)} parts are over", file=sys.stderr, flush=True)
    return results


def _qwen_image_runs(cases: Sequence[str], small: bool, device: str, scratch: Path) -> list[_Run]:
    if not {_QWEN_VAE, _QWEN_TEXT} & set(cases):
        return []
    side, seconds = (8, 0.1) if small else (1024, 2.0)
    trial = models_alone.Trial(qwen_image.write_pipeline(scratch / "qwen-image", small), device, side, seconds)
    runs = [_Run(_QWEN_VAE, x, functools.partial(models_alone.vae_alone, trial, x)) for x in models_alone.VAE_FORMS]
    runs.append(_Run(_QWEN_TEXT, "text", functools.partial(models_alone.text_alone, trial)))
    return [run for run in runs if run.case in cases]


def _clip_runs(cases: Sequence[str], small: bool, device: str, scratch: Path) -> list[_Run]:
    if _WAN_CLIP not in cases:
        return []
    trial = wan_clip.write_trial(scratch / "wan", device, small)
    return [_Run(_WAN_CLIP, x, functools.partial(wan_clip.clip_alone, trial, x)) for x in wan_clip.CONTENDERS]


def _report(arguments: argparse.Namespace, scratch: Path, start: float) -> dict[str, Any]:
    small = arguments.small
    device, seconds, patience = ("cpu", 0.2, 4) if small else ("cuda", 6.0, 1)  # a CPU compiles slowly
    vae, model = inputs.find_vae(scratch, small)
    settings = []
    for case in inputs.SMALL_CASES if small else inputs.CASES:
        if case.name in arguments.cases:
            tars = inputs.write_tars(case, arguments.photos or inputs.made_up_photos(case.photo_side), scratch)
            settings.append(Setting(case, vae, tars, device, seconds, scratch))
    tests = _test_and_compile(settings, small, scratch, start + patience * _PREPARATION_SECONDS)

    runs = _qwen_image_runs(arguments.cases, small, device, scratch)
    runs += _clip_runs(arguments.cases, small, device, scratch)
    for name, contender in _CONTENDERS.items():
        runs += [_Run(setting.case.name, name, functools.partial(contender, setting)) for setting in settings]
    runs.sort(key=lambda run: _ORDER.index(run.contender))
    shapes = [(1, 16, 8)] if small else [(32, 1024, 512), (4, 16384, 512)]
    attention_alone = functools.partial(contenders.attention_kernels, device, shapes)
    functions: list[Callable[[], dict[str, Any]]] = [attention_alone, *(run.function for run in runs)]
    attention, *results = _one_at_a_time(functions, start + patience * _TOTAL_SECONDS, patience * _PART_SECONDS)
    cases: dict[str, dict[str, Any]] = {setting.case.name: {} for setting in settings}
    for run, figures in zip(runs, results, strict=True):
        cases.setdefault(run.case, {})[run.contender] = figures
    qwen_vae, qwen_text = cases.pop(_QWEN_VAE, {}), cases.pop(_QWEN_TEXT, {}).get("text", {})
    clip = cases.pop(_WAN_CLIP, {})
    for figures in cases.values():
        table.add_ratios(figures)
    return {
        "hardware": f"{device if small else torch.cuda.get_device_name()}, {usable_cores()} cores, "
        f"torch {torch.__version__}",
        "model": model,
        "photos": f"{len(arguments.photos)} photos" if arguments.photos else "made-up photos",
        "tests": tests,
        "cases": cases,
        "qwen_vae": qwen_vae,
        "qwen_text": qwen_text,
        "wan_clip": clip,
        "attention": attention,
        "seconds": time.monotonic() - start,
    }


def main() -> None:
    start, arguments = time.monotonic(), _parse()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if arguments.small:
        os.environ["TRITON_INTERPRET"] = "1"
    with tempfile.TemporaryDirectory(prefix="wdsprep-report-", ignore_cleanup_errors=True) as scratch:
        report = _report(arguments, Path(scratch), start)
    arguments.json.write_text(json.dumps(report, indent=1))
    print(f"{table.describe(report)}\n\nSaved {arguments.json} after {report['seconds']:.0f} s.")
    parts = [report["attention"], *report["tests"].values(), *report["qwen_vae"].values(), report["qwen_text"]]
    parts += [figures for case in (*report["cases"].values(), report["wan_clip"]) for figures in case.values()]
    sys.exit(any("failed" in part for part in parts))


if __name__ == "__main__":
    main()
