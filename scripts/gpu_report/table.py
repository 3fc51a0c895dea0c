"""The report as text."""

from typing import Any

BASELINES = ("plain", "plain compiled")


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
    rows = [f"  {x['ms_per_batch']:8.2f} ms {x['share']:4.0%}  {x['name'][:90]}" for x in forms[fastest]["kernels"]]
    return [f"The costliest kernels in a batch: {case}, {fastest}", *rows, ""]


def describe(report: dict[str, Any]) -> str:
    """The main figures come last, where a cut log still shows them."""
    lines = [line for case, results in report["cases"].items() for line in _kernels(case, results)]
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
    return "\n".join(lines)
