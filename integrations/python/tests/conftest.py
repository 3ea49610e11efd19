import signal

import pytest
import torch

# A shell makes the jobs that it starts in the background, and their children, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded_and_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)
