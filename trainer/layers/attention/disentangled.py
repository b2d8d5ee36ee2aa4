"""Attention in which queries and keys are also scored against a learnt vector for their distance."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.layers.attention.scores import distance_scores
from trainer.layers.basic import Dense, Norm, Table, normalised, take_rows
from trainer.layers.dropout import Noise
from trainer.layers.parameters import Part, Site
from trainer.layers.spec import BlockSpec, DistanceSpec


@dataclass(frozen=True)
class Distances:
    vectors: tf.Tensor  # [2 x span, width]
    rows: tf.Tensor  # the vector for each query-minus-key distance, from the row's length down to minus that


def row_of_distance(spec: DistanceSpec) -> np.ndarray:
    """For distances from -n to n. Those beyond take the outermost's."""
    furthest = spec.reach or spec.span
    distance = np.arange(-furthest, furthest + 1)
    steps = np.abs(distance)
    if spec.reach:
        exact = np.float32(spec.span // 2)
        # Float32, as in PyTorch: a distance on a bucket's edge must fall the same way.
        ratio = np.maximum(steps.astype(np.float32), exact) / exact
        share = np.log(ratio) / np.log(np.float32(spec.reach - 1) / exact)
        steps = np.where(steps <= exact, steps, np.ceil(share * (exact - 1)) + exact)
    return np.clip(np.sign(distance) * steps + spec.span, 0, 2 * spec.span - 1).astype(np.int32)


class DistanceTable(Table):
    """One for all layers."""

    def __init__(self, site: Site, spec: DistanceSpec, block: BlockSpec) -> None:
        super().__init__(site, 2 * spec.span, block.width)
        self.norm = Norm(site.at("norm"), block.width, block.norm) if spec.normed else None
        self.row_of_distance = row_of_distance(spec)

    def within(self, length: tf.Tensor) -> Distances:
        vectors = tf.cast(tf.convert_to_tensor(self.weight), tf.float32)
        if self.norm:
            vectors = normalised(vectors, self.norm.normalisation)
        furthest = len(self.row_of_distance) // 2
        distance = tf.clip_by_value(length - tf.range(2 * length + 1), -furthest, furthest)
        return Distances(vectors, tf.gather(self.row_of_distance, distance + furthest))


def _by_partner(by_distance: tf.Tensor) -> tf.Tensor:
    """[rows, heads, n, 2n] as [rows, heads, n, n], where cell (i, j) was (i, n + j - i).

    Reading the same cells in lines that are one shorter shifts each line by one, with no gather.
    """
    rows, heads, length, _ = tf.unstack(tf.shape(by_distance), 4)
    flat = tf.reshape(by_distance, [rows, heads, -1])[:, :, length:]
    return tf.reshape(flat, [rows, heads, length, 2 * length - 1])[..., :length]


class DistanceScores(Part):
    """Calling it gives the float32 [rows, heads, queries, keys] terms to add to the scores."""

    def __init__(self, site: Site, spec: DistanceSpec, block: BlockSpec, query: Dense, key: Dense) -> None:
        super().__init__(site)
        self.spec = spec
        self.head_shape = (block.heads, block.head_size)

        def projection(name: str, shared: Dense) -> Dense:
            own = spec.own_projections
            return Dense(site.at(name), block.width, block.heads * block.head_size) if own else shared

        self.key = projection("key", key) if spec.for_queries else None
        self.query = projection("query", query) if spec.for_keys else None

    def call(
        self, queries: tf.Tensor, keys: tf.Tensor, *, distances: Distances, scale: float, noise: Noise
    ) -> tf.Tensor:
        # The vectors belong to no example, so a step has one mask for them.
        noise = noise.at("distances").over(tf.zeros([], tf.int32), tf.range(2 * self.spec.span))
        vectors = take_rows(noise.drop(distances.vectors, self.spec.dropout), distances.rows)
        noise = noise.taken(distances.rows)

        def by_head(projection: Dense) -> tf.Tensor:
            return tf.reshape(projection(vectors, noise=noise), [-1, *self.head_shape])

        def scored(tokens: tf.Tensor, against: tf.Tensor) -> tf.Tensor:
            return _by_partner(distance_scores(tokens, against[:-1], scale))

        terms = tf.zeros([])
        if self.key:
            terms += scored(queries, by_head(self.key))
        if self.query:
            terms += tf.transpose(scored(keys, tf.reverse(by_head(self.query), [0])), [0, 1, 3, 2])
        return terms
