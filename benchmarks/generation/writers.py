"""One library's process: it gives its greedy answers in each turn."""

import argparse
import functools
import json
from collections.abc import Callable

from benchmarks.support.turns import serve_turns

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
    parser.add_argument("job", type=json.loads)
    options = parser.parse_args()
    write = WRITERS[options.writer](options.job["model"], options.job["new_tokens"])
    serve_turns(lambda: write(options.job["prompts"]))


if __name__ == "__main__":
    main()
