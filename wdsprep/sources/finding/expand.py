"""From a path, URL or pattern to the files and folders that it names."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from wdsprep.dataset import layout
from wdsprep.errors import SourceError, UsageError
from wdsprep.limits import Limits
from wdsprep.sources.base import Tree
from wdsprep.sources.finding import patterns
from wdsprep.sources.names import is_junk
from wdsprep.storage.addresses import is_http, is_url, public_name, scrub
from wdsprep.storage.files import File
from wdsprep.text import first_few, storable

_FIRST_URLS = 16


def _match(pattern: str, listed: Mapping[str, File], base: str) -> list[File | Tree]:
    """What `pattern` names in a remote listing, which is keyed by path below `base`: a file, a glob or a folder."""
    if pattern in listed:
        return [listed[pattern]]
    if glob.has_magic(pattern):
        from fsspec.utils import glob_translate

        matches = sorted(filter(re.compile(glob_translate(pattern)).match, listed))
        if matches:
            return [listed[path] for path in matches]
    prefix = f"{pattern.rstrip('/')}/".removeprefix("/")
    inside = {path.removeprefix(prefix): file for path, file in listed.items() if path.startswith(prefix)}
    visible = {name: file for name, file in inside.items() if not (is_junk(name) or "/." in f"/{name}")}
    if not visible:
        raise UsageError(f"nothing matches {base}/{pattern}; {base} holds {first_few(sorted(listed))}")
    name = f"{base}/{prefix}".rstrip("/")
    return [Tree(File(name, name), visible)]


def _hub_address(source: str) -> tuple[str, str, str] | None:
    if not is_url(source):
        return None
    from wdsprep.storage.http import hub

    return hub.parse_address(source)


def _batch_of(source: str) -> str | None:
    """Equal for URLs that one pool of requests, or one listing, can find. None for all that is found alone."""
    if not is_url(source) or _hub_address(source):
        return None
    if is_http(source):
        return "http"
    if "{" in source:
        return source
    return source.rpartition("/")[0]


def _look_up(url: str) -> File | SourceError:
    try:
        return File.at(url)
    except SourceError as error:
        return error


def _unreachable(url: str, error: object) -> Exception:
    status = getattr(error, "status", None)
    if status in (401, 403):
        return UsageError(f"{scrub(url)}: {error}; check its credentials, which may have expired")
    if status:
        return UsageError(f"{scrub(url)}: {error}; check the URL")
    return SourceError(f"{scrub(url)}: {error}; check the URL")


def _http_files(urls: list[str]) -> Iterator[File]:
    """A URL that fails is planned all the same, and fails as a unit; unless the first ones all do."""
    with ThreadPoolExecutor(_FIRST_URLS) as pool:
        results = list(pool.map(_look_up, urls[:_FIRST_URLS]))
        if not any(isinstance(result, File) for result in results):
            raise _unreachable(urls[0], results[0])
        results += pool.map(_look_up, urls[_FIRST_URLS:])
    for url, result in zip(urls, results, strict=True):
        if isinstance(result, File):
            yield result
        else:
            yield File(url, public_name(url))


def _single_object(url: str) -> File | None:
    """A name with a suffix is tried as a file first, which needs no right to list its bucket."""
    name = url.split("/", 3)[-1].rpartition("/")[2]
    if glob.has_magic(url) or "." not in name:
        return None
    try:
        file = File.at(url)
    except FileNotFoundError:
        return None
    return file if file.size else None


def _common_folder(urls: list[str]) -> str:
    fixed = re.split(r"[*?\[]", os.path.commonprefix(urls), maxsplit=1)[0]
    if urls == [fixed]:
        return fixed.rstrip("/")
    return fixed.rpartition("/")[0]


class Expander:
    """Lists each Hub dataset and each bucket prefix once, however many patterns name it."""

    def __init__(self, limits: Limits, out: str = "") -> None:
        self._limits, self._out = limits, out
        self._hub_listings: dict[tuple[str, str], Mapping[str, File]] = {}
        self._bucket_listings: dict[str, Mapping[str, File]] = {}

    def expand(self, names: Sequence[str]) -> list[File | Tree]:
        """URLs that follow each other are looked up together, so a range and its expansion are the same."""
        found: list[File | Tree] = []
        for batch, run in itertools.groupby((name.removeprefix("file://") for name in names), _batch_of):
            if batch is None:
                found += [place for name in run for place in self._alone(name)]
                continue
            urls = [url for name in run for url in patterns.expand_braces(name, self._limits)]
            if batch == "http":
                found += _http_files(urls)
            else:
                found += self._objects(urls)
        return found

    def _alone(self, name: str) -> Sequence[File | Tree]:
        if name.startswith("pipe:"):
            return list(map(File.command, self._commands(name)))
        if address := _hub_address(name):
            return self._hub(*address)
        return list(self._local(name))

    def _commands(self, name: str) -> list[str]:
        """Only ranges are expanded: any other brace is the shell's."""
        found = re.search(r"(?<!\$)\{\d+\.\.\d+\}", name)
        if not found:
            return [name]
        before, after = name[: found.start()], self._commands(name[found.end() :])
        patterns.check_expansion(found[0], self._limits, len(after))
        return [before + n + rest for n in patterns.expand_braces(found[0], self._limits) for rest in after]

    def _local(self, name: str) -> Iterator[File | Tree]:
        for path in patterns.expand_local(name, self._limits):
            if os.path.isdir(path):
                root = File(os.path.abspath(path), storable(os.path.abspath(path)))
                yield Tree(root, dict.fromkeys(patterns.walk(path, self._out)))
            elif not os.path.isfile(path):
                raise UsageError(f"{path} is not a regular file; for a command's output, write 'pipe:COMMAND'")
            elif not patterns.is_own_output(path, self._out):
                yield File.local(path)

    def _hub(self, repository: str, revision: str, pattern: str) -> list[File | Tree]:
        from wdsprep.storage.http import hub

        is_new = (repository, revision) not in self._hub_listings
        if is_new:
            self._hub_listings[repository, revision] = hub.list_dataset(repository, revision)
        listed, base = self._hub_listings[repository, revision], f"hf://datasets/{repository}"
        found = [x for name in patterns.expand_braces(pattern, self._limits) for x in _match(name, listed, base)]
        if is_new:  # a gated dataset's README is open to all, so ask for its largest file
            hub.check_access(repository, max(listed.values(), key=lambda file: file.size or 0))
        return found

    def _is_own(self, url: str) -> bool:
        return layout.is_output_name(url.removeprefix(f"{self._out}/").partition("/")[0])

    def _list_bucket(self, base: str) -> Mapping[str, File]:
        from wdsprep.storage.objects import files as objects

        if base not in self._bucket_listings:
            with objects.as_os_errors(base):
                filesystem, root = objects.connect(base)
                entries = filesystem.find(root, detail=True)
            files = {path[len(root) :].lstrip("/"): info for path, info in entries.items() if info["type"] == "file"}
            self._bucket_listings[base] = {
                name: File(f"{base}/{name}", scrub(f"{base}/{name}"), info["size"], objects.stamp_of(info))
                for name, info in files.items()
                if name and not name.endswith("/") and not self._is_own(scrub(f"{base}/{name}"))
            }
        return self._bucket_listings[base]

    def _objects(self, urls: list[str]) -> list[File | Tree]:
        if len(urls) == 1 and (file := _single_object(urls[0])):
            return [file]
        base = _common_folder(urls)
        is_in_one_bucket = base.count("/") >= 2
        if is_in_one_bucket:
            return [x for url in urls for x in _match(url[len(base) + 1 :], self._list_bucket(base), scrub(base))]
        if len(urls) == 1:
            raise UsageError(f"{scrub(urls[0])}: a pattern cannot stand for the bucket's name")
        return [place for url in urls for place in self._objects([url])]
