"""As `caption_local`, but captions end by themselves: a batch waits for its longest, and some are asked again."""

from benchmarks.caption_local import MODEL, compare
from benchmarks.kit import Setup


def run(setup: Setup) -> None:
    compare(setup, MODEL, max_tokens=512, every=1)
