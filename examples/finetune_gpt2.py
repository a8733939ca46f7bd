"""Fine-tune distilgpt2 with Hugging Face's Trainer. This script knows nothing of layerclock.

Usage: layerclock run examples/finetune_gpt2.py [--slow dataset] [--slow layer] [--slow optimizer]
Each --slow plants half a second in every step. It needs `transformers[torch]`.
"""

import argparse
import inspect
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

NAME, LENGTH, BATCH, ACCUMULATED, PLANTED = "distilbert/distilgpt2", 32, 2, 2, 0.5

parser = argparse.ArgumentParser()
parser.add_argument(
    "--slow", action="append", default=[], choices=["dataset", "layer", "optimizer"]
)
parser.add_argument("--steps", type=int, default=8)
options = parser.parse_args()


class Text(torch.utils.data.Dataset):
    def __init__(self, text):
        tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
        self.rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if "dataset" in options.slow:
            time.sleep(PLANTED / BATCH / ACCUMULATED)
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


class Optimizer(torch.optim.AdamW):
    def step(self, closure=None):
        if "optimizer" in options.slow:
            time.sleep(PLANTED)
        return super().step(closure)


model = AutoModelForCausalLM.from_pretrained(NAME)
if "layer" in options.slow:
    model.transformer.h[3].mlp.act.register_forward_hook(
        lambda *_: time.sleep(PLANTED / ACCUMULATED)
    )

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        save_strategy="no",
        report_to="none",
    )
    optimizer = Optimizer(model.parameters(), lr=5e-5, fused=True)
    text = Text(inspect.getsource(argparse))
    Trainer(model, arguments, train_dataset=text, optimizers=(optimizer, None)).train()
