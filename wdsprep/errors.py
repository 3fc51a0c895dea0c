"""The three ways in which things go wrong: a whole call, one unit, one sample."""

import enum
import errno
import importlib
from types import ModuleType

# These speak of this machine and not of a source, and every further unit would meet them too.
OUR_OWN_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE)


class Blame(enum.StrEnum):
    """Whose failure it is that a unit is not done. Only a source's own can lead to its being given up."""

    SOURCE = "source"  # it was read, and is damaged or out of reach
    OUTPUT = "output"  # the disk or the store did not take the result
    WORKER = "worker"  # a process of this job died, stalled or ran out of something
    CALL = "call"  # the call does not name the source, or no longer describes it


class UsageError(Exception):
    """A wrong call or unusable input. The message names the cause and the fix."""


class NothingKept(UsageError):
    """The first look at the sources found no sample to store."""


class AlreadyReported(UsageError):
    """Under torchrun, rank 0 prints an error once and then every rank raises this."""


class SourceError(Exception):
    """A unit's source cannot be read to its end. The unit fails, and the job goes on."""


class Unreachable(SourceError):
    """The way to a source has failed, which says nothing about its content."""


class TransientError(Unreachable):
    """A fault that another try may not meet."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause  # what the server asked for


class NotDamage(SourceError):
    """The source itself may be sound, so `--accept-damaged` never gives it up for this."""

    def __init__(self, message: str, blame: Blame = Blame.CALL) -> None:
        super().__init__(message)
        self.blame = blame


class Corrupt(SourceError):
    """What was read so far may be wrong, and nobody can tell which part."""


class OutputError(OSError):
    """The output folder cannot be written to. Every further unit would meet this too, so the job stops."""


class Overtaken(OutputError):
    """Another job has saved a newer plan, so this one may change nothing more."""


class Rejected(Exception):
    """One sample cannot be used. It is counted under `reason` and skipped."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class ReadAgain(Exception):
    """A stream proved to need random access: what it has given so far is void."""


def blame_for(error: BaseException) -> Blame:
    """For an error that came up while a unit was read."""
    if isinstance(error, NotDamage):
        return error.blame
    if isinstance(error, OutputError):
        return Blame.OUTPUT
    if isinstance(error, SourceError | OSError) and getattr(error, "errno", None) not in OUR_OWN_FAULTS:
        return Blame.SOURCE
    return Blame.WORKER


def describe(error: BaseException) -> str:
    """One line for a person, from anyone's exception."""
    text = " ".join(str(error).split())[:600]
    if text and isinstance(error, UsageError | SourceError | OSError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def missing_extra(purpose: str, package: str, extra: str) -> UsageError:
    return UsageError(
        f"{purpose} needs {package}: run pip install '.[{extra}]' in the wdsprep checkout, or pip install {package}"
    )


def require(module: str, purpose: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, module, extra) from error
