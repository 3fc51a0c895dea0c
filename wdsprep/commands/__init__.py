"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import gc
import io
import os
import sys
import time
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import wdsprep
from wdsprep.commands import audit, changing, download, encode, export, recipes, remix
from wdsprep.errors import AlreadyReported, SourceError, UsageError, describe
from wdsprep.jobs.console import Console
from wdsprep.processes import die_with_parent

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    encode.encode,
    changing.add,
    changing.drop,
    download.download,
    remix.remix,
    audit.inspect,
    audit.verify,
    audit.preview,
    export.export,
    recipes.recipes,
):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Turn images and captions into WebDataset shards of latents, text encodings and vision features."""
    if version or not context.invoked_subcommand:
        print(wdsprep.__version__ if version else context.get_help())
        raise typer.Exit
    if context.invoked_subcommand in ("encode", "add", "drop", "download", "remix"):
        from wdsprep.jobs.ranks.srun import tasks_as_ranks

        context.with_resource(tasks_as_ranks(Console().warn))


def _fail(message: str, status: int) -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)  # the first rank prints the same and exits, and torchrun then ends this one
    Console().error(message)
    return status


def run(arguments: Sequence[str]) -> int:
    """The exit status: 0 complete, 1 incomplete, 2 a wrong call or unusable input."""
    try:
        return app(list(arguments), prog_name="wdsprep", standalone_mode=False) or 0
    except AlreadyReported:
        return 2
    except UsageError as error:
        return _fail(str(error), 2)
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)
    except SourceError as error:
        return _fail(str(error), 1)
    except BrokenPipeError:
        return 1
    except OSError as error:
        wrong_path = isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError)
        return _fail(describe(error), 2 if wrong_path else 1)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption must not end a report in an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    # Most of a short run is imports. These spare it a scan of every installed package for pydantic's plug-ins,
    # and the collector's passes over what the imports make, on the way in and again on the way out.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.set_threshold(100_000)
    if arguments is None:
        arguments = sys.argv[1:]
    status = run(arguments)
    gc.freeze()
    sys.exit(status)
