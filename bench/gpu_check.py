"""Checks lockstep on this machine's first GPU, and times it beside PyTorch. gpu_bundle.sh builds the folder for it.

The exit status is 1 if a check fails. A speed that falls short of its aim is only reported.
"""

import argparse
import copy
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from gpu_llama import Llama, Size, write

HERE = Path(__file__).resolve().parent
LEARNING_RATE = 1e-4
WARMUP_STEPS = 3
LOSS_TOLERANCE = 0.01
LLAMAS = {
    "llama": Size(8, 256, 8192, 256, 704, 4, 8, 2),
    "llama-135m": Size(2, 128, 49152, 576, 1536, 30, 9, 3),
    "llama-135m in batches that fill a GPU": Size(8, 512, 49152, 576, 1536, 30, 9, 3),
}
TINY = Size(4, 32, 256, 64, 96, 2, 4, 2)


class CheckError(Exception):
    pass


@dataclass(frozen=True)
class Products:
    """Whose products lockstep uses. PyTorch gets the same precision."""

    name: str
    aim: float | None  # as a ratio to PyTorch's speed

    def flags(self) -> list[str]:
        return [] if self.name == "own" else ["--cublas", self.name]

    def choose_in_torch(self) -> None:
        torch.set_float32_matmul_precision("high" if self.name == "tf32" else "highest")


PRODUCTS = [Products("own", 0.7), Products("float32", 1.0), Products("tf32", None)]


