"""Users' own code: finding it, hashing it, and saying where it went wrong.

Nothing is imported until `Plugin.find` or `load` is called, and only a recipe that the user gave leads there.
"""

import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from wdsprep.errors import UsageError, describe
from wdsprep.text import first_few

_imported: dict[str, str] = {}  # the digest that each named module had when it was imported


class PluginError(UsageError):
    """The user's own code has raised, or broken its contract."""


def _with_absolute_path(use: str) -> str:
    """A stored recipe must name the same file from any working directory."""
    place, _, name = use.rpartition(":")
    is_file = place.endswith(".py")
    if not name.isidentifier() or not (is_file or all(part.isidentifier() for part in place.split("."))):
        raise ValueError("write it as FILE.py:NAME or package.module:NAME")
    if is_file:
        return f"{os.path.abspath(os.path.expanduser(place))}:{name}"
    return use


PluginName = Annotated[str, AfterValidator(_with_absolute_path)]


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _file_of(use: str) -> str:
    place = use.rpartition(":")[0]
    if place.endswith(".py"):
        if not os.path.isfile(place):
            raise PluginError(f"the plug-in {use} cannot be found: there is no file {place}")
        return place
    _make_importable(os.getcwd())  # as `python -m` does, and the `wdsprep` command does not
    try:
        found = importlib.util.find_spec(place)
    except Exception as error:  # finding a module imports its packages
        raise PluginError(f"the plug-in {use} cannot be found: {describe(error)}") from None
    if not (found and found.origin and os.path.isfile(found.origin)):
        raise PluginError(f"the plug-in {use} cannot be found: install {place}, or name its file as FILE.py:NAME")
    return found.origin


def _digest(code: bytes) -> str:
    return f"sha256:{hashlib.sha256(code).hexdigest()}"


@functools.cache
def _run_file(path: str, digest: str) -> types.ModuleType:
    """Runs the very bytes that were hashed, and never a stale .pyc."""
    code = Path(path).read_bytes()
    if _digest(code) != digest:
        raise PluginError(f"{path} was edited while the job was running; restore it")
    _make_importable(os.path.dirname(path))  # so that it can import the files beside it
    module = types.ModuleType(re.sub(r"\W", "_", f"plugin_{Path(path).stem}_{digest[-12:]}"))
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    return module


def _import_module(name: str, digest: str) -> types.ModuleType:
    module = importlib.import_module(name)
    if _imported.setdefault(name, digest) != digest:  # it was edited between two calls of `prepare`
        module, _imported[name] = importlib.reload(module), digest
    return module


@dataclass(frozen=True, slots=True)
class Plugin:
    use: str
    path: str
    digest: str  # of its file

    @classmethod
    def find(cls, use: str) -> "Plugin":
        path = _file_of(use)
        return cls(use, path, _digest(Path(path).read_bytes()))

    def load(self) -> Callable[..., Any]:
        place, _, name = self.use.rpartition(":")
        try:
            if place.endswith(".py"):
                module = _run_file(place, self.digest)
            else:
                module = _import_module(place, self.digest)
        except PluginError:
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(error, "while it was imported") from error
        if not callable(getattr(module, name, None)):
            own = [key for key, x in vars(module).items() if getattr(x, "__module__", None) == module.__name__]
            raise PluginError(f"the plug-in {self.use} cannot be found: {self.path} defines {first_few(own, 20)}")
        return getattr(module, name)

    def failure(self, error: BaseException, when: str) -> PluginError:
        """For an exception that came out of the user's code. It names the last line of theirs that ran."""
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
        if isinstance(error, SyntaxError) and error.filename == self.path:
            lines.append(error.lineno)
        where = f" at {self.path}, line {lines[-1]}" if lines else ""
        return PluginError(f"the plug-in {self.use} failed {when}{where}: {describe(error)}")

    def breach(self, function: Any, problem: str) -> PluginError:
        """For a result that breaks the contract. It names the line at which `function` is defined."""
        code = getattr(function, "__code__", None)
        if not (code and code.co_filename == self.path):  # one of torch's own modules, say
            code = getattr(self.load(), "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        return PluginError(f"the plug-in {self.use}{where} {problem}")
