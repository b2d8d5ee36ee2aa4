"""DeBERTa's disentangled attention: queries and keys also attend to relative position embeddings."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.layers.attention.positions import by_partner
from trainer.layers.attention.scores import distance_scores
from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import Embedding, take_rows
from trainer.layers.linear import Linear
from trainer.layers.norm import Norm, apply_norm
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec, DisentangledSpec


@dataclass(frozen=True)
class Distances:
    vectors: tf.Tensor  # [2 x span, hidden_size]
    rows: tf.Tensor  # the row of `vectors` for each query-minus-key distance, from +length down to -length


def row_of_distance(spec: DisentangledSpec) -> np.ndarray:
    """The embedding row for each distance from -n to n. Longer distances are clipped to this range."""
    furthest = spec.max_distance or spec.span
    distance = np.arange(-furthest, furthest + 1)
    steps = np.abs(distance)
    if spec.max_distance:
        exact = np.float32(spec.span // 2)
        # Use float32 as PyTorch does, so that a distance on a bucket's edge lands in the same bucket.
        ratio = np.maximum(steps.astype(np.float32), exact) / exact
        share = np.log(ratio) / np.log(np.float32(spec.max_distance - 1) / exact)
        steps = np.where(steps <= exact, steps, np.ceil(share * (exact - 1)) + exact)
    return np.clip(np.sign(distance) * steps + spec.span, 0, 2 * spec.span - 1).astype(np.int32)


def _rows_at(spec: DisentangledSpec, distance: tf.Tensor) -> tf.Tensor:
    rows = row_of_distance(spec)
    furthest = len(rows) // 2
    return tf.gather(rows, tf.clip_by_value(distance, -furthest, furthest) + furthest)


class RelativeEmbedding(Embedding):
    """The relative position embeddings, which all layers share."""

    def __init__(self, scope: Scope, spec: DisentangledSpec, block: BlockSpec) -> None:
        super().__init__(scope, 2 * spec.span, block.hidden_size)
        self.norm = Norm(scope.at("norm"), block.hidden_size, block.norm) if spec.normed else None
        self.spec = spec

    def within(self, length: tf.Tensor) -> Distances:
        vectors = tf.cast(tf.convert_to_tensor(self.weight), tf.float32)
        if self.norm:
            vectors = apply_norm(vectors, self.norm.normalisation)
        return Distances(vectors, _rows_at(self.spec, length - tf.range(2 * length + 1)))


@dataclass(frozen=True)
class DistanceVectors:
    """One layer's projected position embeddings, for long rows. Each is [2 x span, heads, head_dim]."""

    for_queries: tf.Tensor | None
    for_keys: tf.Tensor | None
    spec: DisentangledSpec
    scale: float

    def of_block(self, queries: tf.Tensor, keys: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """The c2p and p2c terms of the queries at these places, as float32 [rows, heads, queries, keys]."""
        key_places = tf.range(tf.shape(keys)[2])
        vector_rows = _rows_at(self.spec, places[:, None] - key_places)

        def scored(tokens: tf.Tensor, vectors: tf.Tensor, token_indices: tf.Tensor) -> tf.Tensor:
            scores = distance_scores(tokens, vectors, self.scale)
            flat = tf.reshape(scores, [tf.shape(tokens)[0], tokens.shape[1], -1])
            return tf.gather(flat, 2 * self.spec.span * token_indices + vector_rows, axis=2)

        terms = tf.zeros([])
        if self.for_queries is not None:
            terms += scored(queries, self.for_queries, tf.range(tf.size(places))[:, None])
        if self.for_keys is not None:
            terms += scored(keys, self.for_keys, key_places)
        return terms


class DisentangledScores(Module):
    """Computes the c2p and p2c terms: float32 [rows, heads, queries, keys], to add to the scores."""

    def __init__(self, scope: Scope, block: BlockSpec, query: Linear, key: Linear) -> None:
        super().__init__(scope)
        assert block.distances
        self.spec = spec = block.distances
        self.head_shape = (block.num_heads, block.head_dim)

        def projection(name: str, shared: Linear) -> Linear:
            if not spec.own_projections:
                return shared
            return Linear(scope.at(name), block.hidden_size, block.num_heads * block.head_dim)

        self.key = projection("key", key) if spec.for_queries else None
        self.query = projection("query", query) if spec.for_keys else None

    def call(
        self, queries: tf.Tensor, keys: tf.Tensor, *, distances: Distances, scale: float, noise: DropoutRng
    ) -> tf.Tensor:
        noise = self._noise_of_vectors(noise)
        vectors = take_rows(noise.drop(distances.vectors, self.spec.dropout), distances.rows)
        noise = noise.taken(distances.rows)

        def by_head(projection: Linear) -> tf.Tensor:
            return tf.reshape(projection(vectors, noise=noise), [-1, *self.head_shape])

        def scored(tokens: tf.Tensor, against: tf.Tensor) -> tf.Tensor:
            return by_partner(distance_scores(tokens, against[:-1], scale))

        terms = tf.zeros([])
        if self.key:
            terms += scored(queries, by_head(self.key))
        if self.query:
            terms += tf.transpose(scored(keys, tf.reverse(by_head(self.query), [0])), [0, 1, 3, 2])
        return terms

    def for_blocks(self, distances: Distances, scale: float, noise: DropoutRng) -> DistanceVectors:
        """What gives the same terms for one block of queries at a time."""
        noise = self._noise_of_vectors(noise)
        vectors = noise.drop(distances.vectors, self.spec.dropout)
        for_queries, for_keys = (
            projection and tf.reshape(projection(vectors, noise=noise), [-1, *self.head_shape])
            for projection in (self.key, self.query)
        )
        return DistanceVectors(for_queries, for_keys, self.spec, scale)

    def _noise_of_vectors(self, noise: DropoutRng) -> DropoutRng:
        """The position embeddings belong to no example, so a whole step shares one dropout mask."""
        return noise.at("distances").over(tf.zeros([], tf.int32), tf.range(2 * self.spec.span))
