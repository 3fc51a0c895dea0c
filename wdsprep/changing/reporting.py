"""The closing words of `add` and `drop`."""

from collections.abc import Mapping

from wdsprep.dataset.reader import Reader
from wdsprep.jobs.console import Console
from wdsprep.jobs.outcome import Result, describe_failures, errors_of
from wdsprep.records import Failure
from wdsprep.run.reporting import summary
from wdsprep.run.reporting.cut_captions import cut_example
from wdsprep.storage import Folder


def as_it_stands(folder: Folder, console: Console, first_line: str = "") -> Result:
    manifest = Reader.open(folder.location("")).manifest
    shards = summary.shards_pattern(folder.url, manifest)
    result = Result(complete=True, samples=manifest.samples, skipped=manifest.skipped, shards=shards)
    lines = summary.describe_dataset(manifest, result, folder.url, {}, 0, cut_example(folder.location(""), manifest))
    console.say("\n".join([*filter(None, [first_line]), *lines]))
    return result


def not_committed(console: Console, failures: Mapping[str, Failure]) -> Result:
    if failures:
        console.say("\n".join(["The dataset is still as it was.", *describe_failures(failures, None)]))
        return Result(complete=False, failures=errors_of(failures))
    console.say("This part is complete. The dataset changes when the last part finishes.")
    return Result(complete=True)
