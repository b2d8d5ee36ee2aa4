"""The CPU benchmark's peer: PyTorch transformers, padded per batch. Prints one line of JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers


def batches(job: dict[str, Any], grouped: bool) -> list[list[dict[str, Any]]]:
    steps, size = job["steps"], len(job["steps"][0])
    if not grouped:
        return steps
    # As transformers' sampler groups by length: sorted within runs of 50 batches. The timed
    # batches are spread evenly over one such run.
    ranked = sorted(job["pool"], key=lambda example: len(example["ids"]))
    runs = [ranked[start : start + size] for start in range(0, len(ranked), size)]
    timed = len(steps) - job["warm_up"]
    return steps[: job["warm_up"]] + [
        runs[(2 * index + 1) * len(runs) // (2 * timed)] for index in range(timed)
    ]


def main(path: str, variant: str) -> None:
    job = json.loads(Path(path).read_text())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    causal = job["task"] == "causal_lm"
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(job["model"], attn_implementation="sdpa").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=variant != "defaults" or None)
    examples = real = computed = 0
    for step, batch in enumerate(batches(job, variant == "grouped")):
        if step == job["warm_up"]:
            started, examples, real, computed = time.perf_counter(), 0, 0, 0
        rows = [torch.tensor(example["ids"]) for example in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        labels = (
            ids.masked_fill(mask == 0, -100) if causal else torch.tensor([each["label"] for each in batch])
        )
        model(
            input_ids=ids, attention_mask=mask, labels=labels, **{"use_cache": False} if causal else {}
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        examples, real, computed = examples + len(batch), real + int(mask.sum()), computed + mask.numel()
    speed = examples / (time.perf_counter() - started)
    print(json.dumps({"examples_per_second": speed, "real_token_share": real / computed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
