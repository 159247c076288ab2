"""Writes nn/testdata/dense.safetensors: dense layers, norms and activations. Run it like fixtures.py."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from layer_cases import case, save


class Adapted(nn.Linear):
    """A dense layer with LoRA of rank 2 and alpha 3."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.lora_A, self.lora_B = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + 3 / 2 * self.lora_B(self.lora_A(x))


def loss(layer: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(layer(x).transpose(1, 2), labels, reduction="none")


if __name__ == "__main__":
    torch.manual_seed(0)
    x, labels = torch.randn(3, 2, 4), torch.randint(5, (3, 2))
    wide = torch.tensor([[-30.0, -3, -0.3, 0], [0.7, 1.5, 4, 30], [1e-3, -1, 2, -0.6]])
    tensors = case("without_bias", nn.Linear(4, 5, bias=False), [x])
    tensors |= case("lora", Adapted(4, 5), [x])
    tensors |= case("loss/without_bias", nn.Linear(4, 5, bias=False), [x, labels], loss)
    tensors |= case("loss/lora", Adapted(4, 5), [x, labels], loss)
    tensors |= case("padded_embedding", nn.Embedding(5, 3, padding_idx=4), [torch.tensor([[0, 4], [4, 4], [2, 0]])])
    tensors |= case("rms_norm", nn.RMSNorm(19, 0.01), [torch.randn(3, 2, 19)])
    tensors |= case("layer_norm", nn.LayerNorm(19, bias=False), [torch.randn(3, 2, 19)])
    activations = {"silu": nn.SiLU(), "leaky_relu": nn.LeakyReLU(0.2), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh")}
    for name, layer in activations.items():
        tensors |= case(name, layer, [wide])
    save(tensors, Path("nn/testdata/dense.safetensors"))
