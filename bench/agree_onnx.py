"""Checks that exported models follow PyTorch's losses in lockstep, and that what lockstep writes suits other runtimes.

Run it from the project's root with the Python of the models environment that install.sh makes.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file

import models
import train_models

MODELS = ("resnet", "mobilenet", "encoder", "lstm", "click-small")
STEPS, REPLICAS = 8, 3
LOSS_TOLERANCE = 0.01  # of the fall from the first loss to the last
OUTPUT_TOLERANCE = 1e-4  # of the largest output


def lockstep(folder: Path, command: str, **flags: object) -> dict[str, float]:
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    done = subprocess.run([folder / "lockstep", command, "--json", *words], check=True, capture_output=True)
    return json.loads(done.stdout)


def report(what: str, error: float, tolerance: float) -> bool:
    print(f"{what}: {error:.2g}" + ("" if error <= tolerance else f", past {tolerance}"))
    return error <= tolerance


def suits_onnxruntime(folder: Path, model: Path, data: Path) -> bool:
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model)
    given = dict(np.load(data)) if data.suffix == ".npz" else load_file(data)
    outputs = session.run(None, {value.name: given[value.name] for value in session.get_inputs()})
    lockstep(folder, "run", model=model, data=data, out=folder / "outputs.safetensors")
    ours = load_file(folder / "outputs.safetensors")
    error = 0.0
    for value, theirs in zip(session.get_outputs(), outputs):
        # A file of the tests also holds what the Go code gave.
        for result in (ours[value.name], given.get(value.name, ours[value.name])):
            if result.shape != theirs.shape:
                return report(f"{model.stem} has another shape in onnxruntime", np.inf, OUTPUT_TOLERANCE)
            difference = np.abs(result.astype(float) - theirs).max() / max(np.abs(theirs).max(), 1e-30)
            error = np.maximum(error, difference)
    return report(f"{model.stem} differs from onnxruntime by", error, OUTPUT_TOLERANCE)


def follows_pytorch(folder: Path, name: str) -> bool:
    workload = models.WORKLOADS[name]
    models.write(workload, folder)
    model, fields = models.make(workload)
    first = {key: field[: workload.batch] for key, field in fields.items()}
    np.savez(folder / "first.npz", **{key: field.numpy() for key, field in first.items()})
    theirs = np.array(list(itertools.islice(train_models.losses(model, first, workload.batch), STEPS)))
    flags = {"model": folder / "model.onnx", "data": folder / "first.npz", "out": folder / f"{name}.onnx"}
    settings = {"batch": workload.batch, "replicas": REPLICAS, "optimizer": "adam", "lr": train_models.LEARNING_RATE}
    settings["sparse"] = name.startswith("click")
    ours = [lockstep(folder, "train", steps=step + 1, **flags, **settings)["loss"] for step in range(STEPS)]
    error = np.abs(ours - theirs).max() / (theirs[0] - theirs[-1])
    follows = report(f"{name}'s losses differ from PyTorch's, over their fall, by", error, LOSS_TOLERANCE)
    return suits_onnxruntime(folder, folder / f"{name}.onnx", folder / "first.npz") and follows


def check_all(folder: Path) -> bool:
    subprocess.run(["go", "build", "-o", folder, "./cmd/lockstep"], check=True)
    results = [follows_pytorch(folder, name) for name in MODELS]

    lockstep(folder, "train", model="cnn", steps=20, out=folder / "cnn.onnx")
    np.savez(folder / "images.npz", image=np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8))
    results.append(suits_onnxruntime(folder, folder / "cnn.onnx", folder / "images.npz"))

    written = folder / "written"
    written.mkdir()
    environment = os.environ | {"LOCKSTEP_TEST_WRITTEN": str(written)}
    subprocess.run(["go", "test", "-count=1", "-run", "Export|Save", "./onnx"], check=True, env=environment)
    for model in sorted(written.glob("*.onnx")):
        results.append(suits_onnxruntime(folder, model, model.with_suffix(".safetensors")))
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if check_all(Path(temporary)) else 1)
