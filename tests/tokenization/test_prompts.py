"""A prompt is written as the model was trained, read up to the model's limit, and cut with care."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch

import trainer
from tests.support import jobs, reference, tokenizing
from tests.support.tokenizing import TEMPLATE, Encoded, checkpoint
from tests.support.zoo import write_jsonl
from trainer.data.split import Split
from trainer.jobs.job import Job
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tasks.causal_lm.serving import CausalLMSignature
from trainer.tokenization import blocks

END, DONE = 2, 6
QUESTION = "what colour"
AS_WRITTEN = f"<s>{QUESTION}"
AS_TURN = f"<s><|turn|>user\n{QUESTION}<|done|>\n<|turn|>assistant\n"
LONG = "the tide is high " * 200
ORDER = "count the boats at noon"
RULE = "a red harbour"


def turn(role, content):
    return {"role": role, "content": content}


CHAT = {"messages": [turn("user", QUESTION), turn("assistant", "red")]}
PLAIN = {"prompt": QUESTION, "completion": " red"}


def decode(ids, kind="byte_level"):
    return tokenizing.tokenizer(kind).decode(ids)


def encode_prompts(folder, settings, records, **more):
    """The examples that --mode=predict makes, without a model's weights."""
    config = jobs.config(settings, Data_predict=write_jsonl(folder / "asked.jsonl", records), **more)
    examples = Job(config, "predict", with_weights=False).datasets.dataset("predict").examples
    return list(examples.take(np.arange(len(examples))).one_by_one())


def read_prompts(folder, settings, records, **more):
    return [decode(each["tokens/ids"]) for each in encode_prompts(folder, settings, records, **more)]


def prepare_training(folder, settings, records, **more):
    job = Job(jobs.config(settings, Data_train=write_jsonl(folder / "train.jsonl", records), **more), "train")
    job.datasets.for_training()
    return job.task


def write_notes(settings, notes):
    path = Path(settings["Model_name"], "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tf_trainer": notes}))


@pytest.mark.parametrize(
    ("ends", "options", "wanted"),
    [
        ([END, DONE], {}, AS_TURN),
        (END, {}, AS_WRITTEN),
        ([END, DONE], {"Data_as_chat": False}, AS_WRITTEN),
        (END, {"Data_as_chat": True}, AS_TURN),
    ],
)
def test_a_model_that_stops_at_its_templates_end_of_turn_gets_a_users_turn(tmp_path, ends, options, wanted):
    settings = checkpoint(tmp_path, "causal_lm", eos_token_id=ends)
    assert read_prompts(tmp_path, settings, [{"text": QUESTION}], **options) == [wanted]


def test_a_prompt_that_has_the_template_already_gets_no_second_one(tmp_path, caplog):
    settings = checkpoint(tmp_path, "causal_lm", eos_token_id=DONE)
    assert read_prompts(tmp_path, settings, [{"prompt": AS_TURN}, {"prompt": QUESTION}]) == [AS_TURN] * 2
    assert not caplog.text


@pytest.mark.parametrize(
    ("ends", "records", "options", "wanted"),
    [
        (DONE, [PLAIN], {}, AS_WRITTEN),
        (DONE, [{"text": QUESTION}], {}, AS_WRITTEN),
        (END, [CHAT], {}, AS_TURN),
        (END, [PLAIN], {"Data_as_chat": True}, AS_TURN),
    ],
)
def test_the_last_training_decides_the_form(tmp_path, ends, records, options, wanted):
    settings = checkpoint(tmp_path, "causal_lm", eos_token_id=ends)
    notes = prepare_training(tmp_path, settings, records, **options).exported_notes()
    for task in ("causal_lm", "preference"):
        write_notes(settings, notes | {"task": task})
        assert read_prompts(tmp_path, settings, [{"text": QUESTION}]) == [wanted]


def test_a_mixture_that_has_plain_prompts_leaves_them_plain(tmp_path):
    settings = checkpoint(tmp_path, "causal_lm", eos_token_id=DONE)
    mixture = {write_jsonl(tmp_path / f"{len(each)}.jsonl", [each]): 1 for each in (CHAT, PLAIN)}
    notes = Job(jobs.config(settings, Data_mixture=mixture), "train").task.exported_notes()
    write_notes(settings, notes | {"task": "causal_lm"})
    assert read_prompts(tmp_path, settings, [{"text": QUESTION}]) == [AS_WRITTEN]


