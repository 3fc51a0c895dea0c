"""A recipe holds everything that decides what the output means."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from wdsprep.encoders.base import Encoder
from wdsprep.encoders.text import TextSpec
from wdsprep.encoders.vae import VaeSpec
from wdsprep.encoders.vision import VisionSpec
from wdsprep.images.spec import ImageSpec
from wdsprep.limits import Limits
from wdsprep.records import Spec
from wdsprep.sources.filters import FilterSpec
from wdsprep.sources.join import JoinSpec
from wdsprep.sources.spec import PACING, SourceSpec


def _model_shorthand(value: Any) -> Any:
    if value is False or value == "none":
        return None
    return {"model": value} if isinstance(value, str) else value


def _without_removed(entries: Any) -> Any:
    """`--text t5=none` takes an encoder out of a recipe."""
    if not isinstance(entries, dict):
        return {} if entries in (None, "none") else entries
    return {name: entry for name, entry in entries.items() if entry not in (None, "none")}


def _member_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name) or name in ("latent", "join"):
        raise ValueError("an encoder's name is up to 32 lower-case letters, digits and _, and not latent or join")
    return name


_Shorthand, _Entries = BeforeValidator(_model_shorthand), BeforeValidator(_without_removed)
_Name = Annotated[str, AfterValidator(_member_name)]


class Recipe(Spec):
    source: SourceSpec = SourceSpec()
    join: JoinSpec | None = None
    filter: FilterSpec = FilterSpec()
    image: ImageSpec = ImageSpec()
    vae: Annotated[VaeSpec | None, _Shorthand] = VaeSpec()
    text: Annotated[dict[_Name, Annotated[TextSpec, _Shorthand]], _Entries] = {}
    vision: Annotated[dict[_Name, Annotated[VisionSpec, _Shorthand]], _Entries] = {}
    seed: int = Field(default=0, ge=0, lt=2**32)
    limit: PositiveInt | None = None
    shard_bytes: PositiveInt = 2_000_000_000
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _distinct_names(self) -> "Recipe":
        if shared := self.text.keys() & self.vision.keys():
            raise ValueError(f"{shared.pop()} names both a text and a vision encoder; rename one")
        return self

    @property
    def with_own_code(self) -> list[str]:
        """The sections whose model may run code of its own."""
        specs = {"vae": self.vae} | {f"text.{name}": spec for name, spec in self.text.items()}
        return [section for section, spec in specs.items() if spec and spec.trust_remote_code]

    def bind(self, pins: Mapping[str, str] | None = None, without: Collection[str] = ()) -> list[Encoder]:
        """The encoders, with their configs read. `pins` holds the revisions that an earlier run used."""
        specs: dict[str, Any] = {**({"latent": self.vae} if self.vae else {}), **self.text, **self.vision}
        return [
            spec.bind(name, self.image, (pins or {}).get(name)) for name, spec in specs.items() if name not in without
        ]

    def _meaning(self, **options: Any) -> dict[str, Any]:
        """All but the fields that a later run may change."""
        changeable: Any = {"limit": True, "limits": True, "source": {"download": PACING}}
        return self.model_dump(mode="json", exclude=changeable, **options)

    def digest(self) -> str:
        """Leaves defaults out, so that it stays the same when a later version adds a field."""
        text = json.dumps(self._meaning(exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def changes_from(self, stored: "Recipe") -> list[tuple[str, Any, Any]]:
        """Path, stored value and new value of each change that a started dataset cannot take."""
        changes = list(_differences("", stored._meaning(), self._meaning()))
        if self.limit is not None and (stored.limit is None or self.limit < stored.limit):
            changes.append(("limit", stored.limit, self.limit))
        return changes


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}" if path else key, old.get(key), new.get(key))
    elif old != new:
        yield path, old, new
