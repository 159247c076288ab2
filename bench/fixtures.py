"""Writes the test data that PyTorch and NumPy vouch for: layers, losses, optimizers, and files for the readers.

Run it from the project's root with the Python of the torch environment that install.sh makes.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

Tensors = dict[str, Tensor]


def channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def attend(layer: nn.Module, x: Tensor, causal: bool) -> Tensor:
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if causal else None
    return layer(x, x, x, attn_mask=mask, need_weights=False)[0]


def layer_case(name: str, layer: nn.Module, x: Tensor, apply: Callable[..., Tensor] = nn.Module.__call__) -> Tensors:
    """Gives the first state, a training pass with its gradients, the state after it, and then an inference pass."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(0, 0.5)
    case = {f"{name}.{key}": value.clone() for key, value in layer.state_dict().items()}
    x.requires_grad_(x.is_floating_point())
    y = apply(layer, x)
    weights = torch.randn(y.shape)
    (y * weights).sum().backward()
    case |= {f"{name}:x": x, f"{name}:y": y, f"{name}:weights": weights, f"{name}:inferred": apply(layer.eval(), x)}
    if x.grad is not None:
        case[f"{name}:x:gradient"] = x.grad
    case |= {f"{name}.{key}:gradient": p.grad for key, p in layer.named_parameters()}
    return case | {f"{name}.{key}:after": value.clone() for key, value in layer.named_buffers()}


def layers() -> Tensors:
    def images() -> Tensor:
        return torch.randn(3, 6, 7, 2)

    def wide() -> Tensor:
        return torch.tensor([[-30.0, -3, -0.3, 0.01], [0.7, 1.5, 4, 30], [1e-3, -1, 2, -0.6]])

    targets = torch.tensor([0.0, 1, 0.25, 1]).expand(3, 4)
    cases = [
        layer_case("dense", nn.Linear(4, 3), torch.randn(3, 2, 4)),
        layer_case("conv", nn.Conv2d(2, 5, 3, stride=(2, 1), padding=(1, 2)), images(), channels_last),
        layer_case("max_pool", nn.MaxPool2d(3, stride=2, padding=1), images(), channels_last),
        layer_case("average_pool", nn.AvgPool2d(2, padding=1), images(), channels_last),
        layer_case("flatten", nn.Flatten(), images(), lambda layer, x: layer(x.permute(0, 3, 1, 2))),
        layer_case("embedding", nn.Embedding(5, 3), torch.tensor([[0, 4], [4, 4], [2, 1]])),
        layer_case("layer_norm", nn.LayerNorm(4), torch.randn(3, 2, 4)),
        layer_case("batch_norm", nn.BatchNorm2d(2), 3 + images(), channels_last),
        layer_case("relu", nn.ReLU(), wide()),
        layer_case("gelu", nn.GELU(), wide()),
        layer_case("tanh", nn.Tanh(), wide()),
        layer_case("sigmoid", nn.Sigmoid(), wide()),
        layer_case("squared_error", nn.MSELoss(reduction="none"), wide(), lambda loss, x: loss(x, targets)),
        layer_case("binary", nn.BCEWithLogitsLoss(reduction="none"), wide(), lambda loss, x: loss(x, targets)),
        layer_case(
            "cross_entropy",
            nn.Identity(),
            wide(),
            lambda _, x: functional.cross_entropy(x, x.argmin(1), reduction="none"),
        ),
    ]
    for name, causal in {"attention": False, "causal": True}.items():
        layer = nn.MultiheadAttention(6, 2, batch_first=True)
        cases.append(layer_case(name, layer, torch.randn(3, 4, 6), lambda layer, x: attend(layer, x, causal)))
    return {key: value for case in cases for key, value in case.items()}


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


def save(tensors: Tensors, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    save_file({key: value.detach().clone().contiguous() for key, value in tensors.items()}, path)


if __name__ == "__main__":
    torch.manual_seed(0)
    save(layers(), Path("nn/testdata/pytorch.safetensors"))
    save(optimizers(), Path("train/testdata/pytorch.safetensors"))
    Path("dataset/testdata").mkdir(exist_ok=True)
    arrays(Path("dataset/testdata"))
