"""Writes the test data of embedding bags and of sparse optimizers. Run it like fixtures.py."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from layer_cases import Tensors, case, save


def weighted(layer: nn.Module, ids: Tensor, weights: Tensor) -> Tensor:
    return layer(ids, per_sample_weights=weights)


def bags() -> Tensors:
    ids = torch.tensor([[1, 4, 1, 0], [0, 0, 0, 0], [2, 0, 3, 0]])
    tensors = case("weighted", nn.EmbeddingBag(5, 3, mode="sum", padding_idx=0), [ids, torch.rand(3, 4)], weighted)
    for mode in ("sum", "mean"):
        tensors |= case(f"padded/{mode}", nn.EmbeddingBag(5, 3, mode=mode, padding_idx=0), [ids])
        tensors |= case(f"full/{mode}", nn.EmbeddingBag(5, 3, mode=mode), [ids])
    return tensors


def optimizers() -> Tensors:
    """Takes five steps on a table of eight rows, each of which looks up six and so leaves some out and repeats some."""
    first, ids, factors = torch.randn(8, 3), torch.randint(7, (5, 6)), torch.randn(5, 6, 3)
    results = {"first": first, "ids": ids, "factors": factors}
    makers: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
        "sparse sgd": lambda p: torch.optim.SGD(p, 0.1),
        "sparse adam": lambda p: torch.optim.SparseAdam(p, 0.1, eps=0.01),
        "sparse adagrad": lambda p: torch.optim.Adagrad(p, 0.1),
        "dense adagrad": lambda p: torch.optim.Adagrad(p, 0.1, weight_decay=0.3, eps=0.01),
    }
    for name, make in makers.items():
        table = first.clone().requires_grad_()
        optimizer = make([table])
        for step_ids, step_factors in zip(ids, factors):
            optimizer.zero_grad()
            (nn.functional.embedding(step_ids, table, sparse=name.startswith("sparse")) * step_factors).sum().backward()
            optimizer.step()
        results[name] = table
    return results


if __name__ == "__main__":
    torch.manual_seed(0)
    save(bags(), Path("nn/testdata/bags.safetensors"))
    save(optimizers(), Path("train/testdata/sparse.safetensors"))
