"""Checks a SavedModel, loaded again from its files, against the Hugging Face tokenizer and predict."""

import functools
import itertools
import logging
from typing import Any

import numpy as np
import tensorflow as tf
from more_itertools import chunked

from trainer.data.batching.packing import Placement, Shape
from trainer.data.formats.rows import TextRow
from trainer.data.split import Split
from trainer.engine.inference import to_numpy
from trainer.errors import UserError
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.serving.batches import unpacked_batch
from trainer.serving.signature import Mismatch, Request, TextSignature
from trainer.tasks.base import Outputs, Task
from trainer.tasks.parts import Batching, Serving, get_part

logger = logging.getLogger("trainer")

_is_close = functools.partial(np.allclose, rtol=1e-3, atol=1e-3)
OWN_ROWS = 64  # of the user's data, where the config names some
_LONGEST_PROBE = 3000  # In characters, which fill several windows.

# Texts on which two implementations of a tokenizer tend to differ.
HARD_TEXTS: list[str] = [
    "The parcel didn't arrive; they'll refund $1,299.50 (I'M told).",
    "",
    " ",
    "  two   spaces,\ttabs\t\tand\r\nline\n\n\nbreaks  ",
    "no\u00a0break, thin\u2009space, wide\u3000space, line\u2028end, next\u0085line",
    "Crème brûlée à São Tomé, Ångström, Łódź, tiếng Việt",
    "cafe\u0301 with loose marks: a\u0323\u0302 a\u0302\u0323 \u0301 ª\u0301",
    "Die Straße ist GROẞ, İstanbul ılık, ΟΔΟΣ οδός",
    "Привет, ёжик! Йод и чай.",
    "今天天气很好。東京タワーへ行きました、ｶﾞｲﾄﾞと𠮷田さん",
    "안녕하세요, 읽고 싶어요 \u1112\u1161\u11ab ㅋㅋㅋ",
    "مَرْحَبًا بالعالم ﷺ שָׁלוֹם",
    "नमस्ते क्षत्रिय \u0958िला สวัสดีครับ น้ำ",
    "Ｆｕｌｌ－ｗｉｄｔｈ　１２３！",
    "ﬁne oﬃce ﬂoor, Ǆ, œuvre, ½ x² Ⅳ ™ ㎏ … 𝐛𝐨𝐥𝐝",
    "great 😀👍🏽 👩\u200d🔬 🇳🇴 ❤\ufe0f 1\ufe0f\u20e3 ™\ufe0f",
    "nul\x00 bell\x07 escape\x1b[0m delete\x7f form\x0cfeed",
    "\ufeffmark, soft\u00adhyphen, zero\u200bwidth, \u202eturned, \ufffd \ue000 \uffff",
    "``quoted'' “curly” ‘too’ — under_score ##hash ▁low Ġ",
    "wait....... 1000000 !!!!! ----- zzzzzzz",
    "https://example.com/a?b=1&c=%20#d name@example.com",
    "[CLS] a [MASK] b[SEP][UNK] [mask] [PAD]",
    "<s> a  <mask> b</s><unk> <pad> <extra_id_0><|endoftext|>c",
    "a" * 100 + " " + "b" * 101 + " " + "я" * 100,
    "A text that runs far past any limit, and then some more. " * 200,
    "没有空格的长句子" * 80,
]


def predicted(task: Task, model: Transformer, records: list[Any]) -> list[dict]:
    """Returns the predictions that --mode=predict would write for these records."""
    split = Split("predict", "")
    examples = task.encode(records, split)
    count = len(examples)
    record_indices = examples.fields.get("examples/record", np.arange(count))
    numbered = examples.updated({"examples/index": np.arange(count)})
    examples = get_part(task, Batching).collate(numbered, split, 0)
    shape = Shape(1, 1, count, {"tokens": int(examples.lengths["tokens"].max())})
    placement = Placement(examples, np.arange(count), shape)
    batch = Batch({name: tf.constant(array[0, 0]) for name, array in placement.arrays().items()})
    outputs = task.outputs(model, task.forward(model, batch, DropoutRng()), batch, split)
    arrays = {name: to_numpy(value)[None, None] for name, value in outputs.items()}
    results: list[Outputs] = [[] for _ in records]
    for index, result in zip(record_indices, placement.collect(arrays).one_by_one(), strict=True):
        results[index].append(result)
    return list(map(task.predict, records, results))


