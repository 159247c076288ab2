"""Writes nn/testdata/dense.safetensors. Run it like fixtures.py."""

from pathlib import Path

import torch
from layer_cases import case, save
from torch import nn

if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = case("without_bias", nn.Linear(4, 3, bias=False), [torch.randn(3, 2, 4)])
    save(tensors, Path("nn/testdata/dense.safetensors"))
