"""Optional logging of a run to Weights & Biases."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from wdsprep.errors import UsageError, describe, require
from wdsprep.jobs.progress import Totals

_EVERY_SECONDS = 10


@contextlib.contextmanager
def tracking(project: str | None, settings: Mapping[str, Any]) -> Iterator[Callable[[Totals, float], None]]:
    """Gives a function that takes the totals and the rate, as often as one likes."""
    if not project:
        yield lambda totals, rate: None
        return
    wandb = require("wandb", "--wandb", "wandb")
    # By default it would upload the command line and the terminal's text, and a source may hold a token.
    private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, disable_code=True, silent=True)
    try:
        run = wandb.init(project=project, job_type="encode", config=dict(settings), settings=private)
    except wandb.Error as error:
        raise UsageError(f"cannot log to Weights & Biases ({describe(error)}); run `wandb login`") from None
    latest: dict[str, float] = {}
    logged = 0.0

    def log(totals: Totals, rate: float) -> None:
        nonlocal logged
        latest.update(samples=totals.written, units=totals.units, failed_units=totals.failed, images_per_second=rate)
        latest.update({f"skipped/{reason}": count for reason, count in totals.skipped.items()})
        if time.monotonic() - logged >= _EVERY_SECONDS:
            logged = time.monotonic()
            run.log(dict(latest))

    with run:
        yield log
        run.log(latest)
