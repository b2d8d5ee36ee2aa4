"""Times one library's greedy answers, after a first call that traces or compiles. It prints them as JSON."""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path

Writer = Callable[[list[str]], list[str]]


def load_trainer(model: str, new_tokens: int) -> Writer:
    import trainer

    lengths = [f"Generation.{limit}_new_tokens={new_tokens}" for limit in ("min", "max")]
    loaded = trainer.load(model, [*lengths, "Data.as_chat=True", "Training.batch_size=32"])
    return lambda prompts: [line["text"] for line in loaded.predict(prompts)]


def load_transformers(model: str, new_tokens: int, compiled: bool = False) -> Writer:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    options: dict[str, object] = {
        "min_new_tokens": new_tokens,
        "max_new_tokens": new_tokens,
        "do_sample": False,
    }
    if compiled:
        options["cache_implementation"] = "static"
        loaded.forward = torch.compile(loaded.forward, dynamic=False)

    def write(prompts: list[str]) -> list[str]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with torch.inference_mode():
            ids = loaded.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return write


WRITERS: dict[str, Callable[[str, int], Writer]] = {
    "trainer": load_trainer,
    "transformers": load_transformers,
    "compiled": functools.partial(load_transformers, compiled=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writer", choices=list(WRITERS))
    parser.add_argument("job", type=Path)
    options = parser.parse_args()
    job = json.loads(options.job.read_text())
    write = WRITERS[options.writer](job["model"], job["new_tokens"])
    seconds = []
    for _ in range(1 + job["calls"]):
        started = time.perf_counter()
        texts = write(job["prompts"])
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"first": seconds[0], "seconds": seconds[1:], "texts": texts}))


if __name__ == "__main__":
    main()
