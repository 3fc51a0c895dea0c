"""fsspec's clients for object stores, and for whatever else it speaks."""

import functools
import os
from typing import Any

import fsspec

from wdsprep.errors import UsageError, missing_extra
from wdsprep.storage.addresses import scrub, without_credentials
from wdsprep.storage.objects import gcs
from wdsprep.storage.retry import network_timeout

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs")}
S3_PROTOCOLS = ("s3", "s3a")


def _limit_tries(filesystem: Any, timeout: float) -> None:
    """s3fs and botocore would each repeat a request in silence, and their tries multiply."""
    filesystem.retries = 1
    limits = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"total_max_attempts": 1}}
    filesystem.config_kwargs = filesystem.config_kwargs | limits


def _new_filesystem(root: str) -> Any:
    """With no listings cache, which would hide other nodes' writes."""
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    if root.partition("://")[0] in gcs.PROTOCOLS:
        return gcs.filesystem(**options)
    return fsspec.core.url_to_fs(root, **options)[0]


@functools.cache
def _filesystem(root: str, process: int, single_try: bool, timeout: float) -> Any:
    """One per process, since they break in a fork."""
    protocol = root.partition("://")[0]
    try:
        filesystem = _new_filesystem(root)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(f"{protocol}://", *_EXTRAS[protocol]) from error
        raise UsageError(f"{protocol}:// needs another package: {error}") from error
    except ValueError as error:
        raise UsageError(f"cannot open {scrub(root)}: {without_credentials(str(error))}") from error
    if single_try and protocol in S3_PROTOCOLS:
        _limit_tries(filesystem, timeout)
    return filesystem


def connect(url: str, single_try: bool = False) -> tuple[Any, str]:
    """The file system and the path in it. `single_try` is for a caller that repeats its requests by itself."""
    filesystem = _filesystem("/".join(url.split("/")[:3]), os.getpid(), single_try, network_timeout())
    return filesystem, filesystem._strip_protocol(url)
