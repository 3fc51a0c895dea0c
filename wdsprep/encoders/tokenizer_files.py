"""A tokenizer's files. transformers goes on without one that it cannot get, even if that is the vocabulary."""

from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.errors import UsageError

VOCABULARIES = ("tokenizer.json", "spiece.model", "vocab.json", "tokenizer.model", "vocab.txt")
_SETTINGS = "tokenizer_config.json"
_OPTIONAL = ("config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json")
_BESIDE_A_VOCABULARY = ("merges.txt", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model", "bpe.codes")
_OF_A_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def fetch_tokenizer_files(checkpoint: Checkpoint, may_have_own_code: bool = False) -> None:
    """All that transformers may read, since it is then held to the cache.

    Raises if the Hub fails to deliver one of them, or if the tokenizer would take every word for unknown.
    """
    checkpoint.check_known(_SETTINGS)
    settings = checkpoint.json(_SETTINGS)
    reads_bytes = settings.get("tokenizer_class") == "ByT5Tokenizer"
    for name in (*_OPTIONAL, *VOCABULARIES, *_BESIDE_A_VOCABULARY, *settings.get("fast_tokenizer_files", ())):
        checkpoint.file(name)
    vocabulary = next(filter(checkpoint.file, VOCABULARIES), None)
    if reads_bytes or may_have_own_code:
        return
    if not vocabulary:
        raise _lacks(checkpoint, "its vocabulary, such as tokenizer.json or spiece.model")
    if vocabulary == "vocab.json" and not checkpoint.file("merges.txt"):
        raise _lacks(checkpoint, "merges.txt")


def fetch_processor_files(checkpoint: Checkpoint) -> None:
    """What a processor has besides its tokenizer."""
    for name in _OF_A_PROCESSOR:
        checkpoint.file(name)


def _lacks(checkpoint: Checkpoint, what: str) -> UsageError:
    place = f"{checkpoint.model}/{checkpoint.subfolder}".rstrip("/")
    return UsageError(f"the tokenizer in {place} lacks {what}, or it is not in the cache; download it again")
