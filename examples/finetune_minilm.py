"""Fine-tune a multilingual MiniLM as a classifier. This script knows nothing of layerclock.

Usage: layerclock run --costs examples/finetune_minilm.py [--fused] [--freeze-embedding]
docs/guide.md goes through it. It needs `transformers`.
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification

NAME, BATCH, LENGTH = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 8, 32

parser = argparse.ArgumentParser()
parser.add_argument("--freeze-embedding", action="store_true")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()

model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()
if options.freeze_embedding:
    model.get_input_embeddings().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=options.fused)

for _ in range(options.steps):
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    optimizer.zero_grad()
    model(tokens, labels=torch.randint(2, (BATCH,))).loss.backward()
    optimizer.step()
