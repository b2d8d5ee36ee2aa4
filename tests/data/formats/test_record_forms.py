"""A language model's record is used whole, or what is left out is named."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import jobs, tokenizing
from tests.support.tokenizing import TEMPLATE, Encoded, checkpoint
from tests.support.zoo import write_jsonl
from trainer import UserError

ASK = {"role": "user", "content": "When is high tide?"}
REPLY = {"role": "assistant", "content": "At noon."}
SYSTEM = {"role": "system", "content": "Be brief."}
SHARED = [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": REPLY["content"]}]
FUNCTION = {"name": "tides", "arguments": {"port": "Leith"}}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "12:00"}
TOOLS = [{"type": "function", "function": {"name": "tides"}}]
DOLLY = {"instruction": "Name the port.", "context": "Leith lies north.", "response": "Leith"}
HEADED = "<s>### Instruction:\\nName the port.\\n\\n### Input:\\nLeith lies north.\\n\\n### Response:\\n"
PLAIN_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture
def encode(tmp_path):
    def encode(*records, task="causal_lm", template=TEMPLATE, **more):
        path = write_jsonl(tmp_path / "records.jsonl", records)
        return Encoded(checkpoint(tmp_path, task, template=template), path, **more)

    return encode


def written(messages, **more):
    return tokenizing.tokenizer("byte_level").apply_chat_template(messages, **more)["input_ids"]


def learnt(encoded, place=0):
    return tokenizing.tokenizer("byte_level").decode(encoded.examples[place]["picks/labels"])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, ASK, REPLY], "prompt": ASK["content"]},
        {"source": "a forum on the web", "system": "Be brief.", "conversations": SHARED},
        {"source": "", "conversations": [{"from": "system", "value": "Be brief.", "weight": None}, *SHARED]},
        {"Dialog": [SYSTEM, {"role": "Human", "content": [{"type": "text", "text": ASK["content"]}]}, REPLY]},
        {"prompt": [SYSTEM, ASK], "completion": [REPLY]},
        {"messages": [ASK], "system_prompt": "Be brief.", "response": "At noon."},
    ],
    ids=lambda record: "-".join(record),
)
@pytest.mark.parametrize("rows", [1, 2])
def test_every_form_of_a_conversation_gives_the_same_example(encode, record, rows):
    encoded = encode(*[record] * rows)
    assert encoded.column("tokens/ids") == [written([SYSTEM, ASK, REPLY])] * rows
    assert learnt(encoded) == "At noon.<|done|>\n"
    prompts = encode(*[record] * rows, split="predict").column("tokens/ids")
    assert prompts[0] == written([SYSTEM, ASK], add_generation_prompt=True)


def test_the_summary_names_a_conversations_columns(encode):
    summary = encode(*[{"source": "a forum", "system": "Be brief.", "conversations": SHARED}] * 2).summary
    assert 'chat messages: "conversations"; system: "system"; not used: "source"' in summary


AS_OPENAI = {"function": FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}}
CALLING = [
    SHARED[0],
    {"from": "function_call", "value": json.dumps(FUNCTION)},
    {"from": "observation", "value": "12:00"},
    SHARED[1],
]


@pytest.mark.parametrize(
    "record",
    [
        {"tools": TOOLS, "messages": [ASK, CALL, RESULT, REPLY]},
        {"tools": TOOLS, "messages": [ASK, {"role": "assistant", "tool_calls": [AS_OPENAI]}, RESULT, REPLY]},
        {"functions": [{"name": "tides"}], "messages": [ASK, CALL, RESULT, REPLY]},
        {"tools": json.dumps(TOOLS), "conversations": CALLING},
    ],
)
def test_tools_reach_the_template_and_their_calls_are_learnt(encode, record):
    encoded = encode(record, record)
    assert encoded.column("tokens/ids")[0] == written([ASK, CALL, RESULT, REPLY], tools=TOOLS)
    assert learnt(encoded) == f"{json.dumps(FUNCTION)}<|done|>\nAt noon.<|done|>\n"


def test_conversations_survive_parquet_and_csv(tmp_path):
    other = CALL | {
        "tool_calls": [{"type": "function", "function": {"name": "now", "arguments": {"zone": 1}}}]
    }
    chats = [[ASK, CALL, RESULT, REPLY], [ASK, other]]
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(chats[0])], [2, repr(chats[1])]])
    for name in ("a.parquet", "a.csv"):
        encoded = Encoded(checkpoint(tmp_path, "causal_lm"), tmp_path / name)
        assert encoded.column("tokens/ids") == [written(chat) for chat in chats]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_reply_of_no_weight_is_seen_but_not_learnt(encode, mark):
    rude = {"role": "assistant", "content": "Go away."}
    encoded = encode(
        {"messages": [ASK, rude | mark, ASK, REPLY | {"weight": 1}]}, {"messages": [ASK, rude | mark]}
    )
    assert encoded.column("tokens/ids")[0] == written([ASK, rude, ASK, REPLY])
    assert learnt(encoded) == "At noon.<|done|>\n"
    assert "1 with nothing to learn" in encoded.summary


def test_the_replies_within_a_prompt_are_not_learnt(encode):
    record = {"prompt": [ASK, {"role": "assistant", "content": "Where?"}, ASK], "completion": [REPLY]}
    assert learnt(encode(record, record)) == "At noon.<|done|>\n"


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"tools": TOOLS, "messages": [ASK, REPLY]}, '"tools"'),
        ({"messages": [ASK, CALL]}, '"tool_calls" of assistant turns'),
        ({"messages": [SYSTEM, ASK, REPLY]}, '"content" of system turns'),
        ({"messages": [ASK, REPLY | {"reasoning_content": "It was at 11."}]}, '"reasoning_content"'),
    ],
)
def test_what_a_template_leaves_out_is_refused_by_name(encode, record, named):
    with pytest.raises(UserError, match=f"line 2: the model's chat template leaves out .*{named}"):
        encode({"messages": [ASK, REPLY]}, record, template=PLAIN_TEMPLATE)


def test_a_turns_other_fields_are_counted(encode):
    summary = encode({"messages": [ASK | {"name": "Skipper"}, REPLY]}).summary
    assert "1 with fields that the chat template leaves out (name)" in summary


PREFERENCE = {"prompt": "When is high tide?", "chosen": "At noon today.", "rejected": "Go away now."}
PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}


@pytest.mark.parametrize(
    ("task", "record", "named"),
    [
        ("causal_lm", PREFERENCE, '"chosen" and "rejected"'),
        ("seq2seq", PREFERENCE, '"chosen" and "rejected"'),
        ("masked_lm", PREFERENCE, '"chosen" and "rejected"'),
        ("causal_lm", {"chosen": [ASK, REPLY], "rejected": [ASK, CALL], "id": 1}, '"chosen" and "rejected"'),
        ("causal_lm", {"prompt": "When?", "completion": "Never.", "label": False}, '"label" marks some'),
        ("causal_lm", {"prompt": "Write of the sea.", "poem": "It is wide and very wet."}, 'without "poem"'),
        ("causal_lm", {"question": "Which?", "choices": ["red", "blue"], "answer": "A"}, '"choices"'),
        ("causal_lm", {"question": "Which?", "A": "red", "B": 12, "C": "tan", "answer": "A"}, '"A" and "B"'),
        ("seq2seq", {"question": "Which?", "option_a": "red", "answer": "A"}, '"option_a"'),
        ("causal_lm", DOLLY | {"knowledge": "The port of Dover lies south."}, '"knowledge"'),
        ("causal_lm", DOLLY | {"history": [["Hello there", "Hi"]]}, '"history"'),
        ("causal_lm", DOLLY | {"reasoning": "It is named."}, '"reasoning"'),
        ("causal_lm", DOLLY | {"tools": TOOLS}, '"tools"'),
        ("causal_lm", {"text": "It is at noon.", "context": "The tide is high."}, '"context"'),
        ("causal_lm", {"messages": [ASK, REPLY], "context": "The tide is high."}, '"context"'),
        ("causal_lm", {"messages": [ASK, REPLY], "weight": 2}, '"weight"'),
        ("causal_lm", {"prompt": "What is 0 + 0?", "completion": "It is 0.", "weight": 0}, '"weight"'),
        ("causal_lm", {"messages": [ASK, REPLY | {"weight": 0.5}]}, '"weight" is 0.5'),
        ("causal_lm", {"messages": [ASK, REPLY | {"weight": 0}]}, "nothing to learn"),
        ("causal_lm", {"messages": [ASK, REPLY | {"content": None}]}, "null content"),
        ("causal_lm", {"messages": [PICTURE, REPLY]}, "image_url"),
        ("causal_lm", {"messages": [SYSTEM, ASK, REPLY], "system": "Be long."}, "two system prompts"),
        ("causal_lm", {"conversations": [SHARED[0], {"from": "pilot", "value": "Noon."}]}, "pilot"),
        ("causal_lm", {"source": "a web forum", "conversations": ["When?", "Noon."]}, "must be a list of"),
        ("seq2seq", {"question": "When?", "context": "At noon.", "answers": {"text": ["noon"]}}, '"context"'),
        ("seq2seq", {"source": "a web forum", "conversations": SHARED * 2}, '"conversations" has turns'),
        ("masked_lm", {"source": "a web forum", "conversations": SHARED}, '"conversations"'),
    ],
)
def test_a_field_that_cannot_be_used_is_refused_by_name(encode, task, record, named):
    with pytest.raises(UserError, match=named):
        encode(record, record, task=task)


@pytest.mark.parametrize(
    ("late", "named"),
    [
        ({"instruction": "Name the port.", "response": "Dover"}, '"response"'),
        ({"messages": [ASK, REPLY]}, '"messages"'),
        ({"instruction": "Name the port.", "output": "Dover", "weight": 0}, '"weight"'),
    ],
)
def test_a_late_row_in_another_form_is_refused_by_name(encode, late, named):
    with pytest.raises(UserError, match=f"line 1101: {named} would be left out"):
        encode(*[{"instruction": "Name the port.", "output": "Leith"}] * 1100, late)


def test_the_chosen_reply_is_learnt_once_it_is_named(encode):
    assert (
        learnt(encode(PREFERENCE | {"prompt": "When?\n"}, Data_target_column="chosen"))
        == "At noon today.</s>"
    )
    record = {"prompt": ASK["content"], "chosen": [ASK, REPLY], "rejected": [ASK, CALL]}
    assert encode(record, Data_target_column="chosen").column("tokens/ids") == [written([ASK, REPLY])]


@pytest.mark.parametrize(
    "record",
    [
        DOLLY | {"category": "closed_qa"},
        {"instruction": "Name the port.", "input": "Leith lies north.", "output": "Leith"},
        {"question": "Name the port.", "passage": "Leith lies north.", "answer": "Leith"},
        {"Instruction": "Name the port.", "contexts": ["Leith lies north."], "reply": "Leith"},
        DOLLY | {"text": "Name the port. Leith lies north. Leith"},
    ],
    ids="-".join,
)
def test_an_instruction_and_its_context_are_both_in_the_prompt(encode, record):
    assert encode(record, record).shown[0] == HEADED + "⟦Leith</s>⟧"
    assert encode(record, record, split="predict").shown[0] == HEADED
    source = encode(record, record, task="seq2seq").shown[0]
    assert source == "<s>Name the port.\\n\\nLeith lies north.</s> → ⟦<s>Leith</s>⟧"


def test_a_context_counts_though_only_a_late_row_has_one(encode):
    encoded = encode(*[DOLLY | {"context": ""}] * 1100, DOLLY)
    assert encoded.shown[0] == "<s>### Instruction:\\nName the port.\\n\\n### Response:\\n⟦Leith</s>⟧"
    assert encoded.shown[-1].startswith(HEADED)


def test_a_finished_prompt_is_used_as_written_after_any_part_that_it_lacks(encode):
    finished = DOLLY | {"prompt": "Name the port. Leith lies north.\n"}
    encoded = encode(finished, finished | {"context": "Dover lies south.", "system": "Be brief."})
    assert encoded.shown == [
        "<s>Name the port. Leith lies north.\\n⟦Leith</s>⟧",
        "<s>Be brief.\\n\\nDover lies south.\\n\\nName the port. Leith lies north.\\n⟦Leith</s>⟧",
    ]


def test_a_number_is_a_target_beside_a_question_but_not_beside_a_text(encode):
    assert learnt(encode({"question": "What is 5 + 7?\n", "answer": 12})) == "12</s>"
    assert learnt(encode({"text": "A red boat.", "target": 1})) == "A red boat.</s>"


def test_columns_that_the_user_names_are_the_whole_example_and_the_rest_is_named(encode, caplog):
    encoded = encode(DOLLY, Data_text_column="instruction")
    assert encoded.shown == ["<s>Name the port.⟦Leith</s>⟧"]
    assert '"context" is left out of the examples' in caplog.text


def test_seq2seq_reads_a_conversation_of_one_exchange(encode):
    record = {"source": "a forum", "system": "Be brief.", "conversations": SHARED}
    shown = encode(record, record, task="seq2seq").shown[0]
    assert shown == "<s>Be brief.\\n\\nWhen is high tide?</s> → ⟦<s>At noon.</s>⟧"


def test_a_reply_beside_turns_that_end_with_another_is_learnt_or_refused(encode):
    second = REPLY | {"content": "And at midnight."}
    encoded = encode({"prompt": [ASK, REPLY], "completion": [second]})
    assert encoded.column("tokens/ids") == [written([ASK, REPLY, second])]
    assert learnt(encoded) == "And at midnight.<|done|>\n"
    record = {"messages": [ASK, REPLY], "response": second["content"]}
    with pytest.raises(UserError, match="holds another.*Data.text_column"):
        encode(record)
    assert learnt(encode(record, Data_text_column="messages")) == "At noon.<|done|>\n"


def test_as_chat_puts_a_record_through_the_template(encode):
    encoded = encode(DOLLY | {"system": "Be brief.", "tools": TOOLS}, Data_as_chat=True)
    asked = {"role": "user", "content": "Name the port.\n\nLeith lies north."}
    assert encoded.column("tokens/ids") == [
        written([SYSTEM, asked, REPLY | {"content": "Leith"}], tools=TOOLS)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "<s>### Instruction:\\nName a boat.\\n\\n### Response:\\n"),
        ({"Data_as_chat": True}, "<s><|turn|>user\\nName a boat.<|done|>\\n<|turn|>assistant\\n"),
    ],
)
def test_an_export_writes_prompts_as_its_training_did(tmp_path, caplog, options, wanted):
    settings = checkpoint(tmp_path, "causal_lm") | {"Hardware_xla": False, "Generation_max_new_tokens": 1}
    path = write_jsonl(tmp_path / "a.jsonl", [DOLLY])
    trained = jobs.run(tmp_path / "run", settings, Data_train=path, Training_steps=1, **options)
    (tmp_path / "asks.txt").write_text("Name a boat.\n")
    with caplog.at_level("INFO", "trainer"):
        jobs.run(
            tmp_path / "said",
            settings,
            "predict",
            Model_name=trained.model,
            Data_predict=str(tmp_path / "asks.txt"),
        )
    assert f"Example  {wanted}\n" in caplog.text
