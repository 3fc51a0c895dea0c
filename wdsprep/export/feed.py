"""A dataset as a stream of small pieces, and the checks that every format makes on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.reader.members import decode_columns, with_ranges
from wdsprep.reader.store import Store

_PIECE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Export:
    names: list[str]  # the files and folders that it makes at the top, in the order in which to publish them
    write: Callable[[Path], None]  # into an empty folder
    write_zip: Callable[[Path, Callable[[int], bytes]], None] | None = None  # to a file, with its comment


@dataclass
class Feed:
    store: Store
    format: str
    warn: Callable[[str], None]
    encoder: str | None = None  # the user's choice, where several would do
    spreadsheet_safe: bool = False
    advance: Callable[[int], None] = lambda count: None

    @property
    def manifest(self) -> dict[str, Any]:
        return self.store.manifest

    def refuse(self, problem: str, change: str) -> UsageError:
        return UsageError(f"the format {self.format} needs {problem}; encode with {change}")

    def need(self, name: str, change: str) -> str:
        if name not in self.store.columns:
            raise self.refuse(f"the column {name}, which the dataset lacks", change)
        if self.store.columns[name].get("padding") == "trim" and None in self.store.columns[name]["shape"]:
            raise self.refuse(f"one shape in {name}", f"text.{self.store.columns[name]['text']}.padding=zeros")
        return name

    def one_size(self) -> None:
        if len(sizes := list(self.manifest["buckets"])) > 1:
            image = self.manifest["recipe"]["image"]
            change = (
                "image.buckets=false"
                if image["buckets"]
                else "image.as_is=[]"
                if image["as_is"]
                else "image.crop=center"
            )
            raise self.refuse(f"one shape, and the dataset mixes {sizes[0]} with {sizes[1]}", change)

    def latent(self, moments: bool = False, scaled: bool | None = None) -> str:
        self.need("latent", "vae.model=MODEL")
        self.one_size()
        vae = self.manifest["recipe"]["vae"]
        if (vae["latent"] == "moments") != moments:
            raise self.refuse(
                "moments" if moments else "one latent a sample", f"vae.latent={'moments' if moments else 'sample'}"
            )
        if scaled not in (None, vae["normalize"]):
            expected = "scaled" if scaled else "unscaled"
            self.warn(f"code that reads {self.format} expects {expected} latents, and these are not (vae.normalize)")
        if scaled is not None and vae["input_range"] != "signed":
            self.warn(f"code that reads {self.format} expects a VAE that was fed [-1, 1] (vae.input_range)")
        return "latent"

    def encoder_with(self, section: str, *outputs: str) -> str:
        """The name of the text or vision encoder that has these outputs."""
        names = list(self.manifest["recipe"][section])
        if self.encoder and self.encoder not in names:
            raise UsageError(f"--encoder {self.encoder}: the {section} encoders are {', '.join(names) or 'none'}")
        names = [self.encoder] if self.encoder else names
        fitting = [name for name in names if all(f"{name}_{output}" in self.store.columns for output in outputs)]
        if len(fitting) > 1:
            raise UsageError(f"{' and '.join(fitting)} would both do; choose one with --encoder")
        name = (fitting or names or ["NAME"])[0]
        for output in outputs:
            self.need(f"{name}_{output}", f"{section}.{name}.outputs={','.join(outputs)}")
        return name

    def members(self, name: str) -> Iterator[bytes]:
        """One column, as it is stored."""
        for number, shard in enumerate(self.store.shards):
            yield from (self.store.read(number, row, [name])[1][0] for row in range(shard["samples"]))

    def pieces(
        self, names: Sequence[str], shards: Sequence[int] | None = None, counted: bool = True
    ) -> Iterator[dict[str, Any]]:
        """Consecutive samples, decoded and stacked."""
        store, names = self.store, with_ranges(names, self.store.columns)
        for number in range(len(store.shards)) if shards is None else shards:
            count = store.shards[number]["samples"]
            step = max(1, _PIECE_BYTES * count // store.shards[number]["bytes"])
            for start in range(0, count, step):
                rows = [store.read(number, row, names)[1] for row in range(start, min(start + step, count))]
                yield decode_columns(dict(zip(names, zip(*rows, strict=True), strict=True)), store.columns)
                self.advance(len(rows) * counted)
            store.forget()


def as_half(array: Any) -> Any:
    """The scripts' files hold float16."""
    if array.dtype == np.float16:
        return array
    if np.abs(array).max() > np.finfo(np.float16).max:
        raise UsageError("the dataset has values too large for float16, which this format stores")
    return array.astype(np.float16)
