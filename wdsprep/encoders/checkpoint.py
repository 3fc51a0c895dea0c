"""A model's files, on the Hub or in a folder, held to one revision."""

import contextlib
import hashlib
import json
import os
import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, StringConstraints

from wdsprep.encoders.base import is_out_of_memory
from wdsprep.errors import UsageError, describe
from wdsprep.processes import is_worker_death
from wdsprep.text import decode_text

MODEL_FILES = (".safetensors", ".bin", ".pt", ".pth", ".json", ".txt", ".model", ".py")


def absolute_name(model: str) -> str:
    """A stored recipe must name the same folder from any working directory."""
    library = next((prefix for prefix in ("timm:", "open_clip:") if model.startswith(prefix)), "")
    architecture, slash, _ = model.removeprefix(library).partition("/")
    for prefix in (library, library + architecture + slash) if library else ("",):
        if os.path.exists(path := os.path.expanduser(model.removeprefix(prefix))):
            return prefix + os.path.abspath(path)
    return model


ModelName = Annotated[str, StringConstraints(min_length=1), AfterValidator(absolute_name)]


# The SHA-256 of each local file that was hashed, by its path, size and times. Rank 0 sends its own to the others.
file_digests: dict[str, str] = {}


def _file_digest(path: Path) -> bytes:
    status = path.stat()
    version = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    if version not in file_digests:
        with open(path, "rb") as file:
            file_digests[version] = hashlib.file_digest(file, "sha256").hexdigest()
    return bytes.fromhex(file_digests[version])


