"""Our figures beside PyTorch's on real checkpoints: python -m benchmarks.agreement DATA_FOLDER

--rows limits each data set to rows spread evenly over it; 0 takes them all.
"""

import argparse
import functools
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import trainer
from benchmarks.agreement import peer
from benchmarks.support.product import json_lines
from trainer.config import Data
from trainer.data import readers
from trainer.runtime.environment import prepare

Result = tuple[str, bool]
PROMPTS = [
    "The old lighthouse keeper",
    "In 1905, a clerk in a patent office wrote a paper about",
    "Why do cats purr?",
]
ARTICLE = (
    "The town council voted on Tuesday to replace the wooden footbridge over the river, which has "
    "been closed "
    "since floods damaged two of its piers in March. The new steel bridge will cost 2.4 million "
    "pounds and is "
    "due to open next autumn. Shopkeepers on the east bank say that trade has fallen by a third since the "
    "closure, because customers now face a two-mile detour. A free shuttle bus will run until the "
    "work is done."
)


def spread_over(rows: Sequence[Any], count: int) -> list[Any]:
    return (
        list(rows)
        if not count or count >= len(rows)
        else [rows[i * len(rows) // count] for i in range(count)]
    )


def ours(mode: str, task: str, model: str, rows: list[dict] | str, **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.txt" if isinstance(rows, str) else "rows.jsonl")
        path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        settings |= {
            "Run_task": task,
            "Model_name": model,
            f"Data_{mode}": str(path),
            "Run_output_dir": folder,
        }
        config = trainer.load_config(
            [], [f"{name.replace('_', '.', 1)}={value!r}" for name, value in settings.items()]
        )
        result = trainer.run(config, mode)
        return result if mode == "eval" else json_lines(Path(folder, "predictions.jsonl"))


def sst2(data: Path, _: int) -> Result:
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = [row.values for row in readers.open_table(str(data / "sst2/dev.tsv"), Data()).rows()]
    scores = ours("eval", "classification", model, [{"text": text, "label": label} for text, label in rows])
    right = round(scores["accuracy"] * scores["examples"])
    theirs = sum(
        int(label) == best
        for (_, label), best in zip(rows, peer.classes(model, [row[0] for row in rows]), strict=True)
    )
    return f"right of {len(rows)}: {right} | {theirs}", right == theirs


def xquad(data: Path, count: int) -> Result:
    model = "distilbert/distilbert-base-cased-distilled-squad"
    questions = spread_over(list(readers.read_questions(str(data / "squad/xquad.en.json"), Data())), count)
    rows = [
        each._asdict()
        | {"answers": [{"text": text, "answer_start": start} for text, start in each.answers or ()]}
        for each in questions
    ]
    scores, (exact, f1) = ours("eval", "question_answering", model, rows), peer.squad_scores(model, questions)
    line = (
        f"{len(rows)} questions, exact match {scores['exact_match']:.4f} | {exact:.4f}, F1 "
        f"{scores['f1']:.4f} | {f1:.4f}"
    )
    return line, bool(np.allclose([scores["exact_match"], scores["f1"]], [exact, f1], atol=1e-6))


def wikitext(data: Path, count: int) -> Result:
    model, lines = (
        "distilbert/distilgpt2",
        (data / "wikitext2/wiki.valid.raw").read_text().splitlines(keepends=True),
    )
    lines = lines[: count or None]
    scores, theirs = ours("eval", "causal_lm", model, "".join(lines)), peer.perplexity(model, lines)
    line = (
        f"first {len(lines)} lines, {scores['examples']} blocks, perplexity {scores['perplexity']:.3f} | "
        f"{theirs:.3f}"
    )
    return line, abs(scores["perplexity"] / theirs - 1) < 1e-4


def wnut(data: Path, count: int) -> Result:
    model, path = "dslim/bert-base-NER", str(data / "wnut17/emerging.dev.conll")
    sentences = [each.words for each in spread_over(list(readers.read_tagged(path, Data())), count)]
    predictions = ours("predict", "tagging", model, [{"tokens": words} for words in sentences])
    pairs = [
        (line["tags"][word], tag)
        for line, tags in zip(predictions, peer.tags(model, sentences), strict=True)
        for word, tag in tags.items()
    ]
    equal, named = (
        sum(a == b for a, b in pairs),
        [sum(pair[side] != "O" for pair in pairs) for side in (0, 1)],
    )
    line = (
        f"{len(sentences)} sentences, words in entities {named[0]} | {named[1]}, {equal} of "
        f"{len(pairs)} tags equal"
    )
    return line, equal == len(pairs)


def masked(model: str, *_: Any, copies: int = 1) -> Result:
    import tensorflow as tf

    from trainer.config import Hardware
    from trainer.jobs.job import Job
    from trainer.jobs.placement import load_whole
    from trainer.runtime.devices import connect
    from trainer.serving.batches import unpacked_batch

    job = Job(trainer.load_config([], [f"Model.name={model!r}", "Run.task='masked_lm'"]), None)
    network = load_whole(job, connect(Hardware(cpu_replicas=1)))[0]
    tokenizer = job.source.tokenizer
    ids = tokenizer(copies * ARTICLE.replace("river", tokenizer.mask_token))["input_ids"]
    logits = job.task.serve(
        network, unpacked_batch(tf.constant([ids]), tf.ones([1, len(ids)], tf.int32), None)
    )["logits"]
    theirs = peer.masked_logits(model, ids)
    difference = np.abs(logits[0].numpy() - theirs).max()
    return (
        f"{len(ids)} tokens, logits up to {np.abs(theirs).max():.0f} differ by {difference:.1e}",
        difference < 2e-3,
    )


def embedded(model: str, *_: Any) -> Result:
    texts = [*PROMPTS, ARTICLE, 3 * ARTICLE]
    found = [
        line["embedding"] for line in ours("predict", "features", model, [{"text": each} for each in texts])
    ]
    difference = np.abs(np.array(found) - peer.mean_vectors(model, texts)).max()
    return f"{len(texts)} texts, mean vectors differ by {difference:.1e}", difference < 1e-4


def generated(model: str, task: str, prompts: list[Any], *_: Any, beams: int | None = 1) -> Result:
    rows = [{"messages" if isinstance(prompt, list) else "text": prompt} for prompt in prompts]
    # With beams=None, the checkpoint's own settings hold, lengths included.
    lengths = {"max_new_tokens": 30, "min_new_tokens": 0} if beams else {}
    settings = {f"Generation_{name}": value for name, value in lengths.items()}
    texts = [line["text"] for line in ours("predict", task, model, rows, Generation_beams=beams, **settings)]
    theirs = peer.generated(model, task, prompts, **lengths | ({"num_beams": beams} if beams else {}))
    equal = sum(a == b for a, b in zip(texts, theirs, strict=True))
    return f"{equal} of {len(texts)} texts equal: {texts[0][:50]!r} | {theirs[0][:50]!r}", texts == theirs


def t5_float16(data: Path, count: int) -> Result:
    files = [
        (data / "asset" / name).read_text().splitlines() for name in ("asset.test.orig", "asset.test.simp.0")
    ]
    rows = [
        {"source": f"summarize: {a}", "target": b} for a, b in spread_over(list(zip(*files, strict=True)), 16)
    ]
    full, half = (
        ours(
            "eval",
            "seq2seq",
            "google-t5/t5-small",
            rows,
            Hardware_precision=precision,
            Generation_max_new_tokens=8,
        )["loss"]
        for precision in ("float32", "float16")
    )
    return f"{len(rows)} rows, our loss in float16 {half:.4f} and in float32 {full:.4f}", abs(
        half - full
    ) < 0.01


_CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
_FOR_T5 = [f"translate English to German: {PROMPTS[2]}", f"summarize: {ARTICLE}"]
CHECKS: dict[str, Callable[[Path, int], Result]] = {
    "sst2": sst2,
    "xquad": xquad,
    "wikitext": wikitext,
    "wnut": wnut,
    "albert": functools.partial(masked, "albert/albert-base-v2"),
    "xlm-roberta": functools.partial(masked, "FacebookAI/xlm-roberta-base"),
    "modernbert": functools.partial(masked, "answerdotai/ModernBERT-base", copies=4),  # beyond its window
    "mpnet": functools.partial(embedded, "sentence-transformers/all-mpnet-base-v2"),
    "distilgpt2": functools.partial(generated, "distilbert/distilgpt2", "causal_lm", PROMPTS),
    "smollm2": functools.partial(generated, "HuggingFaceTB/SmolLM2-135M-Instruct", "causal_lm", _CHATS),
    "t5": functools.partial(generated, "google-t5/t5-small", "seq2seq", _FOR_T5),
    "flan-t5": functools.partial(generated, "google/flan-t5-small", "seq2seq", _FOR_T5),
    "bart": functools.partial(generated, "facebook/bart-large-cnn", "seq2seq", [ARTICLE]),
    "bart-beams": functools.partial(generated, "facebook/bart-large-cnn", "seq2seq", [ARTICLE], beams=None),
    "t5-float16": t5_float16,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--checks", nargs="+", default=list(CHECKS), choices=list(CHECKS))
    options = parser.parse_args()
    prepare()
    logging.getLogger("trainer").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = False
    for name in options.checks:
        line, agrees = CHECKS[name](options.data, options.rows)
        print(f"{name:12} {'agrees ' if agrees else 'DIFFERS'} (ours | PyTorch) {line}", flush=True)
        failed |= not agrees
    sys.exit(failed)


if __name__ == "__main__":
    main()
