"""Prints, as JSON, the scalars that each of TensorBoard's readers finds in each run under a folder."""

# TensorBoard has an environment of its own.
# mypy: disable-error-code="import-not-found, import-untyped"

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import tensorboard_data_server
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, event_multiplexer, plugin_event_multiplexer
from tensorboard.data import grpc_provider, provider

# The steps and values of each curve, by its run and tag.
Curves = dict[str, list[dict[str, float]]]


def legacy(folder: str) -> Curves:
    runs = event_multiplexer.EventMultiplexer().AddRunsFromDirectory(folder).Reload()
    return {
        f"{run}/{tag}": [{"Step": point.step, "Value": point.value} for point in runs.Scalars(run, tag)]
        for run, tags in runs.Runs().items()
        for tag in tags["scalars"]
    }


def served(source: provider.DataProvider) -> Curves:
    runs = source.read_scalars(context.RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000)
    return {
        f"{run}/{tag}": [{"Step": point.step, "Value": point.value} for point in points]
        for run, tags in runs.items()
        for tag, points in tags.items()
    }


def plugin(folder: str) -> Curves:
    runs = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance={"scalars": 1000})
    runs.AddRunsFromDirectory(folder).Reload()
    return served(data_provider.MultiplexerDataProvider(runs, folder))


def rust(folder: str) -> Curves:
    with tempfile.TemporaryDirectory() as temporary:
        port = Path(temporary, "port")
        flags = [f"--logdir={folder}", "--reload=once", "--port=0", f"--port-file={port}", "--die-after-stdin", "-v"]
        command = [tensorboard_data_server.server_binary(), *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
            if not any("Finished load cycle" in line for line in server.stderr or []):
                sys.exit("the data server has ended before it loaded the folder")
            address = f"localhost:{port.read_text().strip()}"
            with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
                return served(grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel)))


if __name__ == "__main__":
    found = {reader.__name__: reader(sys.argv[1]) for reader in (legacy, plugin, rust)}
    json.dump(
        {name: {k: v for k, v in curves.items() if v} for name, curves in found.items()}, sys.stdout, allow_nan=False
    )