def run(program: str, *args: object) -> str:
    done = subprocess.run([HERE / program, *map(str, args)], capture_output=True, text=True)
    if done.returncode != 0:
        raise CheckError(f"{program} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def use_libraries_of_torch() -> None:
    """PyTorch's wheels and conda packages bring NVRTC and cuBLAS, but off the loader's path."""
    major = (torch.version.cuda or "").split(".")[0]
    folders = [Path(sys.prefix, "lib"), *Path(torch.__file__).parents[1].glob("nvidia/*/lib")]
    for variable, name in {"LOCKSTEP_NVRTC": "libnvrtc", "LOCKSTEP_CUBLAS": "libcublas"}.items():
        for library in (folder / f"{name}.so.{major}" for folder in folders):
            if library.exists():
                os.environ.setdefault(variable, str(library))


@contextmanager
def llama_folder(size: Size) -> Iterator[tuple[Llama, torch.Tensor, list[object]]]:
    """Gives a model, the one batch that it trains on, and the arguments with which our example does that."""
    torch.manual_seed(0)
    model, tokens = Llama(size), torch.randint(size.vocabulary, (size.batch, size.length + 1))
    with tempfile.TemporaryDirectory() as folder:
        write(model, tokens, Path(folder))
        data = ["--data", Path(folder, "tokens.npy"), "--batch", size.batch]
        yield model, tokens, ["train", "--model", folder, *data, "--lr", LEARNING_RATE]


def compare(what: str, device: str, hash_on: Callable[[str], str]) -> None:
    got, want = hash_on(device), hash_on("cpu")
    if got != want:
        raise CheckError(f"{what} ends on {got}, and on the CPU on {want}")
    print(f"{what}: {got[:16]}, as on the CPU")


def report(what: str, products: Products, ours: float, peers: dict[str, float], unit: str) -> None:
    aim = f" (the aim is {products.aim}x)" if products.aim else ""
    ratios = "; ".join(f"{ours / speed:.2f}x {peer}'s {speed:,.0f}" for peer, speed in peers.items())
    print(f"{what}, {products.name} products: {ours:,.0f} {unit}; {ratios}{aim}")


def our_steps(args: list[object]) -> tuple[list[float], list[float]]:
    """Returns when each step ended, and its loss."""
    ends, losses, log = [], [], ""
    command = [str(word) for word in (HERE / "llama", *args)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as llama:
        for line in llama.stderr or ():
            log += line
            if line.startswith("step "):
                ends.append(time.perf_counter())
                losses.append(float(line.split()[-1]))
    if llama.returncode != 0:
        raise CheckError(log)
    return ends, losses


def torch_steps(model: Llama, tokens: torch.Tensor, device: str, steps: int) -> tuple[list[float], list[float]]:
    adam, ends, losses = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True), [], []
    for _ in range(steps):
        loss = model(tokens.to(device))
        loss.backward()
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    return ends, losses


def tokens_per_second(size: Size, ends: list[float]) -> float:
    steady = ends[WARMUP_STEPS:]
    return size.batch * size.length / statistics.median(after - before for before, after in zip(steady, steady[1:]))


@dataclass(frozen=True)
class Checks:
    device: str
    small: bool
    compiled: bool
    torch_device = "cuda" if torch.cuda.is_available() else "cpu"

    def products(self) -> list[Products]:
        return PRODUCTS if self.device == "cuda" else PRODUCTS[:1]

    def conformance(self) -> None:
        """The device's contract, the bits of every op, collectives, memory and failures."""
        print(run("gpu.test", "-test.timeout=1h").strip())

    def hashes(self) -> None:
        for model, replicas in (("mlp", 1), ("mlp", 3), ("cnn", 1), ("cnn", 3)):
            flags = ["--json", "--model", model, "--replicas", replicas, "--steps", 5 if self.small else 100]
            compare(
                f"{model} on {replicas}",
                self.device,
                lambda device: json.loads(run("lockstep", "train", *flags, "--device", device))["weights_sha256"],
            )
        with llama_folder(TINY if self.small else LLAMAS["llama"]) as (_, _, job), tempfile.TemporaryDirectory() as out:

            def trained(device: str) -> str:
                run("llama", *job, "--steps", 5, "--replicas", 2, "--device", device, "--out", out)
                return hashlib.sha256(Path(out, "model.safetensors").read_bytes()).hexdigest()

            compare("llama on 2", self.device, trained)

    def product(self) -> None:
        side, times = 512 if self.small else 4096, 30
        x = torch.randn(side, side, device=self.torch_device)

        def seconds() -> float:
            start = time.perf_counter()
            for _ in range(times):
                y = x @ x
            y[0, 0].item()  # which waits for them
            return time.perf_counter() - start

        for products in self.products():
            out = run(
                "gpu.test", "-test.run=^$", f"-test.bench=Product/{products.name}/{side}", f"-test.benchtime={times}x"
            )
            products.choose_in_torch()
            seconds()
            peer = {"PyTorch": 2e-9 * side**3 * times / seconds()}
            report(f"a product of {side}", products, float(re.findall(r"(\S+) GFLOP/s", out)[0]), peer, "GFLOP/s")

    def llama(self) -> None:
        for name, size in ({"a tiny llama": TINY} if self.small else LLAMAS).items():
            with llama_folder(size) as (model, tokens, job):
                for products in self.products():
                    self.time_llama(name, model, tokens, job, products)

    def time_llama(self, name: str, model: Llama, tokens: torch.Tensor, job: list[object], products: Products) -> None:
        steps, peers = WARMUP_STEPS + 12, {}
        ends, losses = our_steps([*job, "--steps", steps, "--device", self.device, *products.flags()])
        products.choose_in_torch()
        for peer in ["PyTorch", "compiled PyTorch"] if self.compiled else ["PyTorch"]:
            theirs = copy.deepcopy(model).to(self.torch_device)
            if peer != "PyTorch":
                theirs.compile()
            their_ends, their_losses = torch_steps(theirs, tokens, self.torch_device, steps)
            if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(losses, their_losses)):
                raise CheckError(f"{name} has the losses {losses}, and in {peer} {their_losses}")
            peers[peer] = tokens_per_second(model.size, their_ends)
            del theirs
            torch.cuda.empty_cache()
        report(name, products, tokens_per_second(model.size, ends), peers, "tokens/s")


def main() -> int:
    parts = ("conformance", "hashes", "product", "llama")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "opencl"), default="cuda")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too, which needs a C compiler")
    parser.add_argument("--small", action="store_true", help="use sizes that OpenCL on a CPU gets through")
    args = parser.parse_args()

    use_libraries_of_torch()
    os.environ |= {"LOCKSTEP_TEST_GPU": args.device, "LOCKSTEP_TEST_ALL": "1"}  # so that no test skips for want of it
    checks, failed = Checks(args.device, args.small, args.compile), []
    print(run("lockstep", "devices") + f"PyTorch {torch.__version__} computes on {checks.torch_device}")
    for part in args.only:
        print(f"\n== {part}", flush=True)
        try:
            getattr(checks, part)()
        except CheckError as error:
            print(error)
            failed.append(part)
    print("\nfailed: " + ", ".join(failed) if failed else "\nall checks passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
