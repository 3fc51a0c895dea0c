"""Ranks that claim from torch's real store, with time counted in units and not taken from a clock."""

import heapq
import math

from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from wdsprep.jobs.claims import SharedClaims


def simulate(count, workers, starts):
    """Each device finishes one unit a step, and each idle worker asks at once. Returns each rank's units."""
    store = HashStore()
    claims = [SharedClaims(count, store, "round", rank, len(starts)) for rank in range(len(starts))]
    taken, held = [[] for _ in starts], [0] * len(starts)
    heapq.heapify(due := [(start, rank) for rank, start in enumerate(starts)])
    while due:
        now, rank = heapq.heappop(due)
        if held[rank]:
            held[rank] -= 1
            claims[rank].finish()
        while held[rank] < workers and (number := claims[rank].take(held[rank])) is not None:
            taken[rank].append(number)
            held[rank] += 1
        if held[rank]:
            heapq.heappush(due, (now + 1, rank))
    assert all(claim.exhausted for claim in claims)
    return taken


@given(st.integers(0, 200), st.integers(1, 16), st.lists(st.floats(0, 0.9), min_size=2, max_size=9))
def test_every_unit_is_claimed_once_and_no_rank_takes_much_more_than_its_share(count, workers, starts):
    taken = simulate(count, workers, starts)
    assert sorted(number for numbers in taken for number in numbers) == list(range(count))
    assert max(map(len, taken)) <= math.ceil(count / len(starts)) + 1


def test_a_hundred_units_on_eight_ranks_of_eleven_workers():
    assert max(map(len, simulate(100, 11, [0] + [0.5] * 7))) == 13


def test_the_others_take_over_from_a_rank_that_comes_late():
    assert list(map(len, simulate(40, 8, [0, 1000]))) == [39, 1]
