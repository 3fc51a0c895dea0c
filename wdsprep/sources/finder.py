"""From a path, URL or pattern to the files and folders that it names."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from wdsprep.errors import SourceError, UsageError
from wdsprep.format import layout
from wdsprep.limits import Limits
from wdsprep.sources import patterns
from wdsprep.sources.members import is_junk
from wdsprep.sources.spec import Tree
from wdsprep.storage.addresses import fingerprint, is_http, is_url, public_name, scrub
from wdsprep.storage.files import File
from wdsprep.text import storable


def _match(pattern: str, listed: Mapping[str, File], base: str) -> Iterator[File | Tree]:
    """What `pattern` names among a remote listing, which is keyed by path below `base`."""
    if pattern in listed:
        yield listed[pattern]
        return
    if glob.has_magic(pattern):
        from fsspec.utils import glob_translate

        expression = re.compile(glob_translate(pattern))
        if matches := sorted(path for path in listed if expression.match(path)):
            yield from (listed[path] for path in matches)
            return
    prefix = pattern.rstrip("/") + "/" if pattern.strip("/") else ""
    inside = {path[len(prefix) :]: file for path, file in listed.items() if path.startswith(prefix)}
    inside = {name: file for name, file in inside.items() if not (is_junk(name) or "/." in f"/{name}")}
    if not inside:
        sample = ", ".join(sorted(listed)[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
        raise UsageError(f"nothing matches {base}/{pattern}; {base} holds {sample or 'nothing'}")
    name = f"{base}/{prefix}".rstrip("/")
    yield Tree(File(name, name), inside)


def _hub_address(source: str) -> tuple[str, str, str] | None:
    if not is_url(source):
        return None
    from wdsprep.storage import hub

    return hub.parse_address(source)


def _batch_kind(source: str) -> str | None:
    """Equal for sources that one pool of requests, or one listing, can find."""
    if not is_url(source) or _hub_address(source):
        return None
    return "http" if is_http(source) else source if "{" in source else source.rpartition("/")[0]


class Finder:
    """Lists each Hub dataset and each bucket prefix once, however many patterns name it."""

    def __init__(self, limits: Limits, out: str = "") -> None:
        self._limits, self._out = limits, out
        self._listings: dict[tuple[str, str], Mapping[str, File]] = {}

    def find_all(self, sources: Sequence[str]) -> list[File | Tree]:
        """URLs that follow each other are looked up together, so a range and its expansion are the same."""
        found: list[File | Tree] = []
        for kind, run in itertools.groupby((source.removeprefix("file://") for source in sources), _batch_kind):
            if kind:
                urls = [url for source in run for url in patterns.expand_braces(source, self._limits)]
                found += self._http(urls) if kind == "http" else self._objects(urls)
            else:
                found += [item for source in run for item in self._find(source)]
        return found

    def _find(self, source: str) -> list[File | Tree]:
        if source.startswith("pipe:"):
            return [
                File(x, storable(public_name(x)), None, f"command {fingerprint(x)}") for x in self._commands(source)
            ]
        address = _hub_address(source)
        return self._hub(*address) if address else list(self._local(source))

    def _commands(self, source: str) -> list[str]:
        """Only ranges are expanded: any other brace is the shell's."""
        if not (found := re.search(r"(?<!\$)\{\d+\.\.\d+\}", source)):
            return [source]
        before, after = source[: found.start()], self._commands(source[found.end() :])
        patterns.check_expansion(found[0], self._limits, len(after))
        return [before + n + rest for n in patterns.expand_braces(found[0], self._limits) for rest in after]

    def _local(self, source: str) -> Iterator[File | Tree]:
        for path in patterns.expand_local(source, self._limits):
            if os.path.isdir(path):
                root = File(os.path.abspath(path), storable(os.path.abspath(path)))
                yield Tree(root, dict.fromkeys(patterns.walk(path, self._out)))
            elif not os.path.isfile(path):
                raise UsageError(f"{path} is not a regular file; for a command's output, write 'pipe:COMMAND'")
            elif not patterns.is_own_output(path, self._out):
                yield File.local(path)

    def _hub(self, repository: str, revision: str, pattern: str) -> list[File | Tree]:
        from wdsprep.storage import hub

        first = (repository, revision) not in self._listings
        if first:
            self._listings[repository, revision] = hub.list_dataset(repository, revision)
        listed, base = self._listings[repository, revision], f"hf://datasets/{repository}"
        found = [x for name in patterns.expand_braces(pattern, self._limits) for x in _match(name, listed, base)]
        if first:  # a gated dataset's README is open to all, so ask for its largest file
            hub.check_access(repository, max(listed.values(), key=lambda file: file.size or 0))
        return found

    def _http(self, urls: list[str]) -> list[File | Tree]:
        """A URL that fails is planned all the same, and fails as a unit; unless the first ones all do."""

        def look(url: str) -> File | SourceError:
            try:
                return File.at(url)
            except SourceError as error:
                return error

        with ThreadPoolExecutor(16) as pool:
            results = list(pool.map(look, urls[:16]))
            if not any(isinstance(result, File) for result in results):
                status = getattr(results[0], "status", None)
                advice = "check its credentials, which may have expired" if status in (401, 403) else "check the URL"
                raise (UsageError if status else SourceError)(f"{scrub(urls[0])}: {results[0]}; {advice}")
            results += pool.map(look, urls[16:])
        return [r if isinstance(r, File) else File(url, public_name(url)) for url, r in zip(urls, results, strict=True)]

    def _is_own(self, url: str) -> bool:
        folder, _, name = url.rpartition("/")
        return folder == self._out and layout.is_output_name(name)

    def _objects(self, urls: list[str]) -> list[File | Tree]:
        from wdsprep.storage import objects

        if len(urls) == 1 and not glob.has_magic(urls[0]) and "." in urls[0].split("/", 3)[-1].rpartition("/")[2]:
            try:  # a single file needs no right to list its bucket
                if (file := File.at(urls[0])).size:
                    return [file]
            except FileNotFoundError:
                pass
        fixed = re.split(r"[*?\[]", os.path.commonprefix(urls), maxsplit=1)[0]
        base = fixed.rstrip("/") if fixed in urls and len(urls) == 1 else fixed.rpartition("/")[0]
        if base.count("/") < 2:  # different buckets
            if len(urls) == 1:
                raise UsageError(f"{scrub(urls[0])}: a pattern cannot stand for the bucket's name")
            return [found for url in urls for found in self._objects([url])]
        if (base, "") not in self._listings:
            with objects.as_os_errors(base):
                filesystem, root = objects.connect(base)
                entries = filesystem.find(root, detail=True)
            files = {path[len(root) :].lstrip("/"): info for path, info in entries.items() if info["type"] == "file"}
            self._listings[base, ""] = {
                name: File(f"{base}/{name}", scrub(f"{base}/{name}"), info["size"], objects.version_of(info))
                for name, info in files.items()
                if name and not name.endswith("/") and not self._is_own(scrub(f"{base}/{name}"))
            }
        return [x for url in urls for x in _match(url[len(base) + 1 :], self._listings[base, ""], scrub(base))]
