"""Which of several pictures is the one to learn, and how to say so."""

import shlex
from collections.abc import Iterable, Sequence

from wdsprep.dataset.fields import field_in, plain_name
from wdsprep.errors import UsageError
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CONTROL, MAP, MASK, PLAIN, TARGET, role_of


class Companions(UsageError):
    """Some pictures belong to others. `main` and `controls` are references that would read them so."""

    def __init__(
        self, finding: str, main: str | None, controls: Sequence[str], is_certain: bool, otherwise: str, named: int = 0
    ) -> None:
        """`named` is how many views the recipe has already."""
        self.main, self.controls, self.is_certain = main, controls, is_certain
        changes = [("source.image", main)] if main else []
        changes += as_controls(controls, named)
        together = f" If they go together, add {as_flags(changes)}." if controls else ""
        super().__init__(f"{finding}.{together} {otherwise}")


def as_controls(files: Sequence[str], named: int = 0) -> list[tuple[str, str]]:
    """The recipe's fields that make these files controls, after `named` views. All but the very first are optional."""
    changes = []
    for number, file in enumerate(files, 1 + named):
        view = f"views.control{number}" if number > 1 else "views.control"
        changes.append((f"{view}.file", file))
        if number > 1:
            changes.append((f"{view}.optional", "true"))
    return changes


def as_flags(changes: Iterable[tuple[str, str]]) -> str:
    return shlex.join(word for path, value in changes for word in ("--set", f"{path}={value}"))


def _same_column(one: str, other: str) -> bool:
    return len({plain_name(field_in(x)).removesuffix("_file_name") for x in (one, other)}) == 1


def main_column(table: str, columns: Sequence[str], usual: str | None, context: Context) -> str | None:
    """Of a table's columns of pictures, the one that no view takes. `usual` is the one with a usual name, if any.

    Raises Companions if that would be a guess, or if a control is sought and some column seems to be one.
    """
    chosen = context.spec.image
    free = [x for x in columns if not any(_same_column(x, taken) for taken in (*context.view_files, chosen or ""))]
    free = [x for x in free if role_of(x) != MASK or len(free) == 1]
    targets = [x for x in free if role_of(x) == TARGET]
    plain = [x for x in free if role_of(x) == PLAIN]
    usual = usual if usual in free else None
    if context.spec.samples == "pictures" and usual:
        return chosen or usual
    main = chosen or next(iter(targets), usual) or next(iter(plain or free[::-1]), None)
    others = [x for x in free if x != main]
    is_clear = chosen or not others or (main == usual and targets in ([], [main]))
    is_clear = is_clear or (len(targets) == 1 and not usual and bool(context.view_files))
    if not context.asks or (is_clear and not (others and context.seeks_controls)):
        return main
    is_certain = bool(is_clear or len(targets) == 1) and all(role_of(x) in (CONTROL, PLAIN) for x in others)
    is_certain |= is_clear and len(others) == 1 and role_of(others[0]) == MAP
    raise Companions(
        f"each row of {table} has several pictures, in {', '.join([str(main), *others])}",
        None if chosen else main,
        others,
        is_certain,
        "To take only one of them, name it with --set source.image=COLUMN",
        len(context.view_files),
    )
