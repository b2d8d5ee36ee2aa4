"""Times training steps of a model with random weights in transformers. It prints a JSON list of seconds."""

import json
import sys
import time

import torch
import transformers


def main(folder: str, rows: str, length: str, steps: str, experts: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {} if experts == "default" else {"experts_implementation": experts}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    seconds = []
    for _ in range(int(steps)):
        ids = torch.randint(5, 205, (int(rows), int(length)))
        started = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