def _hash_files(paths: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        total.update(os.fsencode(path.name) + _file_digest(path))
    return f"sha256:{total.hexdigest()}"


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class ModelUnavailable(UsageError):
    """A model on the Hub cannot be had from here."""

    def __init__(self, model: str, cause: str) -> None:
        super().__init__(
            f"cannot get the model {model}: {cause}. You can name a local copy (--vae FOLDER, --model FOLDER, "
            "--text NAME=FOLDER or --vision NAME=FOLDER), run `hf auth login` if the model is gated or private, or set "
            "HF_ENDPOINT to a mirror of the Hub"
        )


_OFFLINE = "HF_HUB_OFFLINE is set, and the model is not whole in the cache"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _why_unavailable(model: str, error: Exception) -> str | None:
    """None if the error does not come from the way to the Hub."""
    from huggingface_hub import constants, errors

    from wdsprep.storage.hub import access_error

    causes = list(_causes(error))
    for cause in causes:
        if _status(cause) in (401, 403):
            return str(access_error(model, isinstance(cause, errors.GatedRepoError)))
    if not any(isinstance(cause, errors.LocalEntryNotFoundError | errors.HfHubHTTPError) for cause in causes):
        return None
    if constants.HF_HUB_OFFLINE:
        return _OFFLINE
    return f"{constants.ENDPOINT} does not deliver it ({describe(causes[-1])[:150]})"


@contextlib.contextmanager
def loading(model: str) -> Iterator[None]:
    """Turns whatever a model library raises into one line that says what to do."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UsageError:
        raise
    except Exception as error:
        if is_worker_death(error) or is_out_of_memory(error):
            raise
        if cause := _why_unavailable(model, error):
            raise ModelUnavailable(model, cause) from error
        raise UsageError(f"cannot load the model {model}: {describe(error)}") from error


def weight_files(stem: str, variant: str | None) -> list[str]:
    """The names that a model's weights may have: whole or as an index of shards, as safetensors or else as a pickle."""
    mark = f".{variant}" if variant else ""
    pickle = {"model": "pytorch_model"}.get(stem, stem)
    return [
        f"{stem}{mark}.safetensors",
        f"{stem}.safetensors.index{mark}.json",
        f"{pickle}{mark}.bin",
        f"{pickle}.bin.index{mark}.json",
    ]


def check_complete(model: str, missing: Sequence[Any]) -> None:
    """The libraries fill missing weights with random numbers and only warn."""
    if missing:
        raise UsageError(
            f"{model} lacks {len(missing)} of the weights that its class needs, such as {sorted(missing)[0]}; "
            "name a complete checkpoint"
        )


@dataclass(frozen=True, slots=True)
class Checkpoint:
    model: str  # a Hub repository, or an absolute path
    subfolder: str
    revision: str  # a commit, or a hash of the local files

    @classmethod
    def find(
        cls,
        model: str,
        subfolder: str | None,
        revision: str | None,
        usual: Sequence[str] = ("",),
        markers: Sequence[str] = ("config.json",),
        suffixes: Sequence[str] = MODEL_FILES,
    ) -> "Checkpoint":
        """The first of the `usual` subfolders that holds one of the `markers`, unless the user chose one.

        A local folder's revision is a hash of its files that end in one of the `suffixes`.
        """
        if model.startswith(("/", ".", "~")) and not os.path.exists(model):
            raise UsageError(f"the model {model} does not exist; name a local folder or a Hub repository")
        if os.path.isfile(model):
            return cls(model, "", _hash_files([Path(model)]))
        # A recipe's subfolder must not get in the way of a stand-alone model that replaces the recipe's.
        if subfolder:
            usual = [subfolder, ""]
        if not os.path.isdir(model) and model.count("/") > 1:
            owner, name, subfolder = model.split("/", 2)
            model, usual = f"{owner}/{name}", [subfolder]
        for folder in usual:
            for marker in markers:
                if not (path := cls(model, folder, revision or "main").file(marker)):
                    continue
                if os.path.isdir(model):
                    files = sorted(file for file in path.parent.iterdir() if file.name.endswith(tuple(suffixes)))
                    return cls(model, folder, _hash_files(files))
                return cls(model, folder, path.parts[-1 - len(Path(folder, marker).parts)])  # the cache's layout
        where = f"{model}/{subfolder}" if subfolder else model
        if os.path.isdir(model):
            raise UsageError(f"found no {markers[0]} at {where}; check the model's name and subfolder")
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise ModelUnavailable(model, _OFFLINE)
        absent = f"found no {markers[0]} at {where} on {constants.ENDPOINT}"
        raise ModelUnavailable(model, f"{absent}, so the name or subfolder is wrong, or it is not served there")

    @property
    def is_local(self) -> bool:
        return self.model.startswith("/")

    def file(self, name: str) -> Path | None:
        if self.is_local:
            path = Path(self.model, self.subfolder, name)
            return path if path.is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        with loading(self.model):
            # The client notes which files a commit lacks, but asks again all the same.
            cached = try_to_load_from_cache(self.model, posixpath.join(self.subfolder, name), revision=self.revision)
            known_absent = cached is not None and not isinstance(cached, str)
            if known_absent and re.fullmatch("[0-9a-f]{40}", self.revision):
                return None
            try:
                found = hf_hub_download(self.model, name, subfolder=self.subfolder, revision=self.revision)
            except errors.LocalEntryNotFoundError as error:  # also how a mirror's plain 404 arrives
                if known_absent or constants.HF_HUB_OFFLINE or _status(error.__cause__) == 404:
                    return None
                raise
            except errors.EntryNotFoundError:
                return None
        return Path(found)

    def check_known(self, name: str, other_way: str = "") -> None:
        """For a file that may be absent, but changes the output if it is there. Offline, only the cache can tell."""
        if self.is_local:
            return
        from huggingface_hub import constants, try_to_load_from_cache

        path = posixpath.join(self.subfolder, name)
        if constants.HF_HUB_OFFLINE and try_to_load_from_cache(self.model, path, revision=self.revision) is None:
            raise UsageError(
                f"HF_HUB_OFFLINE is set, and the cache does not say whether {self.model} has a {path}, which would "
                f"change the result. Where there is a network, run: hf download {self.model} {path} --revision "
                f"{self.revision}{other_way}"
            )

    def json(self, name: str = "config.json") -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.file(name)
        with loading(posixpath.join(self.model, self.subfolder, name)):
            if not path:
                return {}
            entries = json.loads(decode_text(path.read_bytes()))
        if not isinstance(entries, dict):
            raise UsageError(f"the {name} of {self.model} holds no settings; restore it")
        return entries

    def variant(self, stem: str) -> str | None:
        """Such as "fp16", if the weights are there only as STEM.fp16.safetensors."""
        for variant in (None, "fp16", "bf16"):
            if any(map(self.file, weight_files(stem, variant))):
                if variant:  # offline, the full weights may merely not be in the cache
                    self.check_known(weight_files(stem, None)[0], ", or name the cached folder itself")
                return variant
        return None

    @property
    def arguments(self) -> Mapping[str, Any]:
        """For `from_pretrained`, after the model's name."""
        if self.is_local:
            return {"subfolder": self.subfolder}
        return {"subfolder": self.subfolder, "revision": self.revision}

    def record(self) -> dict[str, Any]:
        return {"model": self.model, "subfolder": self.subfolder, "revision": self.revision}
