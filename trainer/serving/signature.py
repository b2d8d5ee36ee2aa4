"""`serving_text`, for a task whose `serving_default` takes token ids."""

from typing import Any

import tensorflow as tf

from trainer.data.formats.rows import TextRow
from trainer.errors import TrainerError
from trainer.serving.tokenizer.graph import GraphTokenizer

Request = tuple[str, ...]  # A text for each of the signature's inputs.


class Mismatch(TrainerError):
    def __init__(self, what: str, text: Any) -> None:
        super().__init__(f"The SavedModel's {what} for the text {str(text)[:200]!r}.")


class TextSignature(tf.Module):
    """Computes in a graph what `predict` does in Python. Its other methods let an export check that.

    The task is passed to each method, since a SavedModel would track it if it were an attribute.
    """

    inputs: tuple[str, ...] = ("text",)
    compared_output = "text"

    def __init__(self, task: Any, tokenizer: GraphTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer

    def probe_requests(self, task: Any, texts: list[str]) -> list[Request]:
        """Builds the requests to check the signature with from texts that are hard to tokenise."""
        return [(text,) for text in texts]

    def to_request(self, task: Any, record: Any) -> Request | None:
        """Returns the request that matches a record, or None if there is no such request."""
        return (record.text.removeprefix(task.served_prefix),) if isinstance(record.text, str) else None

    def to_record(self, task: Any, request: Request) -> Any:
        """The record that predict would read."""
        return TextRow(task.served_prefix + request[0], None, "")

    def choose_requests_to_run(self, task: Any, requests: list[Request]) -> list[Request]:
        """A signature whose model is slow may check most requests without it."""
        return requests

    def check_answers(
        self, served: dict[str, tf.Tensor], predictions: list[dict], requests: list[Request]
    ) -> None:
        name = self.compared_output
        for request, found, wanted in zip(requests, served[name].numpy(), predictions, strict=True):
            own = found.decode() if isinstance(found, bytes) else [each.decode() for each in found if each]
            if own != wanted[name]:
                raise Mismatch(f"{name} differs from predict's", request[-1])
