"""Recipes from YAML files and `--set`, with errors of one line."""

import copy
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from wdsprep.dataset.columns import FIRST_HIDDEN, FIRST_LATENT
from wdsprep.dataset.migrations.reading import reading_to_keep
from wdsprep.dataset.migrations.views import defaults_to_keep
from wdsprep.encoders import SECTIONS
from wdsprep.encoders.model_names import absolute_name
from wdsprep.errors import UsageError
from wdsprep.recipe import Recipe
from wdsprep.recipe.several_sizes import expand_sizes
from wdsprep.text import Decoder, unfenced

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.yaml"))}
_REFERENCES = re.compile(
    r"source\.(image|caption|label|url|caption_template)|views\.\w+\.file|join\.on|captioners\.\w+\.(prompt|system)"
)
_LISTS_OF_REFERENCES = "source.captions", "source.ignore", "join.caption", "filter.where"
_MAX_BYTES = 2**20
_PLAIN_SECTIONS = "source", "filter", "image", "limits"


def _parse_yaml(text: str, where: str) -> Any:
    import yaml

    class YamlLoader(yaml.SafeLoader):
        """Refuses a repeated key, of which PyYAML would keep the last in silence."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if repeated := next((key for key in keys if keys.count(key) > 1), None):
                raise yaml.MarkedYAMLError(problem=f"{repeated} is given twice", problem_mark=node.start_mark)
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, YamlLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        if "'\\t'" in problem:
            problem = "YAML takes no tab here; use spaces"
        if mark:
            where = f"{where}, line {mark.line + 1}"
        raise UsageError(f"{where}: {problem}") from None


def _read(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    path = BUILT_IN.get(str(recipe)) or Path(recipe).expanduser()
    if not path.is_file():
        raise UsageError(f"no recipe {recipe}: name a YAML file or one of {', '.join(BUILT_IN)}")
    if path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{recipe} is too large to be a recipe; name a YAML file")
    # Word processors and web pages leave no-break spaces, which YAML would make part of a key.
    text = Decoder().decode(path.read_bytes(), str(recipe)).replace("\xa0", " ")
    fields = _parse_yaml(unfenced(text), str(recipe))
    if not isinstance(fields, dict):
        raise UsageError(f"{recipe} must hold sections such as `image:` and `vae:`")
    for name in ("vae", "prompt"):
        if fields.get(name, "") is None:
            raise UsageError(
                f"{recipe} has an empty `{name}:`; write `{name}: none`, or leave the line out for the default"
            )
    for name in _PLAIN_SECTIONS:
        if fields.get(name, "") is None:  # all its lines are commented out
            del fields[name]
    _find_plugins(fields, path.parent)
    return fields


def _beside(use: Any, folder: Path) -> Any:
    if isinstance(use, list):
        return [_beside(item, folder) for item in use]
    file = str(use).rpartition(":")[0]
    if file.endswith(".py") and not os.path.exists(file) and (folder / file).is_file():
        return f"{folder}/{use}"
    return use


def _find_plugins(fields: dict[str, Any], folder: Path) -> None:
    """A plug-in's file that is not in the working directory is looked for beside the recipe."""
    sections = [fields.get("vae"), fields.get("filter")]
    for entries in map(fields.get, SECTIONS):
        sections += entries.values() if isinstance(entries, dict) else ()
    for section in sections:
        if isinstance(section, dict) and "use" in section:
            section["use"] = _beside(section["use"], folder)


