"""Writes the test data that PyTorch and NumPy vouch for: layers, losses, optimizers, and files for the readers.

Run it from the project's root with the Python of the torch environment that install.sh makes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from layer_cases import Tensors, save

LayerCase = tuple[str, nn.Module, Tensor, Callable[..., Tensor]]


def channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def attend(layer: nn.Module, x: Tensor, causal: bool) -> Tensor:
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype) if causal else None
    return layer(x, x, x, attn_mask=mask, need_weights=False)[0]


def layer_case(name: str, layer: nn.Module, x: Tensor, apply: Callable[..., Tensor]) -> Tensors:
    """Gives the first state, a training pass with its gradients, the state after it, and then an inference pass."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(0, 0.5)
    case = {f"{name}.{key}": value.clone() for key, value in layer.state_dict().items()}
    x.requires_grad_(x.is_floating_point())
    y = apply(layer, x)
    weights = torch.randn(y.shape)
    (y * weights).sum().backward()
    for buffer in layer.buffers():
        buffer.copy_(buffer.float())  # lockstep keeps its state in float32
    case |= {f"{name}:x": x, f"{name}:y": y, f"{name}:weights": weights, f"{name}:inferred": apply(layer.eval(), x)}
    if x.grad is not None:
        case[f"{name}:x:gradient"] = x.grad
    case |= {f"{name}.{key}:gradient": p.grad for key, p in layer.named_parameters()}
    return case | {f"{name}.{key}:after": value.clone() for key, value in layer.named_buffers()}


def each_layer() -> Iterator[LayerCase]:
    def images() -> Tensor:
        return torch.randn(3, 6, 7, 2)

    def wide() -> Tensor:
        return torch.tensor([[-30.0, -3, -0.3, 0.01], [0.7, 1.5, 4, 30], [1e-3, -1, 2, -0.6]])

    def against_targets(loss: nn.Module, x: Tensor) -> Tensor:
        return loss(x, torch.tensor([0.0, 1, 0.25, 1], dtype=x.dtype).expand(3, 4))

    def cross_entropy(_: nn.Module, x: Tensor) -> Tensor:
        return functional.cross_entropy(x, x.argmin(1), reduction="none")

    call = nn.Module.__call__
    yield "dense", nn.Linear(4, 3), torch.randn(3, 2, 4), call
    yield "conv", nn.Conv2d(2, 5, 3, stride=(2, 1), padding=(1, 2)), images(), channels_last
    yield "max_pool", nn.MaxPool2d(3, stride=2, padding=1), images(), channels_last
    yield "average_pool", nn.AvgPool2d(2, padding=1), images(), channels_last
    yield "flatten", nn.Flatten(), images(), lambda layer, x: layer(x.permute(0, 3, 1, 2))
    yield "embedding", nn.Embedding(5, 3), torch.tensor([[0, 4], [4, 4], [2, 1]]), call
    yield "layer_norm", nn.LayerNorm(4), torch.randn(3, 2, 4), call
    yield "batch_norm", nn.BatchNorm2d(2), 3 + images(), channels_last
    yield "relu", nn.ReLU(), wide(), call
    yield "gelu", nn.GELU(), wide(), call
    yield "tanh", nn.Tanh(), wide(), call
    yield "sigmoid", nn.Sigmoid(), wide(), call
    yield "squared_error", nn.MSELoss(reduction="none"), wide(), against_targets
    yield "binary", nn.BCEWithLogitsLoss(reduction="none"), wide(), against_targets
    yield "cross_entropy", nn.Identity(), wide(), cross_entropy
    for name, causal in {"attention": False, "causal": True}.items():
        layer = nn.MultiheadAttention(6, 2, batch_first=True)
        yield name, layer, torch.randn(3, 4, 6), lambda layer, x: attend(layer, x, causal)


def layers() -> Tensors:
    return {key: value for case in each_layer() for key, value in layer_case(*case).items()}