def _probes(task: Task, own: Split | None) -> list[TextRow]:
    texts: list[Any] = [task.served_prefix + text for text in HARD_TEXTS]
    if len(get_part(task, Serving).text_inputs) > 1:
        texts = list(zip(texts, reversed(HARD_TEXTS), strict=True))
    records = [TextRow(text, None, "") for text in texts]
    return records + (list(itertools.islice(task.read(own), OWN_ROWS)) if own else [])


def _check_texts(signatures: Any, task: Task, model: Transformer, records: list[TextRow]) -> None:
    parts = [[record.text] if isinstance(record.text, str) else list(record.text) for record in records]
    columns = [list(column) for column in zip(*parts, strict=True)]
    typed = [[text.removeprefix(task.served_prefix) for text in columns[0]], *columns[1:]]
    inputs = dict(zip(get_part(task, Serving).text_inputs, map(tf.constant, typed), strict=True))
    tokens = signatures["tokenize"](**inputs)
    served = signatures["serving_default"](**inputs)
    encoder = task.encoder
    wanted = encoder.tokenizer(*columns, truncation=True, max_length=encoder.max_length)["input_ids"]
    predictions = predicted(task, model, records)
    for row, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        real = tokens["attention_mask"][row].numpy() > 0
        if tokens["input_ids"][row].numpy()[real].tolist() != (wanted[row] or [encoder.end_id]):
            raise Mismatch("token ids differ from the Hugging Face tokenizer's", record.text)
        name = "scores" if "scores" in prediction else "embedding"
        values = to_numpy(served[name][row])
        if not _is_close(values[real] if values.ndim > 1 else values, prediction[name]):
            raise Mismatch(f"{name} differ from predict's", record.text)


def _check_ids(signature: Any, task: Task, model: Transformer) -> None:
    texts = ["A short text.", "A second text, somewhat longer than the first."]
    rows = tf.ragged.constant(task.encoder.framed(texts)[0]["tokens/ids"], tf.int32)
    ids = rows.to_tensor()
    mask = tf.ones_like(rows).to_tensor()
    types = {"token_type_ids": tf.zeros_like(ids)} if get_part(task, Serving).serves_segments else {}
    served = signature(input_ids=ids, attention_mask=mask, **types)
    for name, wanted in task.serve(model, unpacked_batch(ids, mask, None)).items():
        if wanted.dtype != tf.string and not _is_close(to_numpy(served[name]), to_numpy(wanted)):
            raise Mismatch(f"{name} differ from the model's", texts)


def check_saved(signatures: Any, task: Task, model: Transformer, own: Split | None) -> None:
    takes_text = get_part(task, Serving).text_inputs
    _check_ids(signatures["token_ids" if takes_text else "serving_default"], task, model)
    for records in chunked(_probes(task, own), 8) if takes_text else ():
        _check_texts(signatures, task, model, records)


def _read_own_requests(on_text: TextSignature, task: Task, own: Split | None) -> list[Request]:
    try:
        records = list(itertools.islice(task.read(own), OWN_ROWS)) if own else []
    except UserError as error:
        logger.warning("serving_text is checked without your rows, which cannot be read: %s", error)
        return []
    return [request for record in records if (request := on_text.to_request(task, record))]


def check_text_signature(
    signature: Any, on_text: TextSignature, task: Task, model: Transformer, own: Split | None
) -> None:
    requests = on_text.probe_requests(task, [text[:_LONGEST_PROBE] for text in HARD_TEXTS])
    requests += _read_own_requests(on_text, task, own)
    for chunk in chunked(on_text.choose_requests_to_run(task, requests), 8):
        columns = map(tf.constant, zip(*chunk, strict=True))
        served = signature(**dict(zip(on_text.inputs, columns, strict=True)))
        predictions = predicted(task, model, [on_text.to_record(task, request) for request in chunk])
        on_text.check_answers(served, predictions, chunk)
