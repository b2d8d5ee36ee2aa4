"""Puts each task's bfloat16 step, and its evaluation, through the real TPU compiler. Needs no TPU.

python -m benchmarks.tpu_compile --jax-python PYTHON_WITH_JAX_TPU
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.replay.export import export
from benchmarks.support import synthetic
from benchmarks.support.sessions import bindings, open_session

CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "classification": ("classification", "tiny-bert", {}),
    "tagging": ("tagging", "tiny-bert", {"Model.recompute": True}),
    "question_answering": ("question_answering", "tiny-bert", {"Optimizer.name": "adafactor"}),
    "masked_lm": ("masked_lm", "tiny-albert", {"MaskedLM.sentence_objective": "sentence_order"}),
    "causal_lm": ("causal_lm", "tiny-gpt2", {}),
    "causal_lm_lora": ("causal_lm", "tiny-llama", {"Model.lora_rank": 4}),
    "seq2seq": ("seq2seq", "tiny-t5", {"Generation.beams": 2, "Generation.no_repeat_ngram_size": 2}),
    "seq2seq_sampling": ("seq2seq", "tiny-t5", {"Generation.temperature": 0.8, "Generation.top_p": 0.9}),
}


def settings_of(task: str, model: str, root: Path) -> dict[str, Any]:
    data = synthetic.data(task, root, 64, 3, 20)
    return {
        "Run.task": task,
        "Model.name": synthetic.model(model, root),
        "Model.random_weights": True,
        "Data.train": data,
        "Data.eval": data,
        "Data.max_length": 32,
        "Training.batch_size": 8,
        "Generation.max_new_tokens": 8,
        "Hardware.precision": "bfloat16",
        "Hardware.xla": True,
        "Hardware.static_shapes": True,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-python", required=True, help="a Python that has jax[tpu]")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name in options.cases:
            task, model, more = CASES[name]
            export(open_session(bindings(settings_of(task, model, root) | more)), root / name)
        command = [options.jax_python, "-m", "benchmarks.replay.compile", "tpu"]
        sys.exit(subprocess.call([*command, *(str(root / name) for name in options.cases)]))


if __name__ == "__main__":
    main()