def extreme_layers() -> Tensors:
    """Runs every layer in float64, on float32 inputs from the ends of their range."""
    regimes: dict[str, Callable[[Tensor], Tensor]] = {
        "largest": lambda x: (x - x.mean()) / (x - x.mean()).abs().max() * 3.4e38,
        "huge": lambda x: x * 1e22,
        "tiny": lambda x: x * 1e-30,
        "constant": lambda x: torch.full_like(x, 11000.1),
        "huge constant": lambda x: torch.full_like(x, -1.1e30),
        "offset": lambda x: x + 1e6,
    }
    # A product of the largest numbers overflows on its way. Attention's scores are squares, whose small differences
    # float32 cannot hold. PyTorch's norms of a constant are not exact even in float64.
    left_out = {name: {"largest"} for name in ("dense", "conv", "squared_error")}
    left_out |= {name: set(regimes) - {"tiny"} for name in ("attention", "causal")}
    left_out |= {name: {"constant", "huge constant"} for name in ("layer_norm", "batch_norm")}
    results: Tensors = {}
    for regime, stretch in regimes.items():
        for name, layer, x, apply in each_layer():
            if x.is_floating_point() and regime not in left_out.get(name, ()):
                results |= layer_case(f"{regime}/{name}", layer.double(), stretch(x).double(), apply)
    return {key: value.float() if value.is_floating_point() else value for key, value in results.items()}


def optimizers() -> Tensors:
    """Takes five steps on two parameters. The second has no gradient in the first and third."""
    first, gradients = torch.randn(2, 4), torch.randn(5, 2, 4)
    results = {"first": first, "gradients": gradients}
    makers: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
        "sgd": lambda p: torch.optim.SGD(p, 0.1),
        "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.05),
        "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.8, nesterov=True),
        "adam": lambda p: torch.optim.Adam(p, 0.1),
        "decaying adam": lambda p: torch.optim.Adam(p, 0.1, betas=(0.0, 0.9), eps=0.01, weight_decay=0.3),
        "adamw": lambda p: torch.optim.AdamW(p, 0.1),
        "clipped": lambda p: torch.optim.SGD(p, 0.1),
    }
    for name, make in makers.items():
        parameters = [row.clone().requires_grad_() for row in first]
        optimizer = make(parameters)
        for step, (a, b) in enumerate(gradients):
            parameters[0].grad, parameters[1].grad = a.clone(), None if step in (0, 2) else b.clone()
            if name == "clipped":
                nn.utils.clip_grad_norm_(parameters, 2.0)
            optimizer.step()
        results[name] = torch.stack(parameters)
    return results


def extreme_optimizers() -> Tensors:
    """Takes five steps from 0, with gradients whose squares are denormal, 0 or nearly too large in float32."""
    scales = torch.tensor([1e-36, 1e-25, 3e-20, 1e-19, 1e-18, 1e-10, 1, 1e19])
    gradients = (1 + torch.rand(5, len(scales))) * scales
    results = {"gradients": gradients}
    makers: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
        "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    }
    for epsilon in (1e-8, 1e-12, 1e-16, 1e-20, 1e-30, 1e-44):
        makers[f"adam {epsilon}"] = partial(torch.optim.Adam, lr=0.1, eps=epsilon)
        makers[f"adamw {epsilon}"] = partial(torch.optim.AdamW, lr=0.1, eps=epsilon)
    for name, make in makers.items():
        parameter = torch.zeros(len(scales), requires_grad=True)
        optimizer = make([parameter])
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimizer.step()
        results[name] = parameter
    return results


def arrays(folder: Path) -> None:
    cube = np.arange(24).reshape(2, 3, 4)
    kinds = {code: cube.astype(code) for code in "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()}
    others = {"big-endian": cube.astype(">f8"), "fortran": np.asfortranarray(cube.astype(">i2"))}
    np.savez(folder / "stored.npz", scalar=np.float32(2.5), empty=np.zeros((0, 3), order="F"))
    np.savez_compressed(folder / "compressed.npz", allow_pickle=False, **kinds, **others)
    for version in (1, 2, 3):
        with open(folder / f"version{version}.npy", "wb") as file:
            np.lib.format.write_array(file, kinds["f4"], (version, 0))
    np.save(folder / "objects.npy", np.array([{}]))
    np.save(folder / "records.npy", np.zeros(2, [("descr", "<f4")]))


if __name__ == "__main__":
    torch.manual_seed(0)
    save(layers(), Path("nn/testdata/pytorch.safetensors"))
    save(optimizers(), Path("train/testdata/pytorch.safetensors"))
    save(extreme_layers(), Path("nn/testdata/extremes.safetensors"))
    save(extreme_optimizers(), Path("train/testdata/extremes.safetensors"))
    Path("dataset/testdata").mkdir(exist_ok=True)
    arrays(Path("dataset/testdata"))
