"""Writes nn/testdata/losses.safetensors. Run it like fixtures.py.

A case's name lists its options. Its outputs are each position's loss, and the batch's mean once for each example.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from layer_cases import Tensors, case, save

CLASSES = 4


class Loss(nn.Module):
    classes: Tensor

    def __init__(self, options: list[str]) -> None:
        super().__init__()
        self.options = options
        self.register_buffer("classes", torch.tensor([0.5, 0.0, 2.0, 1.25]))
        self.head = nn.Linear(CLASSES, CLASSES, bias=False) if "linear" in options else nn.Identity()

    def forward(self, logits: Tensor, targets: Tensor, examples: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.classes if "classes" in self.options else None
        ignored = 2 if "two" in self.options else -100
        smoothing = 0.2 if "smooth" in self.options else 0.0
        logits = self.head(logits)
        rows, labels = logits.flatten(0, 1), targets.flatten(0, 1)

        def reduced(how: str) -> Tensor:
            return functional.cross_entropy(
                rows, labels, weight, ignore_index=ignored, reduction=how, label_smoothing=smoothing
            )

        terms, mean = reduced("none").view(logits.shape[:2]), reduced("mean")
        if "examples" in self.options:
            # Whole numbers as weights stand for repeating the examples, whose mean PyTorch defines.
            terms = terms * examples[:, None]
            rows, labels = (x.repeat_interleave(examples, 0).flatten(0, 1) for x in (logits, targets))
            mean = reduced("mean")
        return terms, mean.expand(3)


def loss_case(name: str) -> Tensors:
    options = name.split("_")
    targets = torch.tensor([[0, 1, -100], [3, 2, 2], [-100, -100, -100]])
    if "two" in options:
        targets = targets.clamp(min=0).flip(0)
    if "soft" in options:
        targets = torch.randn(3, 3, CLASSES).softmax(-1) * torch.tensor([1, 1, 0, 1])
    return case(name, Loss(options), [2 * torch.randn(3, 3, CLASSES), targets, torch.tensor([3, 2, 0])])


if __name__ == "__main__":
    torch.manual_seed(0)
    names = ["labels", "labels_two", "labels_classes", "labels_smooth", "labels_classes_smooth_two"]
    names += ["labels_examples", "labels_classes_smooth_examples"]
    names += ["linear", "linear_smooth", "linear_classes_smooth_examples"]
    names += ["soft", "soft_classes_smooth", "soft_classes_examples"]
    save(
        {key: value for name in names for key, value in loss_case(name).items()}, Path("nn/testdata/losses.safetensors")
    )
