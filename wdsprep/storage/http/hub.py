"""The Hugging Face Hub: a dataset's files at one commit, and what to do when access is refused."""

import re
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.records import Basis, Version
from wdsprep.storage.files import File
from wdsprep.storage.http import files as http
from wdsprep.storage.http.answers import Refused
from wdsprep.storage.http.session import hub_endpoint, hub_token

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")
_RESOLVE = re.compile(r"/datasets/([\w.-]+/[\w.-]+)/(?:resolve|blob)/([^/]+)/([^?#]+).*")


def access_error(repository: str, gated: bool) -> UsageError:
    """Says which step is missing after a 401 or a 403."""
    from huggingface_hub import constants

    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return UsageError(
            f"the Hub refuses {repository}, and HF_HUB_DISABLE_IMPLICIT_TOKEN keeps your token from being sent: "
            "check the name or, if it is gated or private, unset that variable"
        )
    if gated and hub_token():
        return UsageError(f"{repository} is gated, and your token has no access: accept the terms on its Hub page")
    if gated:
        return UsageError(f"{repository} is gated: run `hf auth login`, and accept the terms on its Hub page")
    if hub_token():
        return UsageError(f"the Hub refuses {repository}: check the name, and that your token may read it")
    return UsageError(f"the Hub refuses {repository}: check the name or, if it is private, run `hf auth login`")


def parse_address(source: str) -> tuple[str, str, str] | None:
    """Repository, revision and path pattern, if `source` names a dataset on the Hub."""
    if source.startswith("hf://"):
        if not (match := _ADDRESS.fullmatch(source)):
            raise UsageError(f"{source}: write a Hub dataset as hf://datasets/OWNER/NAME[@REV][/PATTERN]")
        return match[1], unquote(match[2] or "main"), match[3] or ""
    if "/datasets/" in source and source.startswith(endpoint := hub_endpoint()):
        match = _RESOLVE.fullmatch(source.removeprefix(endpoint))
        return (match[1], unquote(match[2]), unquote(match[3])) if match else None
    return None


def folder_url(address: str) -> str:
    """Where the files of a folder such as hf://datasets/OWNER/NAME/train are served."""
    parsed = parse_address(address)
    assert parsed
    repository, revision, folder = parsed
    return f"{hub_endpoint()}/datasets/{repository}/resolve/{quote(revision, safe='')}/{quote(folder)}".rstrip("/")


def _all_pages(tree: str) -> list[Any]:
    """Only the query of a next page's link is used, since a mirror passes on links that name the Hub itself."""
    entries, link = http.get_json(f"{tree}?recursive=true")
    while link:
        page, link = http.get_json(f"{tree}?{urlsplit(link).query}")
        entries += page
    return entries


def _ask(repository: str, revision: str) -> tuple[str, list[Any]]:
    """`HfApi.list_repo_tree` takes no timeout, and follows a mirror's links to another host with the token."""
    api = f"{hub_endpoint()}/api/datasets/{repository}"
    try:
        commit = http.get_json(f"{api}/revision/{quote(revision, safe='')}?expand=sha")[0]["sha"]
        return commit, _all_pages(f"{api}/tree/{commit}")
    except Refused as refusal:
        code = refusal.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            raise UsageError(f"{repository} has no revision {revision}; check the part after the @") from None
        if refusal.status in (401, 403) or code == "RepoNotFound":
            raise access_error(repository, code == "GatedRepo") from None
        raise UsageError(f"cannot list {repository}: {refusal}; check the name and HF_ENDPOINT") from None
    except (SourceError, KeyError, TypeError) as error:
        raise SourceError(f"cannot list {repository} on the Hub: {describe(error)}") from None


def list_dataset(repository: str, revision: str) -> dict[str, File]:
    """By path. Each location is pinned to the commit that `revision` is at now."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise UsageError(f"cannot list {repository} while HF_HUB_OFFLINE is set")
    commit, entries = _ask(repository, revision)
    return {
        entry["path"]: File(
            f"{hub_endpoint()}/datasets/{repository}/resolve/{commit}/{quote(entry['path'])}",
            f"hf://datasets/{repository}/{entry['path']}",
            entry["size"],
            Version(f"blob {entry['oid']}", Basis.DIGEST),
        )
        for entry in entries
        if entry["type"] == "file"
    }


def check_access(repository: str, file: File) -> None:
    """Anyone may list a gated dataset. Only asking for a file tells whether it may be read."""
    try:
        http.stat(file.location)
    except Refused as refusal:
        if refusal.status in (401, 403):
            raise access_error(repository, refusal.headers.get("X-Error-Code") == "GatedRepo") from None
    except SourceError:
        pass  # the unit will say
