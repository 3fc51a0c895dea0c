"""`wdsprep export`."""

from typing import Annotated

from typer import Option

from wdsprep.commands import flags
from wdsprep.export import ALL


def export(
    folder: flags.Folder,
    format: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(ALL)}.")],
    out: Annotated[str, Option(metavar="PATH", help="A folder, a .parquet or .csv table, or for some a .zip.")],
    encoder: Annotated[str | None, Option(metavar="NAME", help="The text or vision encoder, if several fit.")] = None,
    trusted: flags.Trust = False,
) -> None:
    """Write a dataset for another loader or trainer, for the Hugging Face Hub, or for an older script."""
    from wdsprep.export.api import export_dataset

    export_dataset(folder, out, format=format, encoder=encoder, trust_remote_code=trusted)
