"""The GPU benchmark's peer: PyTorch transformers in float16, padded per batch. Prints one line of JSON."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def collated(examples: list[dict[str, Any]], job: dict[str, Any], multiple: int) -> dict[str, torch.Tensor]:
    lengths = torch.tensor([len(example["ids"]) for example in examples])
    width = -(-int(lengths.max()) // multiple) * multiple
    ids = torch.tensor([example["ids"] + [0] * (width - len(example["ids"])) for example in examples])
    mask = torch.arange(width) < lengths[:, None]
    classes = torch.tensor([example["label"] for example in examples])
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(~mask, -100) if job["task"] == "causal_lm" else classes,
    }
    if not job["length"]:  # with no mask, SDPA may take its fastest kernel
        batch["attention_mask"] = mask.long()
    return {name: value.pin_memory() if ON_GPU else value for name, value in batch.items()}


def batches(job: dict[str, Any], variant: str) -> list[dict[str, torch.Tensor]]:
    steps, size = job["steps"], job["batch_size"]
    if variant == "grouped":
        ranked = sorted((example for step in steps for example in step), key=lambda each: -len(each["ids"]))
        steps = [ranked[start : start + size] for start in range(0, len(ranked), size)]
    # A CUDA graph serves one shape, so the compiled variants round their lengths up.
    return [collated(step, job, 1 if variant == "defaults" else 8) for step in steps]


def model_of(folder: Path, job: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder / "peer")
    config.use_cache = False
    if job["task"] == "causal_lm":
        config.attn_pdrop, kind = job["attention_dropout"], transformers.AutoModelForCausalLM
    else:
        config.attention_probs_dropout_prob = job["attention_dropout"]
        config.num_labels = 1 + max(example["label"] for step in job["steps"] for example in step)
        kind = transformers.AutoModelForSequenceClassification
    return kind.from_config(config, attn_implementation="sdpa").to(DEVICE).train()


def main(folder: str, variant: str) -> None:
    job = json.loads(Path(folder, "job.json").read_text())
    transformers.logging.set_verbosity_error()
    model = forward = model_of(Path(folder), job)
    if variant != "defaults":
        torch._dynamo.config.recompile_limit = 64  # beyond it, further shapes would run uncompiled
        forward = torch.compile(model, mode="reduce-overhead", dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=variant != "defaults" or None)
    scaler, work = torch.amp.GradScaler(DEVICE), batches(job, variant)
    for _ in range(4 if ON_GPU else 2):  # a shape is compiled, warmed and recorded at its first three calls
        if ON_GPU:
            torch.cuda.synchronize()
        started = time.perf_counter()
        for batch in work:
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(DEVICE, torch.float16):
                loss = forward(
                    **{name: value.to(DEVICE, non_blocking=True) for name, value in batch.items()}
                ).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        if ON_GPU:
            torch.cuda.synchronize()
        speed = sum(len(batch["input_ids"]) for batch in work) / (time.perf_counter() - started)
    # Over all passes: replaying a CUDA graph allocates nothing, so only its recording shows its memory.
    peak = (
        torch.cuda.max_memory_allocated()
        if ON_GPU
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(json.dumps({"examples_per_second": speed, "peak_bytes": peak, "device": device}))


if __name__ == "__main__":
    main(*sys.argv[1:])
