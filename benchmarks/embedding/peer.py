"""The embedding benchmark's peer: sentence-transformers on the same steps. Prints its pairs a second."""

import json
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

from benchmarks.support.product import json_lines
from trainer.data.batching.order import Order


def main(name: str, file: str, variant: str, batch_size: int, warm_up: int, timed: int) -> None:
    model = SentenceTransformer(name, device="cpu").train()
    kinds = {
        "plain": losses.MultipleNegativesRankingLoss,
        "cached": losses.CachedMultipleNegativesRankingLoss,
    }
    loss = kinds[variant](model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    records = json_lines(Path(file))
    order = Order(len(records), batch_size, seed=0)
    steps = []
    for step in range(1, warm_up + timed + 1):
        # The loss ignores the order within a step, and the cached one then pads its mini-batches less.
        own = sorted(
            (records[place] for place in order.examples(step)),
            key=lambda pair: len(pair["anchor"] + pair["positive"]),
        )
        steps.append([model.preprocess([pair[side] for pair in own]) for side in ("anchor", "positive")])
    for step, features in enumerate(steps):
        if step == warm_up:
            started = time.perf_counter()
        loss(features, None).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(timed * batch_size / (time.perf_counter() - started))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
