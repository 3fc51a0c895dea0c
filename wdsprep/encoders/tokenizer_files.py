"""A tokenizer's files. transformers goes on without one that it cannot get, even if that is the vocabulary."""

from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.errors import UsageError

VOCABULARIES = ("tokenizer.json", "spiece.model", "vocab.json", "tokenizer.model", "vocab.txt")
_SETTINGS = "tokenizer_config.json"
_OPTIONAL = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json")


def fetch_tokenizer_files(checkpoint: Checkpoint, may_have_own_code: bool = False) -> None:
    """Raises if the Hub fails to deliver one of them, or if the tokenizer would take every word for unknown."""
    checkpoint.check_known(_SETTINGS)
    reads_bytes = checkpoint.json(_SETTINGS).get("tokenizer_class") == "ByT5Tokenizer"
    for name in _OPTIONAL:
        checkpoint.file(name)
    vocabulary = next(filter(checkpoint.file, VOCABULARIES), None)
    if reads_bytes or may_have_own_code:
        return
    if not vocabulary:
        raise _lacks(checkpoint, "its vocabulary, such as tokenizer.json or spiece.model")
    if vocabulary == "vocab.json" and not checkpoint.file("merges.txt"):
        raise _lacks(checkpoint, "merges.txt")


def _lacks(checkpoint: Checkpoint, what: str) -> UsageError:
    place = f"{checkpoint.model}/{checkpoint.subfolder}".rstrip("/")
    return UsageError(f"the tokenizer in {place} lacks {what}, or it is not in the cache; download it again")
