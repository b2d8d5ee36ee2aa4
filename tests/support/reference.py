"""What PyTorch transformers computes for the same examples, each alone and with no padding."""

from pathlib import Path

import numpy as np
import torch

from tests.support import zoo
from trainer.data.batching.order import Order

# What `three_steps` does, as our settings. The larger epsilon keeps Adam from scaling rounding noise up.
THREE_STEPS = {
    "Training_steps": 3,
    "Model_dropout": 0.0,
    "Optimizer_schedule": "constant",
    "Optimizer_warmup": 0.0,
    "Optimizer_epsilon": 1e-5,
}


def load(folder, head, **options):
    if "gemma2" in (Path(folder) / "config.json").read_text():
        options["attn_implementation"] = "eager"  # the default leaves out the cap on scores
    model, problems = zoo.CLASSES[head].from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values()), problems
    return model.eval()


def _row(values):
    return torch.tensor(np.array(values)[None], dtype=torch.long)


def run_example(model, head, example):
    """The model's output, and each loss term as transformers averages it, with the count behind that."""
    inputs = {"input_ids": _row(example["tokens/ids"])}
    if "tokens/types" in example:
        inputs["token_type_ids"] = _row(example["tokens/types"])
    if head == "classification":
        output = model(**inputs, labels=_row(example["examples/labels"]))
        return output.logits, {"loss": (output.loss, 1)}
    if head == "tagging":
        labels = np.where(example["tokens/labels"] < 0, -100, example["tokens/labels"])
        output = model(**inputs, labels=_row(labels))
        return output.logits[0], {"loss": (output.loss, (labels >= 0).sum())}
    if head == "question_answering":
        start, end = example["examples/ends"]
        output = model(**inputs, start_positions=_row(start), end_positions=_row(end))
        return torch.stack([output.start_logits[0], output.end_logits[0]], -1), {"loss": (output.loss, 1)}
    if head == "seq2seq":
        output = model(**inputs, labels=_row(example["targets/labels"]))
        return output.logits[0], {"loss": (output.loss, len(example["targets/labels"]))}
    if head == "causal_lm":
        learnt = example.get("tokens/learnt", np.ones(len(example["tokens/ids"])))
        output = model(**inputs, labels=_row(np.where(learnt, example["tokens/ids"], -100)))
        return output.logits[0], {"loss": (output.loss, learnt[1:].sum())}
    output = model(**inputs)
    logits = (output.logits if head == "masked_lm" else output.prediction_logits)[0]
    picked = logits[example["picks/positions"]]
    terms = {
        "masked_lm": (
            torch.nn.functional.cross_entropy(picked, _row(example["picks/labels"])[0]),
            len(picked),
        )
    }
    if head == "pretraining":
        terms["sentence"] = (
            torch.nn.functional.cross_entropy(output[1], _row(example["examples/labels"])),
            1,
        )
    return logits, terms


def step_loss(model, head, examples):
    """Each example's logits, and the loss of them all as one batch."""
    logits, terms = zip(
        *(run_example(model, head, example) for example in examples.one_by_one()), strict=True
    )
    loss = sum(
        sum(each[name][0] * float(each[name][1]) for each in terms)
        / float(sum(each[name][1] for each in terms))
        for name in terms[0]
    )
    return logits, loss


def three_steps(model, loss_of, count):
    """The losses of a plain loop. `loss_of` gets the places of a step's records, among `count`."""
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.01},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-5)
    losses = []
    for step in (1, 2, 3):
        loss = loss_of(Order(count, 8, 0).examples(step).tolist())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_training(output, model, losses):
    np.testing.assert_allclose(output.losses, losses, atol=2e-5, rtol=1e-5)
    theirs = model.state_dict()
    for name, weight in output.weights.items():
        np.testing.assert_allclose(weight, theirs[name], atol=5e-5, rtol=0, err_msg=name)
