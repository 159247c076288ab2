"""Loads one CSV file of a million rows with lockstep and with pandas, in turn on one core, and prints their times.

Run it from the project's root with the Python of the environment "tables" that install.sh makes. lockstep's time
includes learning vocabularies and scales, and encoding. That of pandas is read_csv alone.
"""

import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROWS = 1_000_000
ROUNDS = 5


def write(path: Path) -> None:
    random = np.random.default_rng(1)
    columns = {
        "price": random.uniform(0, 500, ROWS).round(2),
        "score": random.normal(size=ROWS).round(6),
        "weight": random.uniform(0, 90, ROWS).round(3),
        "ratio": random.random(ROWS),
        "age": random.integers(90, size=ROWS),
        "visits": random.integers(5000, size=ROWS),
        "user": random.integers(10**7, size=ROWS),
        "city": random.choice([f"city{i}" for i in range(1000)], ROWS),
        "device": random.choice([f"device{i}" for i in range(5)], ROWS),
        "label": random.integers(2, size=ROWS),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def ours(program: Path, path: Path) -> float:
    command = [str(program), "-test.run=^$", "-test.bench=Load", "-test.benchtime=1x", f"-csv={path}"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"(\d+) ns/op", output)[0]) / 1e9


def theirs(path: Path) -> float:
    start = time.perf_counter()
    pd.read_csv(path)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        program, path = Path(folder, "tabular.test"), Path(folder, "orders.csv")
        subprocess.run(["go", "test", "-c", "-o", program, "./dataset/tabular"], check=True)
        write(path)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        rounds = [(ours(program, path), theirs(path)) for _ in range(ROUNDS)]
    lockstep, pandas = (statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    print(f"lockstep {lockstep:.3f} s, pandas {pd.__version__} {pandas:.3f} s: {pandas / lockstep:.2f} times as fast")


if __name__ == "__main__":
    main()
