"""The Hugging Face Hub: a dataset's files at one commit, and what to do when access is refused."""

import re
from typing import Any
from urllib.parse import quote, unquote

from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.storage import http
from wdsprep.storage.files import File
from wdsprep.storage.retry import Passing, retrying

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")
_RESOLVE = re.compile(r"/datasets/([\w.-]+/[\w.-]+)/(?:resolve|blob)/([^/]+)/([^?#]+).*")


def access_error(repository: str, gated: bool) -> UsageError:
    """Says which step is missing after a 401 or a 403."""
    from huggingface_hub import get_token

    if gated and get_token():
        return UsageError(f"{repository} is gated, and your token has no access: accept the terms on its Hub page")
    if gated:
        return UsageError(f"{repository} is gated: run `hf auth login`, and accept the terms on its Hub page")
    if get_token():
        return UsageError(f"the Hub refuses {repository}: check the name, and that your token may read it")
    return UsageError(f"the Hub refuses {repository}: check the name or, if it is private, run `hf auth login`")


def parse_address(source: str) -> tuple[str, str, str] | None:
    """Repository, revision and path pattern, if `source` names a dataset on the Hub."""
    if source.startswith("hf://"):
        if not (match := _ADDRESS.fullmatch(source)):
            raise UsageError(f"{source}: write a Hub dataset as hf://datasets/OWNER/NAME[@REV][/PATTERN]")
        return match[1], unquote(match[2] or "main"), match[3] or ""
    if "/datasets/" in source and source.startswith(endpoint := http.hub_endpoint()):
        match = _RESOLVE.fullmatch(source.removeprefix(endpoint))
        return (match[1], unquote(match[2]), unquote(match[3])) if match else None
    return None


def _ask(repository: str, revision: str) -> tuple[str, list[Any]]:
    from huggingface_hub import HfApi, errors

    api = HfApi(endpoint=http.hub_endpoint())
    try:
        commit = api.dataset_info(repository, revision=revision, expand=["sha"]).sha or revision
        return commit, list(api.list_repo_tree(repository, recursive=True, revision=commit, repo_type="dataset"))
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if http.is_passing(status):
            raise Passing(f"the Hub answers {status}", http.requested_pause(error.response.headers)) from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise UsageError(f"{repository} has no revision {revision}; check the part after the @") from None
        raise access_error(repository, isinstance(error, errors.GatedRepoError)) from None
    except errors.OfflineModeIsEnabled:
        raise UsageError(f"cannot list {repository} while HF_HUB_OFFLINE is set") from None
    except Exception as error:  # the client's transport has changed between versions, and its errors with it
        raise Passing(f"cannot list {repository} on the Hub ({describe(error)})") from None


def list_dataset(repository: str, revision: str) -> dict[str, File]:
    """By path. Each location is pinned to the commit that `revision` is at now."""
    commit, entries = retrying(lambda: _ask(repository, revision))
    return {
        entry.path: File(
            f"{http.hub_endpoint()}/datasets/{repository}/resolve/{commit}/{quote(entry.path)}",
            f"hf://datasets/{repository}/{entry.path}",
            entry.size,
            f"blob {entry.blob_id}",
        )
        for entry in entries
        if hasattr(entry, "blob_id")
    }


def check_access(repository: str, file: File) -> None:
    """Anyone may list a gated dataset. Only asking for a file tells whether it may be read."""
    try:
        http.stat(file.location)
    except http.Refused as refusal:
        if refusal.status in (401, 403):
            raise access_error(repository, refusal.headers.get("X-Error-Code") == "GatedRepo") from None
    except SourceError:
        pass  # the unit will say
