"""The KEYs of a merge. The first sample with a KEY keeps it, and each further one gets another."""

import numpy as np

from wdsprep.dataset import keys
from wdsprep.remixing.decide.selection import name_hashes
from wdsprep.remixing.decide.survey import Surveys


def _is_a_repeat(hashes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Of samples with one KEY, one that has not had to change it goes first."""
    order = np.lexsort((numbers > 0, hashes))
    in_order, is_a_repeat = hashes[order], np.zeros(len(hashes), bool)
    is_a_repeat[order[1:]] = in_order[1:] == in_order[:-1]
    return is_a_repeat


def key_numbers(surveys: Surveys) -> np.ndarray:
    """For each sample, the number with which `keys.distinct` gives its new KEY, or 0.

    The number follows from the sample's record. If it were a count, the next merge would give the same KEY to
    another picture. Dropped samples take part, so that no KEY passes from one of them to a sample that stays.
    """
    hashes, numbers = surveys.gather("key_hash"), np.zeros(surveys.count, np.uint32)
    while (is_a_repeat := _is_a_repeat(hashes, numbers)).any():
        for _, span, survey in surveys:
            rows = np.flatnonzero(is_a_repeat[span])
            if not len(rows):
                continue
            tried, old_keys = numbers[span][rows], survey.array("key")[rows].astype(str).tolist()
            numbers[span][rows] = keys.next_number(tried, survey.array("key_number")[rows])
            hashes[span][rows] = name_hashes(map(keys.distinct, old_keys, numbers[span][rows].tolist()))
    return numbers
