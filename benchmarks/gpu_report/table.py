"""The report as text."""

from typing import Any

BASELINES = ("plain", "plain compiled")
_QWEN_VAE_AIM_MS = 27  # for an image of 1024 px on an H100


def add_ratios(results: dict[str, dict[str, Any]]) -> None:
    """Each contender's speed over each baseline's, where both ran."""
    for figures in results.values():
        for baseline in BASELINES:
            theirs = results.get(baseline, {}).get("images_per_second")
            if theirs and "images_per_second" in figures:
                figures.setdefault("ratios", {})[baseline] = figures["images_per_second"] / theirs


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _row(name: str, cells: list[str]) -> str:
    return f"  {name:<16}" + "".join(f"{cell:>13}" for cell in cells)


def _contender(name: str, figures: dict[str, Any]) -> str:
    if "failed" in figures:
        return f"  {name:<16}FAILED: {figures['failed']}"
    cells = [
        f"{figures['images_per_second']:,.1f}",
        *(_shown(figures.get("ratios", {}).get(baseline), "{:.2f}x") for baseline in BASELINES),
        _shown(figures["busy_percent"], "{:.0f}%"),
        _shown(figures["peak_megabytes"], "{:,.0f} MB"),
        _shown(figures.get("error"), "{:.3%}"),
    ]
    return _row(name, cells)


def _kernels(case: str, results: dict[str, dict[str, Any]]) -> list[str]:
    """Of wdsprep's fastest form. The JSON has every contender's."""
    forms = {name: x for name, x in results.items() if name not in BASELINES and "kernels" in x}
    if not forms:
        return []
    fastest = max(forms, key=lambda name: forms[name]["images_per_second"])
    return _kernel_rows(f"{case}, {fastest}", forms[fastest]["kernels"])


def _kernel_rows(title: str, kernels: list[dict[str, Any]]) -> list[str]:
    rows = [f"  {x['ms_per_batch']:8.2f} ms {x['share']:4.0%}  {x['name'][:90]}" for x in kernels]
    return [f"The costliest kernels in a batch: {title}", *rows, ""]


def _qwen_vae(forms: dict[str, dict[str, Any]]) -> list[str]:
    lines = ["", f"Qwen-Image's VAE alone. The aim is under {_QWEN_VAE_AIM_MS} ms at 1024 px on an H100."]
    lines.append(_row("form", ["ms an image", "vs the aim", "precision", "error"]))
    for name, figures in forms.items():
        if "failed" in figures:
            lines.append(f"  {name:<16}FAILED: {figures['failed']}")
            continue
        spent = figures["ms_per_image"]
        cells = [f"{spent:,.1f}", f"{spent / _QWEN_VAE_AIM_MS:.0%}", figures["precision"], f"{figures['error']:.3%}"]
        lines.append(_row(name, cells))
    return lines


def _qwen_text(text: dict[str, Any]) -> list[str]:
    if "failed" in text:
        return ["", f"Qwen-Image's language model alone: FAILED: {text['failed']}"]
    lines = ["", f"Qwen-Image's language model alone ({text['runtime']}), against plain encode_prompt."]
    lines.append(_row("", ["captions/s", "plain", "vs plain", "distance"]))
    for name, figures in text["cases"].items():
        ours, plain = figures["captions_per_second"], figures["plain_captions_per_second"]
        lines.append(
            _row(name, [f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.2f}x", f"{figures['distance']:.3%}"])
        )
    return lines


def _wan_clip(contenders: dict[str, dict[str, Any]]) -> list[str]:
    lines = ["", "Wan 2.1's VAE alone on a clip, against plain diffusers in the same precision."]
    lines.append(_row("", ["s a clip", "vs plain", "precision", "peak memory", "error"]))
    plain = contenders.get("plain", {}).get("seconds_per_clip")
    for name, figures in contenders.items():
        if "failed" in figures:
            lines.append(f"  {name:<16}FAILED: {figures['failed']}")
            continue
        spent, peak = figures["seconds_per_clip"], _shown(figures["peak_megabytes"], "{:,.0f} MB")
        ratio = _shown(plain and plain / spent, "{:.2f}x")
        lines.append(_row(name, [f"{spent:,.2f}", ratio, figures["precision"], peak, f"{figures['error']:.3%}"]))
    return lines


def describe(report: dict[str, Any]) -> str:
    """The main figures come last, where a cut log still shows them."""
    lines = [line for case, results in report["cases"].items() for line in _kernels(case, results)]
    if kernels := report["qwen_vae"].get("triton", {}).get("kernels"):
        lines += _kernel_rows("Qwen-Image's VAE, triton", kernels)
    if kernels := report["wan_clip"].get("triton", {}).get("kernels"):
        lines += _kernel_rows("the start of Wan's clip, triton", kernels)
    if failure := report["attention"].get("failed"):
        lines.append(f"Attention alone: FAILED: {failure}")
    else:
        for shape, times in report["attention"].items():
            lines.append(f"Attention alone, {shape}: " + ", ".join(f"{name} {x:.2f} ms" for name, x in times.items()))
    lines += ["", f"{report['hardware']}; {report['model']}; {report['photos']}."]
    for group, tests in report["tests"].items():
        lines.append(f"GPU tests of the {group}: " + tests.get("passed", f"FAILED: {tests.get('failed')}"))
    header = ["images/s", "vs plain", "vs compiled", "busy", "peak memory", "error"]
    for case, results in report["cases"].items():
        lines += ["", _row(case, header), *(_contender(name, figures) for name, figures in results.items())]
    if report["qwen_vae"]:
        lines += _qwen_vae(report["qwen_vae"])
    if report["qwen_text"]:
        lines += _qwen_text(report["qwen_text"])
    if report["wan_clip"]:
        lines += _wan_clip(report["wan_clip"])
    return "\n".join(lines)
