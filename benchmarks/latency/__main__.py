"""The time to classify one text, beside transformers' pipeline: python -m benchmarks.latency"""

import argparse
import statistics
import sys
import tempfile
import timeit

from benchmarks.support.product import command, measured, spread

TEXT = "The parcel that I ordered last week never came, and nobody answers my messages."
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CALLS = 200


def time_calls(library: str, model: str) -> float:
    """The median milliseconds of a call. Each library has a process of its own."""
    if library == "trainer":
        import trainer

        predict = trainer.load(model).predict
    else:
        import transformers

        predict = transformers.pipeline("text-classification", model)
    return 1000 * statistics.median(timeit.repeat(lambda: predict(TEXT), number=1, repeat=CALLS))


def compare(title: str, model: str, rounds: int) -> None:
    times: dict[str, list[float]] = {"trainer": [], "transformers": []}
    for _ in range(rounds):
        for library, found in times.items():
            finished = measured([sys.executable, "-m", "benchmarks.latency", "--time", library, model])
            found.append(float(finished.lines[-1][1]))
    ratios = [theirs / ours for ours, theirs in zip(*times.values(), strict=True)]
    both = ", ".join(f"{library} {spread(found)} ms" for library, found in times.items())
    print(f"{title}: {both}; our speed {spread(ratios)}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        print(time_calls(*options.time))
        return
    with tempfile.TemporaryDirectory() as folder:
        measured(command({"Run.output_dir": folder}, "--gin_file=gin/quickstart.gin"))
        compare("The quick start's tiny BERT", f"{folder}/model", options.rounds)
    compare("DistilBERT", DISTILBERT, options.rounds)


if __name__ == "__main__":
    main()
