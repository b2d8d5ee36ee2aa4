"""README.md for an exported model, as the Hugging Face Hub reads it."""

import re
from typing import Any

from huggingface_hub import ModelCardData

from trainer.reports.rendering import MAX_CLASS_ROWS, flat_scores, format_number, printable

_MARKUP = re.compile(
    r"""[\\`*\[\]<>&|~$#@{}]
    | (?<![^\W_])_ | _(?![^\W_])    # Inside a word, an underscore is plain text.
    | :(?=\S) | (?<=www)\.          # Bare links and :emoji:.
    | ^[-+=]                        # Lists and rules.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def model_card(
    *,
    base_model: str | None,
    task: str,
    data: dict[str, str],
    settings: dict[str, Any],
    scores: dict | None,
    notes: list[str],
    pipeline_tag: str | None = None,
) -> str:
    """The card's text. Whatever the arguments hold shows as typed, never as Markdown, HTML or YAML.

    `base_model` is a hub id, or None for a checkpoint in a folder.
    """
    front_matter = ModelCardData(
        base_model=base_model,
        library_name="transformers",
        pipeline_tag=pipeline_tag,
        tags=["tf-trainer"],
    )
    name = base_model.rpartition("/")[2] if base_model else "A model"
    origin = _code_span(base_model) if base_model else "a local checkpoint"
    parts = [
        f"---\n{front_matter.to_yaml()}\n---",
        f"# {_escape(f'{name} for {task}')}",
        f"This model is {origin}, trained for the task {_code_span(task)} with tf-trainer.",
    ]
    sections = {
        "Notes": "\n".join(f"- {_escape(note)}" for note in notes),
        "Data": "\n".join(f"- {_escape(key)}: {_code_span(value)}" for key, value in data.items()),
        "Scores": _table(["Score", "Value"], [[key, value] for key, value in flat_scores(scores).items()]),
        "Scores by class": _class_table((scores or {}).get("per_class") or {}),
        "Settings": "\n".join(f"- {_escape(key)}: {_code_span(value)}" for key, value in settings.items()),
    }
    parts += [f"## {heading}\n\n{body}" for heading, body in sections.items() if body]
    return "\n\n".join(parts) + "\n"


def _one_line(value: Any) -> str:
    return printable(" ".join(str(value).split()))


def _escape(value: Any) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", _one_line(value))
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", escaped)  # A numbered list.


def _code_span(value: Any) -> str:
    """A code span, fenced by more backticks than any run inside it."""
    text = _one_line(value) or repr(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _table(headings: list[str], rows: list[list]) -> str:
    """Rows of a name and its numbers."""
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1)]
    lines += [[_escape(name), *map(format_number, values)] for name, *values in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _class_table(per_class: dict[str, dict]) -> str:
    rows = [
        [label, row.get("precision"), row.get("recall"), row.get("f1"), int(row.get("support") or 0)]
        for label, row in per_class.items()
    ]
    table = _table(["Class", "Precision", "Recall", "F1", "Examples"], rows[:MAX_CLASS_ROWS])
    if len(rows) > MAX_CLASS_ROWS:
        table += f"\n\nThese are the first {MAX_CLASS_ROWS} of {len(rows):,} classes."
    return table
