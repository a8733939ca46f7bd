"""The two PyTorch models that are trained, at a large batch and at one bound by launches."""

import warnings
from typing import Any

import torch
from torch import nn
from torch_training import Trainer

from gpu_parts.check import Check

LARGE, LAUNCH_BOUND = "large batch", "launch-bound"


def device_for(check: Check) -> str:
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # each one has a single cycle
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    check.runs_on(f"PyTorch {torch.__version__}", gpu)
    return "cuda" if gpu else "cpu"


def resnet(check: Check, device: str, size: str) -> Trainer:
    import torchvision

    if check.rehearse:
        shape = (4 if size == LARGE else 2, 3, 32, 32)
    else:
        shape = (128 if size == LARGE else 2, 3, 224, 224)
    torch.manual_seed(0)
    with torch.device(device):
        model = torchvision.models.resnet50()
        return Trainer(model, torch.randn(shape), torch.randint(1000, shape[:1]))


class Transformer(nn.Module):
    def __init__(self, blocks: int, width: int, words: int) -> None:
        super().__init__()
        block = nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, activation="gelu", batch_first=True, norm_first=True
        )
        self.embedding = nn.Embedding(words, width)
        self.encoder = nn.TransformerEncoder(block, blocks, enable_nested_tensor=False)
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Any) -> Any:
        return self.head(self.encoder(self.embedding(tokens))).flatten(0, 1)


def transformer(check: Check, device: str, size: str) -> Trainer:
    """The size of BERT-base, with products in TF32."""
    if check.rehearse:
        blocks, width, words, shape = 2, 64, 100, (4, 32) if size == LARGE else (1, 8)
    else:
        blocks, width, words, shape = 12, 768, 8192, (16, 512) if size == LARGE else (1, 32)
    if device == "cuda":
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    with torch.device(device):
        tokens = torch.randint(words, shape)
        return Trainer(Transformer(blocks, width, words), tokens, tokens.flatten())


MODELS = {"ResNet-50": resnet, "transformer": transformer}
