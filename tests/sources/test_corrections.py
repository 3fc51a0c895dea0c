"""A dataset that the first release began goes on, unless a corrected reading would give it two meanings."""

import contextlib
import dataclasses
from unittest import mock

import kit
import pytest

from wdsprep import UsageError
from wdsprep.plan.plan import Plan
from wdsprep.run.site import Site
from wdsprep.sources.base import leave_uncorrected

FIELDS = {"vae": "none", "source.unit_size": 1}
TWO = {"a.jpg": kit.jpeg(0), "b.jpg": kit.jpeg(1)}
MASKED = TWO | {"b-masklabel.png": kit.jpeg(2)}
TABLE = "file_name;text;score\na.jpg;a cat;7\nb.jpg;a dog;6,5\n"
MISREAD = {
    "took the splits train, val for classes": ({"train/a.jpg": kit.jpeg(0), "val/b.jpg": kit.jpeg(1)}, {}),
    "took masks such as b-masklabel.png": (MASKED, {}),
    "took masks": ({"0.tar": kit.tar_bytes(TWO), "1.tar": kit.tar_bytes(MASKED)}, {}),
    "did not pair captions/b.txt": (TWO | {"captions/b.txt": "a dog"}, {}),
    "did not read .*captions.csv": (TWO | {"captions.csv": TABLE}, {}),
    "did not read the metadata.csv": (
        {"0.tar": kit.tar_bytes(TWO), "1.tar": kit.tar_bytes(TWO | {"metadata.csv": TABLE})},
        {},
    ),
    "did not take 6,5 for a number": (TWO | {"metadata.csv": TABLE}, {"filter.where": "score > 5"}),
}


@contextlib.contextmanager
def as_the_first_release():
    at, as_json = Site.at, Plan.as_json

    def uncorrected(*arguments):
        site = at(*arguments)
        return dataclasses.replace(site, context=dataclasses.replace(site.context, corrects=leave_uncorrected))

    def with_no_reading(plan):
        return {name: value for name, value in as_json(plan).items() if name != "reading"}

    with mock.patch.object(Site, "at", uncorrected), mock.patch.object(Plan, "as_json", with_no_reading):
        yield


@pytest.mark.parametrize("reason", MISREAD)
def test_an_unfinished_run_is_refused_and_a_finished_one_stands(tmp_path, encode, cli, reason):
    source, fields = kit.write_files(tmp_path / "in", MISREAD[reason][0]), FIELDS | MISREAD[reason][1]
    with as_the_first_release():
        begun, finished = encode(source, fields, part=(0, 2)), encode(source, fields)
    before = kit.digests(begun), kit.digests(finished)
    with pytest.raises(UsageError, match=f"an earlier version of wdsprep began this dataset, and {reason}"):
        encode(source, fields, begun)
    encode(source, fields, finished)
    cli("verify", finished, "--deep")
    assert (kit.digests(begun), kit.digests(finished)) == before


def test_a_table_that_was_decoded_otherwise_is_named(tmp_path, encode):
    """That release read whatever was valid UTF-8 as such, even in the middle of a line in another encoding."""
    table = "file_name,text\na.jpg,雪地里的两只狗\nb.jpg,窗台上的猫\n".encode("gbk")
    source = kit.write_files(tmp_path / "in", TWO | {"metadata.csv": table})
    piecewise = mock.patch("wdsprep.text.Decoder.decode", lambda _, data: data.decode(errors="replace"))
    with as_the_first_release(), piecewise:
        out = encode(source, FIELDS, part=(0, 2))
    with pytest.raises(
        UsageError, match="an earlier version .* other captions from .*metadata.csv, which is not UTF-8"
    ):
        encode(source, FIELDS, out)


def test_a_run_with_a_table_in_windows_1252_goes_on(tmp_path, encode):
    table = "file_name,text\na.jpg,a café\nb.jpg,a dog’s toy\n".encode("cp1252")
    source = kit.write_files(tmp_path / "in", TWO | {"metadata.csv": table})
    with as_the_first_release():
        out = encode(source, FIELDS, part=(0, 2))
    assert kit.captions(encode(source, FIELDS, out)) == ["a café", "a dog’s toy"]


def test_a_run_that_was_read_rightly_goes_on(tmp_path, encode):
    source = kit.write_files(
        tmp_path / "in", {f"{name}/{x}": data for name in "xy" for x, data in kit.pairs([1]).items()}
    )
    with as_the_first_release():
        out = encode(source, FIELDS, part=(0, 2))
    assert kit.digests(encode(source, FIELDS, out)) == kit.digests(encode(source, FIELDS))
