"""A frozen vocabulary table in half precision, with trained rows, against the same numbers in float64."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.layers.dropout import NO_DROPOUT
from trainer.layers.parameters import Lora, Scope, bind_parameters
from trainer.layers.spec import NormSpec
from trainer.layers.vocabulary_loss import token_scores
from trainer.models.heads import Head
from trainer.models.spec import HeadSpec

TRAINED = (7, 2)


@pytest.mark.parametrize(("tokens", "xla"), [(1, True), (3, False)])
def test_logits_stay_float32_and_the_loss_centres_the_trained_rows_too(tokens, xla):
    scope = Scope("bfloat16", lora=Lora(2), token_rows={"output.": TRAINED})
    head = Head(scope, HeadSpec(outputs=10, bias=False, over_vocabulary=True), 8, NormSpec(1e-5), None)
    rng = np.random.default_rng(0)
    # The rows share an offset, so the logits are too large for bfloat16 to tell them apart.
    hidden = tf.cast(rng.uniform(0.5, 1, (tokens, 8)), tf.bfloat16)
    table, rows = (tf.cast(rng.normal(30, 0.5, (count, 8)), tf.bfloat16) for count in (10, 2))

    @tf.function(jit_compile=xla, autograph=False)
    def run(hidden, table, rows):
        with bind_parameters({head.table.weight: table, head.table.rows: tf.cast(rows, tf.float32)}):
            losses, _ = token_scores(head.scoring(hidden), tf.fill([tokens], TRAINED[0]))
            return head(hidden, noise=NO_DROPOUT), losses

    logits, losses = run(hidden, table, rows)
    whole = table.numpy().astype(np.float64)
    whole[list(TRAINED)] = rows.numpy()
    wanted = hidden.numpy().astype(np.float64) @ whole.T
    np.testing.assert_allclose(logits, wanted, rtol=1e-6)
    np.testing.assert_allclose(losses, np.logaddexp.reduce(wanted, 1) - wanted[:, TRAINED[0]], atol=0.02)
