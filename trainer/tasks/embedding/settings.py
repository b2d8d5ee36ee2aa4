"""The gin scope Embedding."""

from typing import Literal

from trainer.config.settings import Count, Positive, Settings, Size


class EmbeddingSettings(Settings):
    scale: Positive | None = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    higher_is_closer: bool | None = None
    dimensions: list[Size] | None = None
    recall_at: list[Count] | None = None

    affect_predictions = ("prompt", "recall_at")
    may_change_on_resume = ("prompt", "recall_at")
