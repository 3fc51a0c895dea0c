"""The whole job and one worker, against another commit of wdsprep, which `--against` names."""

import statistics

from benchmarks.kit import ROOT, Setup, code_of, line, result_in, verdict

_TARGET = 0.97
_CALLS = {
    "the whole job": ("job", "row.whole_job({vae!r}, 'cpu', {job!r}, pathlib.Path({scratch!r}))"),
    "one worker": ("workers", "row.run_worker({photos!r})"),
}


def run(setup: Setup) -> None:
    commit = setup.against or "HEAD"
    codes = [code_of(commit, setup.scratch), ROOT]
    inputs = {"job": setup.tars("commit-job", 5, 8), "photos": setup.tars("commit-workers", 1, 1600)[0]}
    for what, (row, template) in _CALLS.items():
        call = template.format(vae=setup.vae, scratch=str(setup.scratch), **inputs)
        count = setup.rounds * (3 if row == "workers" else 1)  # its rounds are short, and differ by more than 3%
        rounds = [[result_in(code, row, call) for code in codes] for _ in range(count)]
        then, now = map(statistics.median, zip(*rounds, strict=True))
        line(f"{what}, {then:.3g} images/s at {commit}", f"{now:.3g} images/s", verdict(now / then, _TARGET))
