import os

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from wdsprep.pipeline.supervision import SupervisedContext


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield os.getpid(), get_worker_info().num_workers, bytes(2**20)  # more than a pipe holds


def test_a_worker_that_is_killed_in_the_middle_of_a_message_only_ends_the_reading():
    assert len(list(DataLoader([0], num_workers=1))) == 1  # as a user's own would, it installs torch's signal handler
    context = SupervisedContext()
    items = iter(DataLoader(Endless(), batch_size=None, num_workers=1, multiprocessing_context=context))
    assert next(items)[:2] == [context.process.pid, 1]
    context.process.kill()
    os.waitid(os.P_PID, context.process.pid, os.WEXITED | os.WNOWAIT)  # the handler runs while it can still be seen
    with pytest.raises((EOFError, OSError)):
        list(items)
    context.process.join()
