"""Labels and weights are read back from the gradient of a real cross-entropy."""

import pytest
import torch

from seqcheck.observer.decoding import Head, decode


def test_a_label_whose_row_of_the_head_is_zero_is_read():
    torch.manual_seed(0)
    weight = torch.randn(100, 32) / 10
    weight[1] = 0
    hidden = torch.randn(4, 32, requires_grad=True)
    labels = torch.tensor([7, 1, 40, 1])
    torch.nn.functional.cross_entropy(hidden @ weight.T, labels).backward()
    decoded = decode(Head(weight), hidden.detach(), hidden.grad, labels)
    assert decoded.labels.tolist() == labels.tolist()
    assert decoded.weights.tolist() == pytest.approx([0.25] * 4, rel=1e-3)
