"""When several views take turns, a batch has one size of the picture, and the masks and controls that go with it."""

import shlex
from collections.abc import Collection, Mapping
from typing import Any

from wdsprep.dataset.columns import Role
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.media.images.views import follows_main_size
from wdsprep.records import MAIN


def _views(reader: Reader) -> dict[str, Mapping[str, Any]]:
    return {MAIN: {}, **reader.manifest.recipe.get("views", {})}


def _sizes_of(reader: Reader, name: str) -> dict[str, Any]:
    """The views that hold the same as this one, each with its size. That is None for the main image's."""
    views = _views(reader)
    own = views[name].get("file"), views[name].get("store", "latent")
    return {x: view.get("size") for x, view in views.items() if (view.get("file"), view.get("store", "latent")) == own}


def _followers(reader: Reader, mixed: Collection[str | None]) -> list[str]:
    return [name for name, view in _views(reader).items() if follows_main_size(view) and name not in mixed]


def _at_the_size_of(reader: Reader, follower: str, view: str) -> str | None:
    wanted = _views(reader).get(view, {}).get("size")
    if wanted in (None, reader.manifest.recipe["image"]["size"]):
        return follower
    return next((name for name, size in _sizes_of(reader, follower).items() if size == wanted), None)


def in_one_size(reader: Reader, names: Mapping[str, str], view: str, mixed: Collection[str | None]) -> dict[str, str]:
    """`names` leads from the names in a batch to the stored ones. A mask that has no such size stays as it is."""
    columns, names = reader.columns, dict(names)
    others = {*mixed, *_sizes_of(reader, MAIN)} - {view}
    unwanted = {name for name, x in columns.items() if x.role is Role.LATENT and x.view in others}
    for follower in _followers(reader, mixed):
        sizes, chosen = _sizes_of(reader, follower), _at_the_size_of(reader, follower, view) or follower
        unwanted |= {name for name, x in columns.items() if sizes.get(x.view or "")}
        for name in [name for name in names if name.startswith(follower) and columns[names[name]].view == follower]:
            if (stored := chosen + name.removeprefix(follower)) in columns:
                names[name] = stored
    return {name: stored for name, stored in names.items() if name not in unwanted or name != stored}


def check_sizes_fit(reader: Reader, names: Mapping[str, str], view: str, mixed: Collection[str | None]) -> None:
    for name, stored in names.items():
        follower = reader.columns[stored].view or ""
        is_a_picture = reader.columns[stored].role in (Role.LATENT, Role.WEIGHTS, Role.IMAGE)
        if is_a_picture and follower in _followers(reader, mixed) and not _at_the_size_of(reader, follower, view):
            own, (width, height) = _views(reader)[follower], _views(reader)[view]["size"]
            fields = {"file": own["file"], "store": own["store"], "size": f"{width}x{height}"}
            flags = [
                f"--set {shlex.quote(f'views.{view}_{follower}.{x}={value}')}" for x, value in fields.items() if value
            ]
            raise UsageError(
                f"{name} lies on the main image, and {reader.url} does not have it in the size of the view {view}. "
                f"Leave it out of columns, or store it with: wdsprep add {shlex.quote(reader.url)} {' '.join(flags)}"
            )
