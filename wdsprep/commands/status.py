"""The exit status of the commands that can be resumed."""

from collections.abc import Callable

from wdsprep.jobs.console import Console


def exit_status(is_complete_after_running: Callable[[], bool]) -> int:
    try:
        return 0 if is_complete_after_running() else 1
    except KeyboardInterrupt:
        Console().error("interrupted; run the same command again to go on")
        return 1
