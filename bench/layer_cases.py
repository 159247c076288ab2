"""What the fixtures of each family of layers share. nn/reference_test.go reads the files."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

Tensors = dict[str, Tensor]
Apply = Callable[..., Tensor | Sequence[Tensor]]


def case(name: str, layer: nn.Module, inputs: Sequence[Tensor], apply: Apply = nn.Module.__call__) -> Tensors:
    """Gives the first state, one training pass with its gradients, and the state after it.

    Every input and output has 3 examples along axis 0, so shards are uneven on 2 replicas and one is empty on 4.
    apply takes the layer and then the inputs.
    """
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(0, 0.5)
    tensors = {f"{name}.{key}": value.clone() for key, value in layer.state_dict().items()}
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    results = apply(layer, *inputs)
    target = torch.zeros(())
    for i, y in enumerate([results] if isinstance(results, Tensor) else results):
        weights = torch.randn(y.shape)
        target = target + (y * weights).sum()
        tensors |= {f"{name}:out{i}": y, f"{name}:weights{i}": weights}
    target.backward()
    tensors |= {f"{name}:in{i}": x for i, x in enumerate(inputs)}
    tensors |= {f"{name}:in{i}:gradient": x.grad for i, x in enumerate(inputs) if x.grad is not None}
    tensors |= {f"{name}.{key}:gradient": p.grad for key, p in layer.named_parameters() if p.grad is not None}
    return tensors | {f"{name}.{key}:after": value for key, value in layer.named_buffers()}


def save(tensors: Tensors, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    save_file({key: value.detach().clone().contiguous() for key, value in tensors.items()}, path)
