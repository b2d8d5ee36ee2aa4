"""Every family and head against PyTorch transformers: logits, loss, gradients and the export."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer.hub.export import Export, write_model
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.parallel.full_tensors import full_tensors
from trainer.tasks.base import total_loss
from trainer.tasks.parts import Exporting, get_part

LABELLING = ("classification", "tagging", "question_answering")
ENCODING = ("pairs", "tagging", "question_answering", "masked_lm")
TASKS = {
    **dict.fromkeys(["bert", "albert"], (*ENCODING, "pretraining")),
    **dict.fromkeys(["distilbert", "roberta", "xlm-roberta"], ENCODING),
    **dict.fromkeys(["camembert", "electra", "mpnet", "modernbert", "deberta-v2", "deberta-v3"], ENCODING),
    **dict.fromkeys(["modernbert-biased", "deberta-unshared"], ("pairs", "masked_lm")),
    **dict.fromkeys(["electra-decoder", "camembert-decoder"], ("causal_lm",)),
    **dict.fromkeys(["qwen2", "qwen3", "mistral"], ("causal_lm", *LABELLING)),
    **dict.fromkeys(["gemma", "gemma2"], ("causal_lm", "classification", "tagging")),
    **dict.fromkeys(["gemma3", "qwen3.5"], ("causal_lm", "classification")),
    **dict.fromkeys(["gemma4", "qwen3.5-moe"], ("causal_lm",)),
    **dict.fromkeys(["mixtral", "qwen3-moe"], ("causal_lm", *LABELLING)),
    "gemma3-both-ways": ("classification",),
    **dict.fromkeys(["t5", "mt5"], ("seq2seq", *LABELLING)),
    **dict.fromkeys(["flan-t5", "bart", "bert2bert"], ("seq2seq",)),
    **dict.fromkeys(["gpt2", "llama"], ("causal_lm", *LABELLING)),
    "llama3": ("causal_lm",),
}
VARIANTS = (
    *("modernbert-biased", "deberta-unshared", "electra-decoder", "camembert-decoder"),
    "gemma3-both-ways",
)


def is_quick(family, place):
    """The quick set has every head on BERT, and the first of each other family."""
    return family == "bert" or (place == 0 and family not in VARIANTS)


CASES = [
    pytest.param(family, task, marks=[] if is_quick(family, place) else [pytest.mark.slow])
    for family, tasks in TASKS.items()
    for place, task in enumerate(tasks)
]


def our_logits(session, feed, batch):
    task, model, batch = session.job.task, session.model, Batch(batch)
    if "language" in model.heads:
        logits = model.heads["language"](model(batch=batch, noise=DropoutRng()), noise=DropoutRng())
    else:
        logits = task.forward(model, batch, DropoutRng())
    stream = (
        "examples" if task.name == "classification" else "targets" if task.name == "seq2seq" else "tokens"
    )
    return logits.numpy()[feed.placement.cells[stream]]


@pytest.mark.parametrize(("family", "task"), CASES)
def test_family_and_head_match_pytorch(zoo, tmp_path, family, task):
    settings, head = zoo.job(task, family, Model_dropout=0.0), "classification" if task == "pairs" else task
    session = jobs.session(settings)
    feed, architecture = session.loader.load_batch(1), session.job.architecture
    (batch,) = jobs.micro_batches(session, feed)
    theirs = reference.load(settings["Model_name"], head)
    logits, loss = reference.step_loss(theirs, head, feed.placement.examples)
    loss.backward()

    np.testing.assert_allclose(
        our_logits(session, feed, batch.examples), torch.cat(logits).detach(), atol=2e-5
    )
    gradients, losses = jobs.gradients(session, batch)
    assert float(total_loss(losses)) == pytest.approx(loss.item(), abs=1e-5)
    named = dict(theirs.named_parameters(remove_duplicate=False))
    for path, gradient in gradients.items():
        name = architecture.name_of(path)
        if ".experts." in name:
            wanted = named[name.removesuffix(".weight")].grad.flatten(0, 1)
        else:
            wanted = named[name].grad.T if architecture.is_transposed(name) else named[name].grad
        np.testing.assert_allclose(gradient, wanted, atol=1e-5, rtol=1e-4, err_msg=name)
    assert len(gradients) == sum(weight.grad is not None for weight in theirs.parameters())

    with full_tensors(session.store) as full_tensor:
        task_config = get_part(session.job.task, Exporting).exported_config()
        write_model(tmp_path, Export(session.weights, full_tensor), task_config, {})
    exported = reference.load(tmp_path, head)
    again, _ = reference.step_loss(exported, head, feed.placement.examples)
    assert torch.equal(torch.cat(again), torch.cat(logits))
    assert exported.config.architectures == [type(theirs).__name__]
    assert exported.config.id2label == theirs.config.id2label


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_pad_token_inside_a_text_gets_pytorchs_gradient(zoo, family):
    """Llama's lookup gives it none, and GPT-2's treats it like any other."""
    settings = zoo.job("causal_lm", family, shallow=True, Model_dropout=0.0)
    pad_id = int(jobs.session(settings).loader.examples(1)["tokens/ids"][1])
    name = zoo.model(family, "causal_lm", shallow=True, pad_token_id=pad_id)
    session = jobs.session(settings | {"Model_name": name})
    feed = session.loader.load_batch(1)
    gradients, _ = jobs.gradients(session, *jobs.micro_batches(session, feed))
    theirs = reference.load(name, "causal_lm")
    reference.step_loss(theirs, "causal_lm", feed.placement.examples)[1].backward()
    wanted = theirs.get_input_embeddings().weight.grad
    np.testing.assert_allclose(gradients["body.words.weight"], wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_a_pad_token_inside_a_text_takes_no_position(zoo, tmp_path, family):
    settings = zoo.job("classification", family, shallow=True, Model_dropout=0.0)
    theirs = reference.load(settings["Model_name"], "classification")
    pad_id = theirs.base_model.embeddings.padding_idx
    pad = transformers.AutoTokenizer.from_pretrained(settings["Model_name"]).convert_ids_to_tokens(pad_id)
    rows = [row | {"text": row["text"].replace(" ", f" {pad} ", 2)} for row in zoo.records("classification")]
    session = jobs.session(settings | {"Data_train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)})
    feed = session.loader.load_batch(1)
    assert pad_id in feed.placement.examples["tokens/ids"]
    gradients, losses = jobs.gradients(session, *jobs.micro_batches(session, feed))
    _, loss = reference.step_loss(theirs, "classification", feed.placement.examples)
    loss.backward()
    assert float(total_loss(losses)) == pytest.approx(loss.item(), abs=1e-5)
    wanted = theirs.base_model.embeddings.position_embeddings.weight.grad
    np.testing.assert_allclose(gradients["body.positions.weight"], wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "albert", "roberta"])
def test_a_pair_gets_the_ids_and_segments_that_transformers_gives_it(zoo, family):
    settings = zoo.job("pairs", family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["Model_name"])
    examples = jobs.session(settings).train.examples.take(np.arange(21)).one_by_one()
    for record, example in zip(zoo.records("pairs"), examples, strict=True):
        wanted = tokenizer(record["sentence1"], record["sentence2"], truncation=True, max_length=32)
        assert example["tokens/ids"].tolist() == wanted["input_ids"]
        assert list(example.get("tokens/types", [])) == wanted.get("token_type_ids", [])


def torch_optimizer(name, model):
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.3},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]
    if name == "adamw":
        return torch.optim.AdamW(groups, lr=3e-3)
    return transformers.Adafactor(groups, lr=3e-3, relative_step=False, scale_parameter=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "optimizer"),
    [
        ("bert", "classification", "adamw"),
        ("distilbert", "classification", "adamw"),
        ("t5", "seq2seq", "adafactor"),
        ("flan-t5", "seq2seq", "adamw"),
        ("deberta-v2", "classification", "adafactor"),
        *((family, "classification", "adamw") for family in tiny.ENCODERS if family != "deberta-v2"),
        *((family, "causal_lm", "adamw") for family in tiny.DECODERS),
        ("mt5", "seq2seq", "adamw"),
    ],
)
def test_eight_steps_with_clipping_and_decay_follow_pytorch(zoo, tmp_path, family, task, optimizer):
    settings = zoo.job(task, family, Model_dropout=0.0, Training_steps=8, Optimizer_name=optimizer)
    settings |= {"Optimizer_weight_decay": 0.3, "Optimizer_clip_norm": 0.1, "Optimizer_warmup": 0.25}
    ours, loader = jobs.run(tmp_path, settings), jobs.session(settings).loader
    model = reference.load(settings["Model_name"], task)
    stepper = torch_optimizer(optimizer, model)
    schedule = transformers.get_linear_schedule_with_warmup(stepper, 2, 8)
    losses, norms = [], []
    for step in range(1, 9):
        _, loss = reference.step_loss(model, task, loader.examples(step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        stepper.step(), schedule.step(), stepper.zero_grad()

    assert min(norms) > 0.1
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose(ours.column("grad_norm"), norms, rtol=1e-3)
    exported = reference.step_loss(reference.load(ours.model, task), task, loader.examples(1))[0]
    trained = reference.step_loss(model, task, loader.examples(1))[0]
    torch.testing.assert_close(torch.cat(exported), torch.cat(trained), atol=1e-4, rtol=1e-4)