@pytest.mark.parametrize(("task", "frame"), [("causal_lm", 1), ("seq2seq", 2)])
def test_a_prompt_is_read_up_to_the_models_limit_and_a_cut_is_recorded(tmp_path, task, frame):
    settings = checkpoint(tmp_path, task, max_position_embeddings=100)
    write_notes(settings, {"task": task, "max_length": 16})
    records = [{"prompt": " boat" * (length - frame)} for length in (90, 100, 101)]
    examples = encode_prompts(tmp_path, settings, records)
    longest = 50 if task == "causal_lm" else 101  # T5 has no limit
    assert [len(each["tokens/ids"]) for each in examples] == [90, 100, longest]
    assert [each["examples/prompt_cut"] for each in examples] == [0, 0, task == "causal_lm"]
    examples = encode_prompts(tmp_path, settings, records, Data_max_length=90)
    assert [each["examples/prompt_cut"] for each in examples] == [0, 1, 1]


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_an_export_writes_512_tokens_or_its_longest_target(tmp_path, task):
    settings = checkpoint(tmp_path, task) | {"Data_max_length": 1000}
    long = [PLAIN, {"prompt": QUESTION, "completion": " boat" * 600}]

    def new_tokens(records, **more):
        return prepare_training(tmp_path, settings, records, **more).generation_config()["max_new_tokens"]

    needed = 601 if task == "causal_lm" else 602  # with the end token, and seq2seq's start token
    assert new_tokens([PLAIN]) == 512
    assert new_tokens(long) == needed
    assert new_tokens(long, Generation_max_new_tokens=9) == 9  # from the token cache, as is the next
    Path(settings["Model_name"], "generation_config.json").write_text('{"max_new_tokens": 20}')
    assert new_tokens(long) == needed
    assert new_tokens([PLAIN]) == 20


HISTORY = [turn(role, f"{number} boats") for number in range(40) for role in ("user", "assistant")]
DOCUMENTS = "{% for each in documents or [] %}{{ each.text }}{% endfor %}" + TEMPLATE
LONG_RECORDS = {
    "alpaca": {"system": RULE, "instruction": ORDER, "input": LONG},
    "prompt and context": {"system": RULE, "prompt": ORDER, "context": LONG},
    "one long prompt": {"system": RULE, "prompt": f"{ORDER} {LONG}"},
    "long request": {"messages": [turn("system", RULE), turn("user", f"{ORDER} {LONG}")]},
    "long first turn": {
        "messages": [turn("system", RULE), turn("user", LONG), turn("assistant", "12"), turn("user", ORDER)]
    },
    "long result": {
        "messages": [turn("system", RULE), turn("user", ORDER), turn("assistant", "12"), turn("tool", LONG)]
    },
    "many turns": {"messages": [turn("system", RULE), *HISTORY, turn("user", ORDER)]},
    "documents": {"messages": [turn("system", RULE), turn("user", ORDER)], "documents": [{"text": LONG}]},
    "tools": {"messages": [turn("system", RULE), turn("user", ORDER)], "tools": [{"description": LONG}]},
}


@pytest.mark.parametrize("name", LONG_RECORDS)
def test_a_cut_spares_the_instruction_the_system_turn_and_the_frame(tmp_path, name):
    record = LONG_RECORDS[name] | {"response": " red"}
    settings = checkpoint(tmp_path, "causal_lm", template=DOCUMENTS) | {"Data_max_length": 128}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    for options in [{}] if "messages" in record else [{}, {"Data_as_chat": True}]:
        trained, asked = (Encoded(settings, path, split, **options) for split in ("train", "predict"))
        assert decode(trained.examples[0]["picks/labels"]).startswith(" red<")
        assert asked.column("examples/prompt_cut") == [1]
        for ids in (*trained.column("tokens/ids"), *asked.column("tokens/ids")):
            text = decode(ids)
            assert 100 < len(ids) <= 128 and ORDER in text and RULE in text
            if "<|turn|>" in text:
                *turns, reply = text.split("<|turn|>")[1:]
                roles = [each.partition("\n")[0] for each in turns]
                assert set(roles) <= {"tools", "system", "user", "assistant", "tool"}
                assert all(each.endswith("<|done|>\n") and each.count("<|done|>") == 1 for each in turns)
                assert reply.startswith("assistant\n")
            elif name == "alpaca":
                assert "### Input:\n" in text and "\n\n### Response:\n" in text


@pytest.mark.parametrize("kind", tokenizing.KINDS)
def test_a_long_history_loses_whole_exchanges_as_if_they_were_never_given(tmp_path, kind):
    record = LONG_RECORDS["many turns"]
    settings = checkpoint(tmp_path, "causal_lm", kind)
    (example,) = encode_prompts(tmp_path, settings, [record], Data_max_length=128)
    system, *turns = record["messages"]
    write = tokenizing.tokenizer(kind).apply_chat_template
    shorter = (write([system, *turns[start:]], add_generation_prompt=True) for start in range(0, 80, 2))
    wanted = next(each["input_ids"] for each in shorter if len(each["input_ids"]) <= 128)
    assert example["tokens/ids"].tolist() == wanted


