"""What the errors of the stores' clients mean."""

import contextlib
from collections.abc import Iterator

from wdsprep.errors import SourceError, TransientError, UsageError, describe
from wdsprep.storage.addresses import scrub, without_credentials
from wdsprep.storage.objects import gcs
from wdsprep.storage.retry import TooManyRequests


def http_status(error: BaseException) -> int | None:
    """s3fs keeps the client's own error as the cause of the one that it raises. gcsfs states a code."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = getattr(error, "code", None)
    return code if isinstance(code, int) else None


def is_denial(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__ or gcs.is_denial(error)


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """The stores' clients raise their own kinds."""
    try:
        yield
    except (FileNotFoundError, FileExistsError, UsageError):
        raise
    except Exception as error:
        message = f"{scrub(url)}: {without_credentials(describe(error))}"
        if is_denial(error):
            raise PermissionError(f"{message}; check the store's credentials") from None
        raise OSError(message) from None


class ObjectRefused(SourceError):
    """An answer that another try would not change. `status` is the HTTP status that means the same."""

    def __init__(self, error: FileNotFoundError | PermissionError) -> None:
        super().__init__(f"{type(error).__name__}: {without_credentials(str(error))}")
        self.status = 403 if isinstance(error, PermissionError) else 404


def _asks_for_fewer_requests(error: BaseException | None) -> bool:
    """gcsfs's errors have the status as their `code`. Those of s3fs come from botocore's, which hold the answer."""
    if error is None:
        return False
    answer = getattr(error, "response", None)
    if isinstance(answer, dict):
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status == 429 or answer.get("Error", {}).get("Code") == "SlowDown"
    return getattr(error, "code", None) == 429 or _asks_for_fewer_requests(error.__cause__ or error.__context__)


@contextlib.contextmanager
def reading(url: str) -> Iterator[None]:
    """Sorts a store's errors into those that last and those that may pass."""
    try:
        with as_os_errors(url):
            yield
    except (FileNotFoundError, PermissionError) as error:
        raise ObjectRefused(error) from None
    except OSError as error:
        fault = TooManyRequests if _asks_for_fewer_requests(error) else TransientError
        raise fault(str(error)) from None
