"""Which stored columns a Loader reads, and the name that each has in a batch."""

from collections.abc import Collection, Sequence

from wdsprep.dataset.columns import Column, Role, view_latents, with_role
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.collate.choices import Choices
from wdsprep.loader.collate.sizes import in_one_size
from wdsprep.loader.dataset import choose_columns
from wdsprep.records import MAIN


def _name_as_main(latent: Column) -> str:
    if latent.mirrors:
        return "latent_flip"
    return "latent"


def _with_view(reader: Reader, stored: Sequence[str], view: str) -> dict[str, str]:
    """The view's latents take the place of the main view's."""
    latents = view_latents(reader.columns.values())
    renamed = {column.name: _name_as_main(column) for column in latents if column.view == view}
    if not renamed:
        views = ", ".join(dict.fromkeys(str(column.view) for column in latents)) or "none"
        raise UsageError(f"view={view!r}: {reader.url} has no latents of that view; it has those of: {views}")
    if any(reader.columns[name].optional for name in renamed):
        raise UsageError(f"view={view!r}: that view is optional in {reader.url}, so not every batch would have latent")
    of_main_size = {column.name for column in with_role(reader.columns.values(), Role.LATENT) if column.view == MAIN}
    replaced = set() if view == MAIN else of_main_size
    return {renamed.get(name, name): name for name in stored if name not in replaced}


def _offered(reader: Reader, choices: Choices, mixed: Collection[str | None]) -> dict[str, str]:
    stored = choose_columns(reader, None)
    if choices.caption_weights:  # the other captions' columns are read in place of the first one's
        stored = [name for name in stored if not reader.columns[name].caption]
    if choices.view is None:
        return {name: name for name in stored}
    names = _with_view(reader, stored, choices.view)
    return in_one_size(reader, names, choices.view, mixed) if mixed else names


def name_columns(
    reader: Reader, chosen: Sequence[str] | None, choices: Choices, mixed: Collection[str | None] = ()
) -> dict[str, str]:
    """From the names in a batch to the stored ones. `chosen` is the Loader's `columns`, and may use either.

    `mixed` has the views that take turns, if `choices.view` is one of several.
    """
    offered = _offered(reader, choices, mixed)
    if chosen is None:
        return {name: stored for name, stored in offered.items() if not reader.columns[stored].empty_of}
    if isinstance(chosen, str):
        chosen = [chosen]
    in_batch = {stored: name for name, stored in offered.items()}
    names = [in_batch.get(name, name) for name in chosen if name != "key"]
    for name in names:
        if name in offered:
            continue
        if name in reader.columns and reader.columns[name].caption:
            raise UsageError(f"with caption_weights, a caption comes under the first one's names; leave {name} out")
        raise UsageError(f"{reader.url} has no column {name}; it has {', '.join(offered)}")
    if choices.view is not None and not {"latent", "latent_flip"}.intersection(names):
        raise UsageError(f"view={choices.view!r} says which view comes as latent, so add latent to columns")
    return {name: offered[name] for name in names}
