"""What the GPU benchmark runs. Both sides have random weights and dropout of 0.1."""

from dataclasses import dataclass, replace

KERNELS = ("attention", "norm", "activation", "loss")  # named here, as a replay's host lacks the product


@dataclass(frozen=True)
class Case:
    model: str  # a hub id where there is a file, otherwise one of synthetic.MODELS
    batch_size: int
    file: str | None = None
    length: int | None = None  # of full rows
    task: str = "classification"
    precision: str = "float16"
    without: tuple[str, ...] = ()  # kernels that are left to the plain path
    aim: float | None = None  # our speed over the fastest peer's
    lora_rank: int | None = None
    quantization: str | None = None
    is_large: bool = False  # It then recomputes its activations, and is too slow to check against a CPU.

    @property
    def steps(self) -> int:
        """transformers groups by length within 50 batches. Full rows are all alike, so fewer will do."""
        if self.is_large:
            return 4
        return 20 if self.length else 50

    @property
    def peers(self) -> tuple[str, ...]:
        """Padded texts need their mask, and full rows have one length."""
        if self.lora_rank:
            return ("eager",)
        return ("masked", "unmasked") if self.length else ("masked", "grouped")


_BERT = "google-bert/bert-base-uncased"
CASES = {
    "bert-128x128": Case("bert-base", 128, length=128, aim=1.4),
    "bert-32x512": Case("bert-base", 32, length=512, aim=1.4),
    "gpt2-16x1024": Case("gpt2", 16, length=1024, task="causal_lm", aim=1.4),
    "llama-16x1024": Case("llama-small", 16, length=1024, task="causal_lm", precision="bfloat16", aim=1.4),
    "sst2-32": Case(_BERT, 32, "sst2/train.tsv", aim=1.3),
    "sst2-256": Case(_BERT, 256, "sst2/train.tsv", aim=1.3),
}
USUAL = list(CASES)

CASES |= {f"banking77-{size}": Case(_BERT, size, "banking77/train.csv") for size in (32, 256)}
# These show whether each kernel beats what XLA makes of the plain maths.
CASES |= {f"{name}-plain": replace(CASES[name], without=KERNELS, aim=None) for name in USUAL}
CASES |= {
    f"{name}-without-{kernel}": replace(CASES[name], without=(kernel,), aim=None)
    for name in ("bert-32x512", "gpt2-16x1024", "llama-16x1024")
    for kernel in KERNELS
    if kernel != "loss" or CASES[name].task == "causal_lm"
}
_LORA = Case("llama-1b", 4, length=2048, task="causal_lm", precision="bfloat16", lora_rank=16, is_large=True)
_QLORA = replace(_LORA, quantization="nf4")
CASES |= {
    "qlora-small": replace(_QLORA, model="llama-small", batch_size=2, length=512, is_large=False),
    "lora-1b": _LORA,
    "qlora-1b": _QLORA,
    "qlora-8b": replace(_QLORA, model="llama3-8b", batch_size=1),
    "qlora-8b-long": replace(_QLORA, model="llama3-8b", batch_size=1, length=16384),
}
# These check the benchmark itself, and a CPU can run them.
CASES["tiny"] = Case("tiny-bert", 8, without=KERNELS)
CASES["tiny-lm"] = Case("tiny-llama", 4, length=32, task="causal_lm", precision="bfloat16", without=KERNELS)
