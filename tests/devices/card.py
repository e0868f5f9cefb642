"""What the GPU tests share. They run on CUDA, or on `pretend_card` if that has been imported."""

import sys
from contextlib import contextmanager

import pytest
import torch

pretend = sys.modules.get("devices.pretend_card")
CARD = "card:0" if pretend else "cuda:0"
REAL = "cpu" if pretend else CARD  # for other processes and the compiler, which know no pretence


def weights(model):
    return torch.cat([t.detach().cpu().flatten().double() for t in model.state_dict().values()])


def assert_agree(ours, theirs, rtol=1e-3):
    assert ours == pytest.approx(theirs, rel=rtol, abs=1e-5)


@contextmanager
def never_waiting():
    if pretend:
        before = pretend.counts["waits"]
        yield
        assert pretend.counts["waits"] == before
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