def parse_assignment(text: str) -> tuple[str, Any]:
    path, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", path.strip()):
        raise UsageError(f"--set {text}: write it as path=value, for example vae.latent=mean")
    # YAML would read 0x256 or 010 as numbers, and stumble over a comparison's `>` or `!=`.
    plain = not value.lstrip().startswith(("[", "{", "'", '"')) and not re.fullmatch(
        r"(?i)true|false|null|~|-?(0|[1-9]\d*)(\.\d+)?|", value.strip()
    )
    begins_with_a_field = _REFERENCES.fullmatch(path.strip()) and value.lstrip().startswith(("{", "["))
    begins_with_a_field = begins_with_a_field or (path.strip() in _LISTS_OF_REFERENCES and value.lstrip()[:1] == "{")
    if plain or begins_with_a_field:
        return path.strip(), value.strip()
    return path.strip(), _parse_yaml(value, f"--set {path}")


def _make_way_for_pipeline(fields: dict[str, Any], model: Any) -> None:
    """A pipeline that is named on top of a recipe brings its own VAE, and says what it needs of a first frame."""
    if not isinstance(model, str) or model == "none" or fields.get("model") == absolute_name(model):
        return
    if fields.get("model"):
        for name in (FIRST_LATENT, FIRST_HIDDEN):
            fields.pop(name, None)
    vae = fields.get("vae")
    if isinstance(vae, dict):
        own = ("model", "subfolder", "revision", "use", "options", "config")
        fields["vae"] = {name: value for name, value in vae.items() if name not in own}
    elif vae not in (None, False, "none"):
        del fields["vae"]


def _assign(fields: dict[str, Any], path: str, value: Any) -> None:
    if path == "model":
        _make_way_for_pipeline(fields, value)
    *parents, last = path.split(".")
    for parent in parents:
        inner = fields.get(parent)
        if isinstance(inner, str) and inner != "none":
            inner = {"model": inner}
        fields[parent] = fields = dict(inner) if isinstance(inner, dict) else {}
    is_option = "options" in parents  # of a plug-in, where `model` and `use` are the user's own words
    replaces_model = last == "model" and fields.get("model") != value and not is_option
    if replaces_model:  # these located the old one
        for key in ("revision", "tokenizer", "use", "options", "config", "served"):
            fields.pop(key, None)
    if last == "use" and not is_option:
        for key in ("model", "subfolder", "revision", "config", "served"):
            fields.pop(key, None)
    fields[last] = value


def _fields_at(location: Iterable[Any]) -> list[str]:
    """The names that the section at this path knows."""

    def section(annotation: Any) -> Any:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return annotation
        return next(filter(None, map(section, getattr(annotation, "__args__", ()))), None)

    model: Any = Recipe
    for part in location:
        if part in model.model_fields:
            model = section(model.model_fields[part].annotation) or model
    return list(model.model_fields)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    path = ".".join(str(part) for part in first["loc"] if part != "[key]")
    if first["type"] == "extra_forbidden":
        known = _fields_at(first["loc"][:-1])
        close = difflib.get_close_matches(str(first["loc"][-1]), known, 1)
        if close:
            return f"unknown recipe field {path}; did you mean {close[0]}?"
        return f"unknown recipe field {path}; the fields there are {', '.join(known)}"
    message = first["msg"].removeprefix("Value error, ")
    subject = "recipe"
    if path:
        subject += f" field {path}"
    if not isinstance(first["input"], dict | list):
        subject += f" is {first['input']!r}"
    return f"{subject}: {message[0].lower()}{message[1:]}"


def load_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None, assignments: Iterable[tuple[str, Any]] = ()
) -> Recipe:
    fields: dict[str, Any] = {}
    if isinstance(recipe, Mapping):
        fields = copy.deepcopy(dict(recipe))
    elif recipe:
        fields = _read(recipe)
    for path, value in assignments:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        _assign(fields, path, value)
    expand_sizes(fields)
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def going_on_from(stored: Recipe, recipe: Recipe) -> Recipe:
    """A call's recipe for a dataset that exists. A default that has changed since that was begun stays as it was."""
    given = recipe.model_dump(exclude_unset=True)
    changes = [*defaults_to_keep(stored.model_dump(), given), *reading_to_keep(stored.model_dump(), given)]
    return load_recipe(given, changes) if changes else recipe
