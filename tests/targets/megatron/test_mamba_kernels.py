"""The plain torch kernels that stand in for mamba_ssm's."""

import torch
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from seqcheck.targets.megatron.mamba_kernels import plain_mamba_scan


def test_the_plain_scan_is_transformers_mamba2_on_each_document():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_heads": 4, "head_dim": 4, "state_size": 3, "n_groups": 2}
    mixer = Mamba2Mixer(Mamba2Config(**sizes, chunk_size=4, num_hidden_layers=1), layer_idx=0)
    for parameter in mixer.parameters():
        parameter.data.normal_(std=0.5)
    states = torch.randn(1, 9, 8)
    convolution = (mixer.conv1d.weight[:, 0], mixer.conv1d.bias)
    given = (mixer.in_proj(states), *convolution, mixer.dt_bias, -mixer.A_log.exp())
    named = {"D": mixer.D, "headdim": 4, "ngroups": 2}
    gated = plain_mamba_scan(*given, seq_idx=torch.tensor([[0] * 6 + [1] * 3]), **named)
    alone = torch.cat([mixer(part) for part in states.split(6, dim=1)], dim=1)
    assert torch.allclose(mixer.out_proj(mixer.norm(gated)), alone, atol=1e-4)
