"""A model's files, on the Hub or in a folder, held to one revision."""

import contextlib
import dataclasses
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
from wdsprep.encoders.model_names import absolute_name, is_a_missing_path, split_revision
from wdsprep.errors import UsageError, describe

MODEL_FILES = (".safetensors", ".bin", ".pt", ".pth", ".json", ".txt", ".model", ".py")
INDEX = "model_index.json"  # it marks a diffusers pipeline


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
        self.cause = cause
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

    from wdsprep.storage.http.hub import access_error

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
        if is_out_of_memory(error):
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
    weights: str | None = None  # a single file that holds the weights; `model` is then its base, which has the configs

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
        if is_a_missing_path(model):
            raise UsageError(f"the model {model} does not exist; name a local file or folder, or a Hub repository")
        if os.path.isfile(model):
            return cls(model, "", _hash_files([Path(model)]))
        # A recipe's subfolder must not get in the way of a stand-alone model that replaces the recipe's.
        if subfolder:
            usual = [subfolder, ""]
        if not os.path.isdir(model) and model.count("/") > 1:
            owner, name, subfolder = model.split("/", 2)
            model, usual = f"{owner}/{name}", [subfolder]
        found = cls._first_with(markers, model, usual, revision or "main")
        # A pipeline's own files may lie beside its index, such as a config.json by which the Hub counts downloads.
        if found and not usual[0] and not found.subfolder and usual[1:] and found.file(INDEX):
            found = cls._first_with(markers, model, usual[1:], found.revision) or found
        if found and found.is_local:
            files = sorted(
                file for file in Path(model, found.subfolder).iterdir() if file.name.endswith(tuple(suffixes))
            )
            return dataclasses.replace(found, revision=_hash_files(files))
        if found:
            return found
        where = f"{model}/{subfolder}" if subfolder else model
        if os.path.isdir(model):
            raise UsageError(f"found no {markers[0]} at {where}; check the model's name and subfolder")
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise ModelUnavailable(model, _OFFLINE)
        absent = f"found no {markers[0]} at {where} on {constants.ENDPOINT}"
        raise ModelUnavailable(model, f"{absent}, so the name or subfolder is wrong, or it is not served there")

    @classmethod
    def _first_with(
        cls, markers: Sequence[str], model: str, folders: Sequence[str], revision: str
    ) -> "Checkpoint | None":
        """On the Hub, it is at the commit that `revision` stands for."""
        for folder in folders:
            candidate = cls(model, folder, revision)
            for marker in markers:
                if path := candidate.file(marker):
                    if candidate.is_local:
                        return candidate
                    return cls(model, folder, path.parts[-1 - len(Path(folder, marker).parts)])  # the cache's layout
        return None

    @classmethod
    def find_base(
        cls, weights: str, base: str, subfolder: str | None, pin: str | None, usual: Sequence[str], marker: str
    ) -> "Checkpoint":
        """A single file of weights, with the configs of its base. `pin` is an earlier run's, or a base's revision."""
        name, revision = split_revision(base)
        if pin:
            revision = pin.rpartition("@")[2]
        try:
            found = cls.find(name, subfolder, revision, usual, [marker], suffixes=[marker])
        except ModelUnavailable as error:
            raise UsageError(
                f"{weights} needs the configs of {name}, which cannot be had: {error.cause}. Name a folder or another "
                f"repository that has them after an @, as in {weights}@FOLDER. It need not hold any weights"
            ) from error
        return dataclasses.replace(found, weights=weights)

    @property
    def is_local(self) -> bool:
        return self.model.startswith("/")

    @property
    def name(self) -> str:
        """As a user would write it."""
        return f"{self.weights}@{self.model}" if self.weights else self.model

    @property
    def pin(self) -> str:
        """It changes with the weights and with the configs."""
        return f"{_hash_files([Path(self.weights)])}@{self.revision}" if self.weights else self.revision

    def pipeline(self) -> "tuple[Checkpoint, str] | None":
        """Where the index of this model's pipeline would lie, and the model's name in it. It reads nothing."""
        if self.is_local:
            above, part = posixpath.split(posixpath.join(self.model, self.subfolder).rstrip("/"))
            root = Checkpoint(above, "", self.revision)
        else:
            above, part = posixpath.split(self.subfolder)
            root = Checkpoint(self.model, above, self.revision)
        return (root, part) if part else None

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
            entries = json.loads(path.read_bytes())
        if not isinstance(entries, dict):
            raise UsageError(f"the {name} of {self.model} holds no settings; restore it")
        return entries

    def fetch_weights(self, stem: str) -> str | None:
        """Returns their variant: such as "fp16", if they are there only as STEM.fp16.safetensors."""
        for variant in (None, "fp16", "bf16"):
            if found := next(filter(self.file, weight_files(stem, variant)), None):
                if variant:  # offline, the full weights may merely not be in the cache
                    self.check_known(weight_files(stem, None)[0], ", or name the cached folder itself")
                if found.endswith(".json"):
                    for shard in sorted(set(self.json(found).get("weight_map", {}).values())):
                        self.file(shard)
                return variant
        return None

    def _is_cached(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        path = posixpath.join(self.subfolder, name)
        return isinstance(try_to_load_from_cache(self.model, path, revision=self.revision), str)

    def _has_unforeseen_files(self) -> bool:
        """A model's own code may need any file, and transformers finds a lone tokenizer.model only in a listing."""
        configs = filter(self._is_cached, ("config.json", "tokenizer_config.json"))
        has_own_code = any("auto_map" in self.json(name) for name in configs)
        return has_own_code or (self._is_cached("tokenizer.model") and not self._is_cached("tokenizer.json"))

    @property
    def arguments(self) -> Mapping[str, Any]:
        """For `from_pretrained`, after the model's name. It then reads only what `file` has fetched.

        Left to themselves, the libraries call the Hub's API at every load, which many ranks together may not. The
        cached folder cannot stand in for the name, since transformers chooses some tokenizers by the name.
        """
        if self.is_local:
            return {"subfolder": self.subfolder}
        only_the_cache = not self._has_unforeseen_files()
        return {"subfolder": self.subfolder, "revision": self.revision, "local_files_only": only_the_cache}

    def record(self) -> dict[str, Any]:
        return {"model": self.name, "subfolder": self.subfolder, "revision": self.pin}
