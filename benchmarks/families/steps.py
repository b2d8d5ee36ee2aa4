"""One library's process: it trains a model with random weights, for one step in each turn."""

import argparse
import time
from pathlib import Path
from typing import Any

from benchmarks.support import synthetic
from benchmarks.support.turns import OURS, Turn, report_turn, serve_turns, wait_for_turn

ROWS = 8
LENGTH = 512
MOST_STEPS = 100


def train_with_trainer(model: str, root: Path) -> None:
    import trainer

    class TakeTurns(trainer.Callback):
        started = time.perf_counter()

        def on_log(self, line: dict[str, Any]) -> None:
            report_turn(Turn(time.perf_counter() - self.started, None))
            wait_for_turn()
            self.started = time.perf_counter()

    settings = synthetic.full_rows(model, "causal_lm", root, ROWS, LENGTH)
    settings |= {
        # No timed step may be an epoch's last, which has fewer rows.
        "Data.train": synthetic.data("causal_lm", root, ROWS * MOST_STEPS, LENGTH + 8, LENGTH + 8),
        "Training.steps": MOST_STEPS,
        "Training.log_every": 1,
        "Run.output_dir": f"{root}/run-{model}",
    }
    wait_for_turn()
    trainer.run(trainer.load_config([], settings), callbacks=[TakeTurns()])


def train_with_transformers(model: str, root: Path, experts: str) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(synthetic.model(model, root))
    options = {} if experts == "default" else {"experts_implementation": experts}
    built = transformers.AutoModelForCausalLM.from_config(config, **options).train()
    optimizer = torch.optim.AdamW(built.parameters(), lr=5e-5, fused=True)

    def step() -> None:
        ids = torch.randint(5, 205, (ROWS, LENGTH))
        built(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(built.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    serve_turns(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="trainer, or how transformers runs its experts")
    parser.add_argument("model")
    parser.add_argument("root", type=Path)
    options = parser.parse_args()
    if options.library == OURS:
        train_with_trainer(options.model, options.root)
    else:
        train_with_transformers(options.model, options.root, options.library)


if __name__ == "__main__":
    main()