def test_a_frame_that_cannot_fit_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT])
    with pytest.raises(trainer.UserError, match="line 1: the prompt does not fit.*Data.max_length"):
        Encoded(checkpoint(tmp_path, "causal_lm"), path, Data_max_length=8)


def test_a_huge_cell_is_never_tokenised_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "WINDOW_CHARACTERS", 1000)
    task = Job(jobs.config(checkpoint(tmp_path, "causal_lm")), None, with_weights=False).task
    text = LONG * 10
    assert list(blocks.ids_of_each(task.encoder, [text, RULE])) == task.encoder.ids([text, RULE])
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{ORDER} {LONG * 300}{RULE}", "target": " red"}])
    (row,) = task.read(Split("train", path))
    assert row.text.startswith(ORDER) and row.text.endswith(RULE) and len(row.text) <= 2**18


def test_conversations_are_the_same_input_if_what_precedes_their_replies_is(tmp_path):
    greeting = turn("assistant", "12")
    records = [
        {"messages": [greeting, turn("user", question), turn("assistant", reply)]}
        for question, reply in [(QUESTION, "red"), (QUESTION, "high"), (ORDER, "red")]
    ]
    encoded = Encoded(checkpoint(tmp_path, "causal_lm"), write_jsonl(tmp_path / "a.jsonl", records))
    first, copy, other = encoded.column("examples/digest")
    assert first == copy != other


@pytest.mark.parametrize(
    ("generated", "cut", "is_truncated"),
    [([9, END, -1], 0, False), ([9, 9, 9], 0, True), ([9, 9, END], 0, True), ([9, END, -1], 1, True)],
    ids=["ended", "full", "forced to end", "prompt cut"],
)
def test_a_line_says_whether_anything_was_cut(tmp_path, generated, cut, is_truncated):
    settings = checkpoint(tmp_path, "seq2seq") | {"Generation_max_new_tokens": 3}
    Path(settings["Model_name"], "generation_config.json").write_text(f'{{"forced_eos_token_id": {END}}}')
    task = Job(jobs.config(settings), None, with_weights=False).task
    line = task.predict(None, [{"examples/generated": np.array(generated), "examples/prompt_cut": cut}])
    assert line.get("truncated", False) is is_truncated


@pytest.mark.slow
def test_a_long_answer_and_a_long_prompt_are_whole_in_predict_when_served_and_in_pytorch(tmp_path):
    answer = " ".join(first + second for first in "abcde" for second in "fghijkl")
    settings = checkpoint(tmp_path, "causal_lm", max_position_embeddings=400) | {"Hardware_xla": False}
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "what: ", "target": f"boats {answer}"}])
    training = {"Training_steps": 150, "Optimizer_learning_rate": 0.02, "Data_max_length": 128}
    trained = jobs.run(tmp_path / "run", settings, Data_train=path, **training)
    prompts = ["what: ", "red boat " * 100 + "what:", "red boat " * 300]
    lines = trainer.load(trained.model).predict(prompts)
    assert lines[0] == {"row": 1, "text": f"boats {answer}"} and lines[2]["truncated"]

    tokenizer, model = tokenizing.tokenizer("byte_level"), reference.load(trained.model, "causal_lm")
    assert len(tokenizer(answer)["input_ids"]) > 64
    ids = torch.tensor([tokenizer(prompts[1])["input_ids"][:-1]])
    new = model.generate(ids, max_new_tokens=401 - ids.shape[1])[0, ids.shape[1] :]
    assert lines[1]["text"] == tokenizer.decode(new, skip_special_tokens=True)

    job = Job(jobs.config(settings, Model_name=trained.model), None)
    on_text = CausalLMSignature(job.task, GraphTokenizer(job.task.encoder.tokenizer, 400))
    placed = jobs.loaded_model(job)
    served = tf.function(lambda text: on_text(job.task, placed, text), autograph=False)(tf.constant(prompts))
    assert [text.decode() for text in served["text"].numpy()] == [line["text"] for line in lines]
    assert served["truncated"].numpy().tolist() == ["truncated" in line for line in lines]


@pytest.mark.slow
def test_a_loaded_model_plans_again_for_prompts_that_do_not_fit(zoo):
    folder = zoo.model("llama", "causal_lm", shallow=True, max_position_embeddings=10**5)
    model = trainer.load(folder, ["Hardware.memory_gb=0.1"])
    with pytest.raises(trainer.UserError, match="One row of 9.* tokens needs.*lower Data.max_length"):
        model.predict(["w1 " * 90_000])
