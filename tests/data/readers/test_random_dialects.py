"""Tables written in random dialects come back cell for cell."""

import csv
import gzip
import io
import random

import pytest

from tests.support.reading import examples
from trainer.errors import UserError

WORDS = [
    "the",
    "food",
    "was",
    "very",
    "slow",
    "and",
    "we",
    "left",
    "café",
    "NA",
    "007",
    "it's",
    "5€",
    "C:\\x",
]
PUNCTUATED = ["well,", "so;", "a|b", '"quoted"', '5"', '"open', "1,000", "two\nlines", "tab\there"]
LABELS = [["0", "1"], ["pos", "neg", "neutral"], ["very good", "très bad"]]


def random_file(rng):
    delimiter, bare = rng.choice(",;\t|"), rng.random() < 0.3
    words = WORDS + rng.sample(PUNCTUATED, rng.randint(0, len(PUNCTUATED)))
    if bare:
        delimiter = "\t"
        words = [word for word in words if "\t" not in word and "\n" not in word]
    labels = rng.choice(LABELS)
    expected = [
        (" ".join(rng.choices(words, k=rng.randint(4, 12))), labels[index % len(labels)])
        for index in range(rng.randint(8, 40))
    ]
    has_header = rng.random() < 0.7
    header = rng.choice([("text", "label"), ("Review", "Sentiment"), ("Satz", "Klasse")])
    order = rng.choice([1, -1])
    rows = [list(row[::order]) for row in [header] * has_header + expected]
    if rng.random() < 0.3:
        rows = [["" if has_header and not n else str(n), *row] for n, row in enumerate(rows)]
    if rng.random() < 0.3:
        rows = [[*row, "", ""] for row in rows]
    if has_header and rng.random() < 0.3:
        rows = [["Export of May"], [], *rows]
    if rng.random() < 0.3:
        rows.insert(rng.randint(7, len(rows)), rng.choice([[], ["", ""]]))
    ending = rng.choice(["\n", "\r\n", "\r"])
    if bare:
        text = "".join(delimiter.join(row) + "\n" for row in rows)
    else:
        stream = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
        text = stream.getvalue()
    content = text.replace("\n", ending).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    return (gzip.compress(content) if rng.random() < 0.2 else content), expected, not bare


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_dialects(save, first_seed):
    asked = 0
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        content, expected, quoted = random_file(rng)
        path = save(content, rng.choice(["data.csv", "data.tsv", "data.txt", "data"]))
        try:
            found = examples(path)
        except UserError as error:
            # Random quotes can have two valid readings. The named setting must then settle it.
            assert "Data.quoting" in str(error), seed
            found, asked = examples(path, quoting=quoted), asked + 1
        assert found == expected, seed
    assert asked <= 2
