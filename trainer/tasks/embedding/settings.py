"""The gin scope Embedding."""

from typing import Literal

from trainer.config.settings import Positive, Settings


class EmbeddingSettings(Settings):
    scale: Positive | None = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    higher_is_closer: bool | None = None

    affect_predictions = ("prompt",)
    may_change_on_resume = ("prompt",)
