"""Where the inputs do not prove that a result would be right, a remix stops before it writes a shard."""

from typing import NoReturn

import numpy as np

from wdsprep.errors import UsageError
from wdsprep.remixing.decide.selection import NameList
from wdsprep.remixing.decide.survey import Surveys
from wdsprep.remixing.inputs import Input
from wdsprep.remixing.request import Request
from wdsprep.remixing.setup import OR_TRUST_NAMES, RemixSetup, how_to_measure
from wdsprep.text import counted, first_few

# These reasons for which `--where` drops a sample may come from a slip, and not from its values.
SLIPS = {
    "missing_field": "a field that it names is not there",
    "not_a_number": "it compares a number with text",
    "not_text": "it compares text with a number, so leave the quotes out",
}


def _unproved(surveys: Surveys) -> np.ndarray:
    """The samples that do not store which file they are of."""
    return np.concatenate([survey.array("picture")[:, 0] == b"" for _, _, survey in surveys])


def _refuse_unproved(risk: str, surveys: Surveys, is_unproved: np.ndarray, in_place: bool = False) -> NoReturn:
    dataset = next(shard.dataset for shard, span, _ in surveys if is_unproved[span].any())
    raise UsageError(
        f"{risk}, since {dataset.name} does not store the hashes of all its files; "
        f"{how_to_measure(dataset, in_place)}. {OR_TRUST_NAMES}"
    )


def check_split(setup: RemixSetup, surveys: Surveys) -> int:
    """Gives the number of samples that go by their names. In one old dataset, a picture has as a rule one name."""
    is_unproved = _unproved(surveys)
    is_one_old_dataset = len(setup.request.datasets) == 1 and is_unproved.all()
    if is_unproved.any() and not is_one_old_dataset:
        _refuse_unproved("--split could put one picture on two sides", surveys, is_unproved)
    return int(is_unproved.sum())


def check_takedown(
    request: Request, surveys: Surveys, sought: np.ndarray, is_taken: np.ndarray, is_kept: np.ndarray
) -> None:
    """With no hash, only its size shows that a sample is not of a sought file. `sought` are the known digests."""
    is_unproved = _unproved(surveys)
    if not is_unproved.any():
        return
    areas = surveys.gather("area")
    has_unknown_size = not np.isin(sought, surveys.gather("picture", is_taken)[:, 0]).all()
    may_be_a_copy = is_unproved & (has_unknown_size | np.isin(areas, areas[is_taken]))
    may_be_a_copy |= np.isin(areas, areas[is_taken & is_unproved])
    if (may_be_a_copy & is_kept).any():
        risk = f"{request.drop_flag} could leave a listed picture under another name"
        _refuse_unproved(risk, surveys, is_unproved, request.in_place)


def refuse_lost_past(cause: str) -> NoReturn:
    raise UsageError(f"{cause}. Restore that file. {OR_TRUST_NAMES}")


def check_list(names: NameList, found: np.ndarray, in_past: np.ndarray) -> None:
    """Both are as `Hits.found`. A name may have meant a sample that an earlier step has dropped."""
    in_past = in_past[np.isin(in_past[:, 0], found[:, 0])]
    found = np.concatenate([found, in_past])
    places, pictures = np.unique(np.unique(found[found[:, 1] != 0], axis=0)[:, 0], return_counts=True)
    if ambiguous := names.texts(names.entries_at(places[pictures > 1])):
        raise UsageError(
            f"{names.flag} {names.name}: different pictures are called {first_few(ambiguous)}. List the one that you "
            "mean by its file's SHA-256, its URL or as SOURCE/SOURCE_KEY, or add --trust-names to mean them all"
        )


def check_conditions(surveys: Surveys) -> None:
    """A merge must not lose a whole dataset because that one spells or stores a field in another way."""
    slips, compared = dict[int, tuple[Input, str]](), set[int]()
    for shard, _, survey in surveys:
        verdicts = survey.verdicts().values()
        if len(verdicts) < shard.entry.samples or any(reason == "filtered" for reason, _ in verdicts):
            compared.add(shard.dataset.number)
        for reason, detail in verdicts:
            if reason in SLIPS:
                slips.setdefault(shard.dataset.number, (shard.dataset, f"{SLIPS[reason]} ({detail})"))
    for dataset, cause in (slips[number] for number in slips.keys() - compared):
        raise UsageError(
            f"--where would drop all {counted(dataset.manifest.samples, 'sample')} of {dataset.name}: {cause}. "
            "Mend the condition, or apply it to the other datasets before you merge them"
        )


def check_groups(setup: RemixSetup, surveys: Surveys) -> None:
    """A sample with no value is in no group. If a whole dataset has none, the field has another name there."""
    have_groups = {shard.dataset.number for shard, _, survey in surveys if survey.array("group").any()}
    for shard, _, survey in surveys:
        if shard.dataset.number not in have_groups:
            raise UsageError(
                f"--split-by {setup.request.split_by}: no sample of {shard.dataset.name} has that field; "
                f"name one of {first_few(survey.field_names(), 30)}"
            )
