"""Checkpoints as sentence-transformers saves them, and our results for them with no tracing."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import jobs
from trainer.data.batching.packing import Placement, Shape
from trainer.data.formats.rows import TextRow
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.saved_model.checks import predicted


def build(zoo, pooling="mean", *later, family="bert", include_prompt=True, length=20, **options):
    body = modules.Transformer(zoo.model(family, "features"), max_seq_length=length)
    body.tokenizer.chat_template = None
    del body.modality_config["message"]
    pool = modules.Pooling(16, pooling, include_prompt=include_prompt)
    return SentenceTransformer(modules=[body, pool, *later], **options)


def checkpoint(zoo, folder, *arguments, **options):
    build(zoo, *arguments, **options).save(str(folder), create_model_card=False)
    return str(folder)


def edit(folder, name, **changes):
    file = Path(folder, name)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def embed(job, texts, model=None):
    records = [TextRow(job.task.served_prefix + text, None, "") for text in texts]
    lines = predicted(job.task, model or jobs.loaded_model(job), records)
    return np.array([line["embedding"] for line in lines])


def compute_step(job, model):
    """The whole training file as one step: its examples, their outputs, and the loss."""
    task = job.task
    train = job.datasets.dataset("train")
    places = np.arange(len(train.examples))
    examples = task.collate(train.examples.take(places), train.split, 0)
    shape = Shape(1, 1, len(places), {"tokens": int(examples.lengths["tokens"].max())})
    placement = Placement(examples, places, shape)
    batch = Batch({name: tf.constant(array[0, 0]) for name, array in placement.arrays().items()})
    hidden = task.forward(model, batch, DropoutRng())
    table = task.step_embeddings(hidden, batch)
    assert table.shape == task.embeddings_shape(model.hidden_size)
    outputs = task.outputs(model, hidden, batch, train.split)
    results = placement.collect({name: value.numpy()[None, None] for name, value in outputs.items()})
    return list(results.one_by_one()), float(task.contrastive_losses(table)["loss"]) / task.weights(examples)[
        "loss"
    ]
