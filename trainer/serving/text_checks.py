"""Holds `serving_text` to predict, for the tasks whose `serving_default` takes token ids."""

import itertools
import logging
from typing import Any

import tensorflow as tf
from more_itertools import chunked

from trainer.data import readers
from trainer.data.formats.rows import TextRow
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.models.transformer import Transformer
from trainer.serving.batches import padded
from trainer.serving.checks import OWN_ROWS, Mismatch, predicted
from trainer.serving.signatures.language import GeneratedText
from trainer.serving.tokenizer.graph import HARD_TEXTS
from trainer.tasks.base import Task
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.masked_lm.task import MaskedLM
from trainer.tasks.question_answering.task import QuestionAnswering
from trainer.tasks.tagging.data import to_predict
from trainer.tasks.tagging.task import Tagging

logger = logging.getLogger("trainer")

_GENERATED = ["Crème brûlée 😀 is", "The parcel didn't arrive, so"]  # few, since generating is slow
_LONGEST_PROBE = 3000  # characters, which fill several windows

Request = tuple[str, ...]


def _own_requests(task: Task, own: Split | None) -> list[Request]:
    try:
        records = list(itertools.islice(task.read(own), OWN_ROWS)) if own else []
    except UserError as error:
        logger.warning("serving_text is checked without your rows, which cannot be read: %s", error)
        return []
    if isinstance(task, QuestionAnswering):
        return [(record.question, record.context) for record in records]
    if isinstance(task, Tagging):
        return [(record.text or task.text_of(record),) for record in records]
    return [
        (record.text.removeprefix(task.served_prefix),) for record in records if isinstance(record.text, str)
    ]


def _requests(task: Task) -> list[Request]:
    texts = [text[:_LONGEST_PROBE] for text in HARD_TEXTS]
    if isinstance(task, QuestionAnswering):
        return list(zip(reversed(texts), texts, strict=True))
    if isinstance(task, MaskedLM):
        mask = task.encoder.tokenizer.mask_token
        return [(f"The {mask} {text} {mask}.",) for text in texts]
    return [(text,) for text in texts]


def _records(task: Task, requests: list[Request]) -> list[Any]:
    """As predict reads them."""
    if isinstance(task, QuestionAnswering):
        return [readers.Question("", question, context, None, "") for question, context in requests]
    if isinstance(task, Tagging):
        return [to_predict(readers.Sentence([], None, "", text=text)) for (text,) in requests]
    if isinstance(task, CausalLM):
        return [task.prompt_row(task.served_prefix + text) for (text,) in requests]
    return [TextRow(task.served_prefix + text, None, "") for (text,) in requests]


def _check_outputs(
    signature: Any, names: Request, task: Task, model: Transformer, requests: list[Request]
) -> None:
    columns = map(tf.constant, zip(*requests, strict=True))
    served = signature(**dict(zip(names, columns, strict=True)))
    name = next(name for name in ("tags", "answer", "text") if name in served)
    predictions = predicted(task, model, _records(task, requests))
    for request, found, wanted in zip(requests, served[name].numpy(), predictions, strict=True):
        own = [tag.decode() for tag in found if tag] if name == "tags" else found.decode()
        if own != wanted[name]:
            raise Mismatch(f"{name} differs from predict's", request[-1])
    if "entities" in served:
        _check_entities(served, predictions, requests)


def _check_entities(served: dict[str, tf.Tensor], predictions: list[dict], requests: list[Request]) -> None:
    columns = [served[name].numpy() for name in ("entity_labels", "entity_starts", "entity_ends")]
    for (text,), wanted, *own in zip(requests, predictions, *columns, strict=True):
        found = [(label.decode(), start, end) for label, start, end in zip(*own, strict=True) if start >= 0]
        if found != [(entity["label"], entity["start"], entity["end"]) for entity in wanted["entities"]]:
            raise Mismatch("entities differ from predict's", text)


def _check_both_ends(generator: GeneratedText, task: Any, requests: list[Request]) -> None:
    """The prompts' tokens, and the text that such tokens are decoded to."""
    examples = task.encode(_records(task, requests), Split("predict", ""))
    wanted = [example["tokens/ids"].tolist() for example in examples.one_by_one()]
    tokens = padded(task.encoder, generator.prompts(task, tf.constant([text for (text,) in requests])))
    ids = tf.ragged.boolean_mask(tokens["input_ids"], tokens["attention_mask"] > 0)
    for (text,), own, decoded, theirs in zip(
        requests, ids.to_list(), generator.detokenizer(ids).numpy(), wanted, strict=True
    ):
        if own != theirs:
            raise Mismatch("token ids differ from predict's", text)
        if decoded.decode() != task.encoder.decode(theirs):
            raise Mismatch("decoding differs from the Hugging Face tokenizer's", text)


def check_text_signature(
    signature: Any, on_text: Any, task: Task, model: Transformer, own: Split | None
) -> None:
    requests = _requests(task) + _own_requests(task, own)
    if isinstance(on_text, GeneratedText):
        _check_both_ends(on_text, task, requests)
        requests = [(text,) for text in _GENERATED]
    for chunk in chunked(requests, 8):
        _check_outputs(signature, on_text.inputs, task, model, chunk)
