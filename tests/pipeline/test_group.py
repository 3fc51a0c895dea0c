from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsprep.pipeline.stages.group import group
from wdsprep.pipeline.stages.items import Quota, Selected


@given(st.lists(st.integers(1, 5), min_size=1, max_size=40), st.integers(1, 8))
def test_progress_counts_the_samples_that_have_left_their_buckets(widths, batch_size):
    items = [
        Selected(number, SimpleNamespace(progress=(number + 1) / len(widths)), None, None, ((width, 1),), {})
        for number, width in enumerate(widths)
    ]
    passed_on = 0
    for batch in group(items, lambda shape: batch_size, Quota(None)):
        passed_on += len(batch.samples)
        assert batch.progress == pytest.approx(passed_on / len(widths))
    assert passed_on == len(widths)
