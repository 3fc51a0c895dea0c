"""The Hugging Face Hub."""

from wdsprep.errors import UsageError


def access_error(repository: str, error: BaseException) -> UsageError:
    """Says which step is missing after a 401 or a 403."""
    from huggingface_hub import errors, get_token

    page = f"its page on the Hub ({repository})"
    if isinstance(error, errors.GatedRepoError):
        if get_token():
            return UsageError(f"{repository} is gated, and your token has no access: accept the terms on {page}")
        return UsageError(f"{repository} is gated: run `hf auth login`, and accept the terms on {page}")
    if get_token():
        return UsageError(f"the Hub refuses {repository}: check the name, and that your token may read it")
    return UsageError(f"the Hub refuses {repository}: check the name or, if it is private, run `hf auth login`")
