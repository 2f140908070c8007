import sys

import pytest


@pytest.fixture(autouse=True, scope="module")
def _finish_queued_work():
    """At exit XLA unmaps its memory without waiting, and a kernel that still reads it faults."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
