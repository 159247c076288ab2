"""onnxruntime on two cores, running a model on each example of a data set by itself.

infer_onnxruntime.py MODEL.onnx DATA.npz
"""

import json
import sys
import time

import numpy as np
import onnxruntime

CORES = 2


def examples_per_second(model: str, data: str) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(model, options)
    with np.load(data) as arrays:
        inputs = {value.name: arrays[value.name] for value in session.get_inputs()}
    count = len(next(iter(inputs.values())))
    start = time.perf_counter()
    for row in range(count):
        session.run(None, {name: array[row : row + 1] for name, array in inputs.items()})
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    print(json.dumps({"peer": "onnxruntime", "per_second": examples_per_second(sys.argv[1], sys.argv[2])}))
