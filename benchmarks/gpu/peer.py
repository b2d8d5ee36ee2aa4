"""The GPU benchmark's peer: PyTorch transformers, padded per batch. Prints one line of JSON."""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.job import read_job

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# A shape is compiled, warmed and recorded as a CUDA graph at its first three calls.
WARM_UP_PASSES = 3 if ON_GPU else 1
Batch = dict[str, torch.Tensor]


def collated(examples: list[dict[str, Any]], task: str, variant: str) -> Batch:
    lengths = torch.tensor([len(example["ids"]) for example in examples])
    multiple = 1 if variant == "eager" else 8  # a CUDA graph serves one shape
    width = -(-int(lengths.max()) // multiple) * multiple
    ids = torch.tensor([example["ids"] + [0] * (width - len(example["ids"])) for example in examples])
    mask = torch.arange(width) < lengths[:, None]
    classes = torch.tensor([example["label"] for example in examples])
    batch = {"input_ids": ids, "labels": ids.masked_fill(~mask, -100) if task == "causal_lm" else classes}
    if variant != "unmasked":
        batch["attention_mask"] = mask.long()
    elif not mask.all():
        raise SystemExit("Padded rows need their mask.")
    return {name: value.pin_memory() if ON_GPU else value for name, value in batch.items()}


def batches(job: dict[str, Any], variant: str) -> list[Batch]:
    steps, size = job["steps"], job["batch_size"]
    if variant == "grouped":
        ranked = sorted((example for step in steps for example in step), key=lambda each: -len(each["ids"]))
        steps = [ranked[start : start + size] for start in range(0, len(ranked), size)]
    return [collated(step, job["task"], variant) for step in steps]


def model_of(folder: Path, job: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder / "peer")
    config.use_cache = False
    kind: Any = transformers.AutoModelForCausalLM
    if job["task"] == "classification":
        config.num_labels = 1 + max(example["label"] for step in job["steps"] for example in step)
        kind = transformers.AutoModelForSequenceClassification
    if job.get("lora_rank"):
        return with_adapters(kind, config, job)
    return kind.from_config(config, attn_implementation="sdpa").to(DEVICE).train()


def with_adapters(kind: Any, config: Any, job: dict[str, Any]) -> Any:
    """PEFT's LoRA on a half-precision base, whose projections bitsandbytes may hold in 4 bits."""
    import peft

    dtype = getattr(torch, job["precision"])
    with torch.device(DEVICE):
        model = kind.from_config(config, attn_implementation="sdpa", dtype=dtype)
    if job["quantization"]:
        settings = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=job["quantization"],
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
        with tempfile.TemporaryDirectory() as folder:  # transformers quantises only what it loads
            model.save_pretrained(folder)
            del model
            model = kind.from_pretrained(folder, quantization_config=settings, dtype=dtype, device_map=DEVICE)
    if job["is_large"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    return peft.get_peft_model(
        model, peft.LoraConfig(r=job["lora_rank"], target_modules="all-linear")
    ).train()


class Peer:
    def __init__(self, folder: Path, variant: str) -> None:
        job = read_job(folder)
        self.batches = batches(job, variant)
        self.model = self.forward = model_of(folder, job)
        if variant != "eager":
            torch._dynamo.config.recompile_limit = 64  # beyond it, further shapes would run uncompiled
            self.forward = torch.compile(self.model, mode="reduce-overhead", dynamic=False)
        self.dtype = getattr(torch, job["precision"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, fused=True)
        self.scaler = torch.amp.GradScaler(DEVICE, enabled=self.dtype == torch.float16)

    def step(self, batch: Batch) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        inputs = {name: value.to(DEVICE, non_blocking=True) for name, value in batch.items()}
        with torch.autocast(DEVICE, self.dtype):
            loss = self.forward(**inputs).loss
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def examples_per_second(self) -> float:
        started = time.perf_counter()
        for batch in self.batches:
            self.step(batch)
        if ON_GPU:
            torch.cuda.synchronize()
        return sum(len(batch["input_ids"]) for batch in self.batches) / (time.perf_counter() - started)


def peak_bytes() -> int:
    """Over all passes: replaying a CUDA graph allocates nothing, so only its recording shows its memory."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variant", choices=["masked", "unmasked", "grouped", "eager"])
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    peer = Peer(options.folder, options.variant)
    if options.compile_only:
        peer.examples_per_second()
        return
    for _ in range(1 if options.variant == "eager" else WARM_UP_PASSES):
        peer.examples_per_second()
    speed = peer.examples_per_second()
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(json.dumps({"examples_per_second": speed, "peak_bytes": peak_bytes(), "device": device}))


if __name__ == "__main__":
    main()
