"""Runs jobs, and prints the seconds that each spends in its models. It works with any release on the path.

Its argument is a JSON object: for each job's name, the arguments of `wdsprep.prepare`.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import wdsprep
from wdsprep.run.device.engine import Engine

seconds: list[float] = []


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    for name in ("launch", "land"):
        setattr(Engine, name, timed(getattr(Engine, name)))
    totals = {}
    for name, arguments in json.loads(sys.argv[1]).items():
        seconds.clear()
        if not wdsprep.prepare(**arguments).complete:
            raise SystemExit(f"the job {name} did not finish")
        totals[name] = sum(seconds)
    print(json.dumps({"code": wdsprep.__file__, "seconds": totals}))


if __name__ == "__main__":
    main()
