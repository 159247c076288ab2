"""Writes nn/testdata/recurrent.safetensors. Run it like fixtures.py."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from layer_cases import Tensors, case, save

POSITIONS = 4


def whole(layer: nn.Module, x: Tensor) -> Tensor:
    output: Tensor = layer(x)[0]
    return output


def padded(layer: nn.Module, x: Tensor, mask: Tensor, *states: Tensor) -> list[Tensor]:
    """Takes lengths or a mask. States are [examples, hidden]: for each cell its h, and then any c."""
    is_lstm = isinstance(layer, nn.LSTM)
    first = (torch.stack(states[::2]), torch.stack(states[1::2])) if is_lstm else torch.stack(states)
    lengths = mask if mask.dim() == 1 else mask.sum(1)
    y, last = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False), first)
    output, _ = pad_packed_sequence(y, batch_first=True, total_length=POSITIONS)
    return [output, *([state for pair in zip(*last, strict=True) for state in pair] if is_lstm else last)]


def cases(name: str, kind: type[nn.LSTM] | type[nn.GRU], states: int, mask: Tensor) -> Tensors:
    x = torch.randn(3, POSITIONS, 2)
    deep = kind(2, 3, num_layers=2, bidirectional=True, batch_first=True)
    return (
        case(f"{name}_plain", kind(2, 3, batch_first=True), [x], whole)
        | case(f"{name}_without_bias", kind(2, 3, num_layers=2, bias=False, batch_first=True), [x], whole)
        | case(f"{name}_padded", deep, [x, mask, *torch.randn(4 * states, 3, 3)], padded)
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    counts = torch.tensor([2, POSITIONS, 1])
    tensors = cases("lstm", nn.LSTM, 2, counts) | cases("gru", nn.GRU, 1, torch.arange(POSITIONS) < counts[:, None])
    save(tensors, Path("nn/testdata/recurrent.safetensors"))
