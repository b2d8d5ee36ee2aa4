"""Pairs for the embedding and preference benchmarks, built from public data."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path


def written(path: Path, records: Iterable[dict[str, str]]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def simplifications(data: Path, split: str) -> list[tuple[str, str]]:
    """ASSET's sentences, each with its first simplification."""
    sides = ((data / f"asset/asset.{split}.{side}").read_text().splitlines() for side in ("orig", "simp.0"))
    return list(zip(*sides, strict=True))


def paraphrases(data: Path) -> list[dict[str, str]]:
    """MRPC's paraphrases, and ASSET's validation pairs."""
    with (data / "mrpc/train.tsv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    pairs = [(row["#1 String"], row["#2 String"]) for row in rows if row["Quality"] == "1"]
    return [{"anchor": one, "positive": other} for one, other in pairs + simplifications(data, "valid")]


def preferences(data: Path, split: str) -> list[dict[str, str]]:
    return [
        {"prompt": f"Simplify this sentence: {original}", "chosen": simple, "rejected": original}
        for original, simple in simplifications(data, split)
    ]
