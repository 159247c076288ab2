"""Writes PyTorch's results for the layers of convnets, which nn/convnet_test.go reads."""

from pathlib import Path

import torch
from torch import Tensor, nn

from layer_cases import Tensors, case, save


def channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    y: Tensor = layer(x.movedim(-1, 1))
    return y.movedim(1, -1)


def cases() -> Tensors:
    layers: dict[str, tuple[nn.Module, tuple[int, ...]]] = {
        "grouped": (nn.Conv2d(4, 6, (1, 3), (2, 1), (0, 1), groups=2), (3, 3, 4)),
        "depthwise": (nn.Conv2d(9, 9, 3, 2, 1, groups=9, bias=False), (3, 4, 9)),
        "multiplied": (nn.Conv2d(2, 4, 2, groups=2), (3, 3, 2)),
        "dilated": (nn.Conv2d(2, 3, 3, (1, 2), (2, 3), (2, 3)), (4, 6, 2)),
        "transposed": (nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), (2, 3, 2)),
        "transposed groups": (nn.ConvTranspose2d(4, 2, (2, 3), (1, 2), 1, (1, 2), 2, False, (2, 3)), (2, 2, 4)),
        "sequence": (nn.Conv1d(4, 2, 3, 2, 2, 2, 2), (7, 4)),
        "transposed sequence": (nn.ConvTranspose1d(3, 3, 4, 3, 1, 2, 3), (3, 3)),
        "global average": (nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), (2, 3, 2)),
        "global max": (nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Flatten()), (5, 2)),
        "batch norm": (nn.Sequential(nn.BatchNorm1d(19), nn.ReLU()), (3, 19)),
        "batch norm of vectors": (nn.BatchNorm1d(3), (3,)),
        "group norm": (nn.Sequential(nn.GroupNorm(2, 6), nn.ReLU6()), (3, 3, 6)),
        "group norm of vectors": (nn.GroupNorm(2, 8), (8,)),
        "instance norm": (nn.GroupNorm(3, 3), (5, 3)),
    }
    tensors: Tensors = {}
    for name, (layer, shape) in layers.items():
        tensors |= case(name, layer, [torch.randn(3, *shape)], channels_last)
    return tensors | case("relu6", nn.ReLU6(), [torch.randn(3, 9)], lambda layer, x: layer(6 * x))


if __name__ == "__main__":
    torch.manual_seed(0)
    save(cases(), Path(__file__).parent.parent / "nn/testdata/convnet.safetensors")
