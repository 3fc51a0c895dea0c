import itertools

from hypothesis import given
from hypothesis import strategies as st

from wdsprep.encoders.length_groups import length_groups


def every_division(items):
    """Into calls, whether or not their captions are neighbours in length."""
    if not items:
        yield []
        return
    for others in every_division(items[1:]):
        yield [[items[0]], *others]
        for at in range(len(others)):
            yield [*others[:at], [items[0], *others[at]], *others[at + 1 :]]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.integers(0, 600))
def test_no_division_into_calls_is_cheaper(lengths, call_tokens):
    def cost(calls):
        return sum(call_tokens + len(call) * max(call) for call in calls)

    groups = length_groups(lengths, call_tokens)
    calls = [sorted(lengths)[group.captions] for group in groups]
    assert list(itertools.chain(*calls)) == sorted(lengths)
    assert [group.length for group in groups] == list(map(max, calls))
    assert cost(calls) == min(map(cost, every_division(lengths)))
