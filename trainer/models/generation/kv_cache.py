"""Runs a decoder one token at a time over a KV cache, which grows through a few static sizes."""

import functools
from dataclasses import replace

import tensorflow as tf

from trainer.layers.attention.masks import AttentionMask, KeysValues, Segments
from trainer.layers.dropout import NO_DROPOUT
from trainer.models.attention_inputs import cross_attention_mask
from trainer.models.stack import Tokens
from trainer.models.transformer import Transformer

_FIRST_ROOM = 64
_GROWTH = 8


def _plan_rooms(most: int) -> list[int]:
    """Returns how many new tokens each size of the cache holds.

    Every token rewrites the whole cache, so short answers need a small one. Every size is compiled
    separately, so there are only a few.
    """
    rooms = []
    room = _FIRST_ROOM
    while 2 * room < most:
        rooms.append(room)
        room *= _GROWTH
    return [*rooms, most]


def extend_caches(caches: list[KeysValues], extra_length: int) -> list[KeysValues]:
    padding = [[0, 0], [0, 0], [0, extra_length], [0, 0]]
    return [(tf.pad(keys, padding), tf.pad(values, padding)) for keys, values in caches]


def _one_example_a_row(is_real: tf.Tensor) -> tf.Tensor:
    return tf.where(is_real, 0, -1)


class Decoder:
    """Continues `copies` sequences for each row of right-padded, unpacked prompts.

    `history` holds the decoder's prompt, left-padded with -1. The first call of `logits` feeds its last
    token. `caches` starts at the smallest of the `rooms`.
    """

    def __init__(self, model: Transformer, prompts: Tokens, start_id: int, most: int, copies: int) -> None:
        self.head = model.heads["language"]
        self.stack = model.decoder or model.body
        self.rooms = _plan_rooms(min(most, self.stack.spec.max_length or most))
        room = self.rooms[0]
        self.memories: list[KeysValues] | None = None
        self.cross_mask: AttentionMask | None = None
        rows = tf.shape(prompts.ids)[0]
        length = tf.shape(prompts.ids)[1]

        def copy(tensors: object) -> tf.Tensor:
            return tf.nest.map_structure(lambda each: tf.repeat(each, copies, axis=0), tensors)

        if model.decoder is None:
            lengths = tf.maximum(tf.reduce_sum(tf.cast(prompts.examples >= 0, tf.int32), 1), 1)
            positions = tf.range(length)[None] - (length - lengths)[:, None]
            real = positions >= 0
            positions = tf.maximum(positions, 0)
            ids = tf.gather(prompts.ids, positions, batch_dims=1)
            aligned = replace(
                prompts, ids=ids, positions=positions, examples=_one_example_a_row(real), types=None
            )
            mask_for = functools.partial(self.stack.masks.for_sequences, tokens=aligned)
            _, keys_values = self.stack.advance(aligned, mask_for)
            self.caches = copy(extend_caches(keys_values, room - 1))
            self.history = copy(tf.where(real, ids, -1))
        else:
            memory = model.body.states(prompts, NO_DROPOUT)[-1]
            self.memories = copy(self.stack.memories(memory, prompts))
            first = tf.zeros([rows * copies, 1], tf.int32)
            sources = Segments(copy(_one_example_a_row(prompts.examples >= 0)), copy(prompts.positions))
            self.cross_mask = cross_attention_mask(Segments(first, first), sources)
            block = self.stack.spec.block
            empty = tf.zeros([rows * copies, block.num_kv_heads, room, block.head_dim], model.scope.dtype)
            self.caches = [(empty, empty) for _ in self.stack.passes]
            self.history = tf.fill([rows * copies, 1], start_id)
        self.lengths = tf.reduce_sum(tf.cast(self.history >= 0, tf.int32), 1)

    def logits(
        self, ids: tf.Tensor, step: tf.Tensor, caches: list[KeysValues]
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """Feeds each sequence's latest token; returns float32 logits for the next, and the new caches."""
        length = tf.shape(self.history)[1]
        key_positions = tf.range(tf.shape(caches[0][0])[2])[None] - (length - self.lengths)[:, None]
        positions = (self.lengths - 1 + step)[:, None]
        examples = tf.zeros_like(positions)
        keys = Segments(_one_example_a_row(key_positions >= 0), key_positions)
        newest = Segments(examples, positions)
        mask_for = functools.partial(
            self.stack.masks.for_cache, newest=newest, cached=keys, cache_position=length - 1 + step
        )
        if self.stack.spec.max_length:
            # A sequence that reached the model's limit has ended, but its neighbours may not have.
            positions = tf.minimum(positions, self.stack.spec.max_length - 1)
        tokens = Tokens(ids=ids[:, None], positions=positions, examples=examples)
        hidden, caches = self.stack.advance(tokens, mask_for, caches, self.memories, self.cross_mask)
        return self.head(hidden, noise=NO_DROPOUT), caches
