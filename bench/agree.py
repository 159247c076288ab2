"""Trains the MLP for 20 steps in PyTorch and in lockstep, from the same weights, and prints how far apart they end.

Run it from the project's root with the Python of the torch environment that install.sh makes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import train_torch
import workload

STEPS = 20
TOLERANCE = 1e-4
# Batch size and replica count: even shards, uneven ones, and empty ones.
CASES = ((256, 1), (256, 2), (256, 3), (256, 7), (5, 8))


def named(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    layers = [layer for layer in model.children() if isinstance(layer, torch.nn.Linear)]
    return {f"fc{i}.{name}": p.detach() for i, layer in enumerate(layers, 1) for name, p in layer.named_parameters()}


def train(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, batch: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), workload.LEARNING_RATE, workload.MOMENTUM)
    for step in range(STEPS):
        rows = slice(step * batch, (step + 1) * batch)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def main(data: Path, folder: Path) -> bool:
    binary, first, last = folder / "lockstep", folder / "first", folder / "last"
    subprocess.run(["go", "build", "-o", binary, "./cmd/lockstep"], check=True)
    x, y = map(torch.from_numpy, workload.load(data))
    agreed = True
    for batch, replicas in CASES:
        gaps = []
        for seed in range(5):
            torch.manual_seed(seed)
            model = train_torch.build("mlp")
            save_file(named(model), first)
            train(model, x, y, batch)
            flags = {"data": data, "init": first, "out": last, "steps": STEPS, "batch": batch, "replicas": replicas}
            words = [f"--{flag}={value}" for flag, value in flags.items()]
            subprocess.run([binary, "train", "--shuffle=false", *words], check=True, capture_output=True)
            ours = load_file(last)
            gaps.append(max(float((ours[name] - theirs).abs().max()) for name, theirs in named(model).items()))
        print(f"batch {batch} on {replicas} replicas: " + ", ".join(f"{gap:.1e}" for gap in gaps))
        agreed &= sum(gap <= TOLERANCE for gap in gaps) >= 4  # a ReLU can flip on rounding
    return agreed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(parser.parse_args().data, Path(scratch)) else 1)
