"""Writes PyTorch's results for the functions of package ops, which nn/ops_test.go reads. Run it like fixtures.py."""

from collections.abc import Callable, Sequence
from math import inf, nan
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from layer_cases import Tensors, case, save

Function = Callable[..., Tensor | Sequence[Tensor]]
Cases = dict[str, tuple[Function, list[Tensor]]]


def rows(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).reshape(3, -1)


def elementwise() -> Cases:
    edges = rows(0, -0.0, 1, -1, 0.5, -2.5, 1e-6, 3, -7, inf, -inf, nan)
    bases = rows(0, 0, 0, 0, -2, -2, -2, 2, 1, 3, inf, 0.5, 1.5, -1, 4)
    exponents = rows(0, 2, -1, 0.5, 3, 0.5, 0, -0.5, nan, 1.7, -2, inf, 1, inf, 0.5)
    dividends, divisors = rows(7, -7, 7, -7, 6, 1, 5, -5, 1), rows(3, 3, -3, -3, -3, 0.1, inf, inf, 0)
    bounded = [rows(0, 1, 2, 3, 4, 2, 0, nan, 1), rows(1, 1, 1, 1, 1, 3, 2, 1, nan), rows(3, 3, 3, 3, 3, 1, 2, 3, 3)]
    return {
        "pow": (torch.pow, [bases, exponents]),
        "rsqrt": (torch.rsqrt, [edges]),
        "log1p": (torch.log1p, [edges]),
        "expm1": (torch.expm1, [edges]),
        "sin and cos": (lambda x: (x.sin(), x.cos()), [rows(0, 1, -4, 355, 24999, -25001, 1e10, 3e38, inf)]),
        "rounding": (lambda x: (x.round(), x.floor(), x.ceil(), x.trunc(), x.sign()), [edges]),
        "clip": (lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp(1, -1)), [edges]),
        "clip between": (torch.clamp, bounded),
        "remainder": (torch.remainder, [dividends, divisors]),
        "fmod": (torch.fmod, [dividends, divisors]),
    }


def rearranging() -> Cases:
    x, indices = torch.randn(3, 2, 4), torch.randint(4, (3, 1, 5))
    distinct = torch.randn(3, 2, 4).argsort()[..., :2]

    def paddings(x: Tensor) -> list[Tensor]:
        modes = ("reflect", "replicate", "circular")
        return [functional.pad(x, (1, 2), value=-1.5), *(functional.pad(x, (3, 1), mode) for mode in modes)]

    return {
        "split and stack": (lambda x: (torch.stack(x.split([2, 2], -1), 1), x.split([1, 3], 2)[1]), [x]),
        "tile and flip": (lambda x: (x[..., 1::2].tile(2, 3), x.flip(1, -1)), [x]),
        "pad": (paddings, [torch.randn(3, 1, 4)]),
        "triangles": (lambda x: (x.triu(1), x.tril(-1)), [x]),
        "gather": (lambda x, i: x.gather(2, i), [x, indices]),
        "scatter": (lambda x, i, y: (x.scatter(-1, i, y), x.scatter(2, i, 7)), [x, distinct, torch.randn(3, 2, 2)]),
        "scatter add": (lambda x, i, y: x.scatter_add(2, i, y), [x, indices, torch.randn(3, 1, 5)]),
        "one hot": (lambda x, i: x * functional.one_hot(i, 4), [x, torch.randint(4, (3, 2))]),
    }


def statistics() -> Cases:
    x, tied = torch.randn(3, 2, 3), rows(1, 0, -0.0, 1, 0, nan, -inf, 2, nan, inf, 3, 3, -1, -1, 3)

    def sorts(x: Tensor) -> list[Tensor]:
        results = [*x.sort(stable=True), *x.sort(stable=True, descending=True), x.argmin(1)]
        return [result.float() for result in results]

    return {
        "prod": (lambda x: x.prod(1), [rows(2, 3, -0.5, 2, 0, 3, 0, 5, 0)]),
        "cumsum": (lambda x: (x.cumsum(1), x.cumsum(-1)), [x]),
        "logsumexp": (lambda x: x.logsumexp(1), [rows(100, 101, -inf, -inf, -inf, -inf, 1, inf, 2)]),
        "variance": (lambda x: (x.var(-1), x.var((1, 2), correction=0)), [x]),
        "variance of one": (lambda x: x.var(1), [rows(1, 2, 3)]),
        "sort": (sorts, [tied]),
        "topk": (lambda x: [result.float() for result in x.topk(2)], [x]),
    }


def resizing() -> Cases:
    def resized(size: tuple[int, int], mode: str, align_corners: bool | None = None) -> Function:
        return lambda x: functional.interpolate(x.movedim(-1, 1), size, None, mode, align_corners).movedim(1, -1)

    x = torch.randn(3, 2, 5, 2)
    return {
        "nearest": (resized((3, 2), "nearest"), [x]),
        # In exact arithmetic, pixel 41 would come from the second.
        "nearest rounding": (resized((1, 82), "nearest"), [torch.randn(3, 1, 2, 1)]),
        "bilinear": (resized((3, 3), "bilinear"), [x]),
        "aligned corners": (resized((1, 7), "bilinear", True), [x]),
    }


def unheld(function: Function) -> Function:
    """Drops the layer, which holds nothing."""
    return lambda _, *inputs: function(*inputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    tensors: Tensors = {}
    for name, (function, inputs) in (elementwise() | rearranging() | statistics() | resizing()).items():
        tensors |= case(name, nn.Identity(), inputs, unheld(function))
    save(tensors, Path("nn/testdata/ops.safetensors"))
