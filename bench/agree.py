"""Trains a model for 20 steps in PyTorch and in lockstep, from the same weights, and prints how far apart they end.

With --weights, it loads a file of `lockstep train --out` into PyTorch, and checks that both predict the same classes.

Run it from the project's root with the Python of the torch environment that install.sh makes.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import train_torch
import workload

STEPS = 20
TOLERANCE = 1e-4
# Batch size and replica count: even shards, uneven ones, and empty ones.
CASES = ((256, 1), (256, 2), (256, 3), (256, 7), (5, 8))


def named(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}{i}.{name}": parameter.detach()
        for prefix, kind in {"conv": torch.nn.Conv2d, "fc": torch.nn.Linear}.items()
        for i, layer in enumerate((layer for layer in model.children() if isinstance(layer, kind)), 1)
        for name, parameter in layer.named_parameters()
    }


def train(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, batch: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), workload.LEARNING_RATE, workload.MOMENTUM)
    for step in range(STEPS):
        rows = slice(step * batch, (step + 1) * batch)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def lockstep(folder: Path, **flags: object) -> dict[str, float]:
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    done = subprocess.run([folder / "lockstep", "train", "--json", *words], check=True, capture_output=True)
    return json.loads(done.stdout)


def trains_alike(name: str, data: Path, folder: Path) -> bool:
    first, last = folder / "first", folder / "last"
    x, y = map(torch.from_numpy, workload.load(data))
    agreed = True
    for batch, replicas in CASES:
        gaps = []
        for seed in range(5):
            torch.manual_seed(seed)
            model = train_torch.build(name)
            save_file({key: value.contiguous() for key, value in named(model).items()}, first)
            train(model, x, y, batch)
            sizes = {"steps": STEPS, "batch": batch, "replicas": replicas}
            lockstep(folder, model=name, data=data, init=first, out=last, shuffle="false", **sizes)
            ours = load_file(last)
            gaps.append(max(float((ours[key] - theirs).abs().max()) for key, theirs in named(model).items()))
        print(f"batch {batch} on {replicas} replicas: " + ", ".join(f"{gap:.1e}" for gap in gaps))
        agreed &= sum(gap <= TOLERANCE for gap in gaps) >= 4  # a ReLU can flip on rounding
    return agreed


def predicts_alike(name: str, weights: Path, data: Path, folder: Path) -> bool:
    """Labels the test images with PyTorch's predictions, so that lockstep's accuracy is the share that agree."""
    model, saved = train_torch.build(name), load_file(weights)
    for key, parameter in named(model).items():
        parameter.copy_(saved.pop(key))
    images = gzip.decompress((data / "t10k-images-idx3-ubyte.gz").read_bytes())
    with torch.no_grad():
        x = torch.from_numpy(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784).astype(np.float32) / 255)
        labels = b"\0\0\x08\x01" + images[4:8] + bytes(model(x).argmax(1).tolist())
    for prefix in ("train", "t10k"):
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(labels)
    share = lockstep(folder, model=name, data=folder, init=weights, steps=0)["test_accuracy"]
    print(f"{share * len(x):.0f} of {len(x)} predictions agree")
    return share == 1 and not saved


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("mlp", "cnn"), default="mlp")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["go", "build", "-o", Path(scratch) / "lockstep", "./cmd/lockstep"], check=True)
        if args.weights:
            sys.exit(not predicts_alike(args.model, args.weights, args.data, Path(scratch)))
        sys.exit(not trains_alike(args.model, args.data, Path(scratch)))
