from concurrent.futures import CancelledError

import numpy as np
import pytest

from sklearn_csc._ops.convolution import analyse
from sklearn_csc._ops.threads import Brake, thread_runner


def one_pass():
    return analyse(np.ones((1, 1, 9)), np.ones((1, 1, 3)))


@pytest.mark.parametrize("n_threads", [1, 2])
def test_a_brake_stops_passes_that_were_handed_no_runner(n_threads):
    brake, finished = Brake(), []

    def work(item):
        brake.is_on = True
        finished.append(one_pass())

    with thread_runner(n_threads, brake) as run, pytest.raises(CancelledError):
        run(work, range(2))
    assert not finished
    assert one_pass().max() == 3  # later calls are free of it
