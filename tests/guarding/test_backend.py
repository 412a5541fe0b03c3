"""A report names the backend that served the model's device, however the job spelled it."""

import pytest
import torch

from seqcheck.observer import ranks


@pytest.mark.parametrize("spelled", [None, "gloo", "cpu:gloo"])
def test_the_backend_is_that_of_the_device(spelled, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(spelled, store=store, rank=0, world_size=1)
    try:
        assert ranks.setting(torch.device("cpu"))["backend"] == "gloo"
    finally:
        torch.distributed.destroy_process_group()
