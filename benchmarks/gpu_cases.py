"""What the GPU benchmark runs. Everything is in float16, with random weights on both sides."""

from typing import NamedTuple

from benchmarks.step_check import TOLERANCE

STEPS = 50  # transformers groups by length within this many batches


class Case(NamedTuple):
    model: str  # a hub id where there is a file, otherwise one of synthetic.MODELS
    batch_size: int
    file: str | None = None
    length: int | None = None  # of full rows
    task: str = "classification"
    attention: str = "off"  # Hardware.fused_attention
    aim: float | None = None  # our speed over compiled PyTorch's

    @property
    def attention_dropout(self) -> float:
        return 0.0 if self.attention == "auto" else 0.1

    @property
    def tolerance(self) -> float:
        """cuDNN's dropout masks are not the CPU's, so the figures can only be near."""
        return 0.25 if self.attention == "with_dropout" else TOLERANCE


_FULL_ROWS = {
    "bert-128x128": Case("bert-base", 128, length=128, aim=1.1),
    "bert-32x512": Case("bert-base", 32, length=512, aim=1.1),
    "gpt2-16x1024": Case("gpt2", 16, length=1024, task="causal_lm", aim=1.25),
}
CASES = {
    f"{name}-{size}": Case("google-bert/bert-base-uncased", size, f"{name}/{file}", aim=2)
    for name, file in (("sst2", "train.tsv"), ("banking77", "train.csv"))
    for size in (32, 256)
}
for _name, _case in _FULL_ROWS.items():
    CASES[f"{_name}-plain"] = _case._replace(aim=None)
    CASES[f"{_name}-fused"] = _case._replace(attention="auto")
    CASES[f"{_name}-fused-dropout"] = _case._replace(attention="with_dropout")
USUAL = list(CASES)
# These check the benchmark itself, and a CPU can run them.
CASES["tiny"] = Case("tiny-bert", 8)
CASES["tiny-lm"] = Case("tiny-gpt2", 4, length=32, task="causal_lm")
