"""Real chat templates, against TRL and transformers. The texts are generated, so they are model-labelled."""

import copy
import datetime
import functools
import json
import random
import re
from pathlib import Path

import datasets
import pytest
import tokenizers
import transformers as hf
import trl

from tests.support import jobs, tokenizing
from tests.support.tokenizing import TEMPLATE, Encoded, checkpoint
from tests.support.zoo import write_jsonl
from trainer import UserError
from trainer.data.formats.chat import Conversation
from trainer.data.split import DataSchema, Split
from trainer.tokenization.chat.conversations import ChatTemplate

SHIPPED = Path(trl.__file__).parent / "chat_templates"
MARKERS = re.compile(r"<[|｜][^<>\s]+>|<[\w_]+\|>|</?think>|<(?:start|end)_of_\w+>")
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Tells the tide."}}]
THOUGHT = "<think>\nThe almanac knows.\n</think>\n\n"


def shipped(name):
    return (SHIPPED / f"{name}.jinja").read_text()


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text} | more


def call(port, **more):
    function = {"name": "tides", "arguments": {"port": port}}
    return reply("", tool_calls=[{"type": "function", "function": function}], **more)


CHAT = [user("When?"), reply("At noon.")]


@functools.cache
def tokenizer_for(name):
    """One with a token for each of that template's markers, as its model has."""
    tokenizer = copy.deepcopy(tokenizing.tokenizer("byte_level"))
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
    # Like Qwen's and Llama 3's, it keeps line breaks together.
    lines = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n+| ?\w+"), "isolated")
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([lines, spelling])
    tokenizer.add_tokens(sorted(set(MARKERS.findall(shipped(name)))), special_tokens=True)
    tokenizer.chat_template = shipped(name)
    return tokenizer


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    @functools.cache
    def model_for(name):
        folder = tmp_path_factory.mktemp(name)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = hf.LlamaConfig(vocab_size=len(tokenizer_for(name)), max_position_embeddings=4096, **sizes)
        hf.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer_for(name).save_pretrained(folder)
        return str(folder)

    return model_for


@pytest.fixture
def encode(tmp_path, model_for):
    def encode(name, records, task="causal_lm", **more):
        settings = {"Run_task": task, "Model_name": model_for(name), "Data_max_length": 4096}
        return Encoded(settings, write_jsonl(tmp_path / "rows.jsonl", records), **more)

    return encode


@pytest.fixture
def prepare_with_trl(tmp_path, model_for):
    def prepare(method, name, records, **options):
        """The rows that TRL's trainer makes of these records."""
        config = getattr(trl, f"{method}Config")(
            tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], max_length=None, **options
        )
        rows = datasets.Dataset.from_list(records, on_mixed_types="use_json")
        trainer = getattr(trl, f"{method}Trainer")(
            model_for(name),
            args=config,
            train_dataset=rows,
            processing_class=copy.deepcopy(tokenizer_for(name)),
        )
        return list(trainer.train_dataset)

    return prepare


# Generated records.


def words(rng):
    return tokenizing.prose(rng, most=5).strip()


def generate_reply(rng, thinks):
    if not thinks:
        return reply(words(rng))
    return reply(f"<think>\n{words(rng)}\n</think>\n\n{words(rng)}")


def generate_prompt(rng, thinks=False, calls=False):
    """Turns that the assistant is to answer."""
    turns = [{"role": "system", "content": words(rng)}] * rng.randint(0, 1) + [user(words(rng))]
    for _ in range(rng.randint(0, 3)):
        if calls and rng.random() < 0.5:
            turns += [call(words(rng)), {"role": "tool", "content": words(rng)}]
        else:
            turns += [generate_reply(rng, thinks), user(words(rng))]
    return turns


def generate_variables(rng, calls):
    tools = {"tools": json.dumps(TOOLS)} if calls else {}
    return tools | {"chat_template_kwargs": {"enable_thinking": rng.random() < 0.5}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same_examples(ours, theirs):
    assert ours.column("tokens/ids") == [row["input_ids"] for row in theirs]
    assert ours.column("tokens/learnt") == [[label != -100 for label in row["labels"]] for row in theirs]


@pytest.mark.parametrize(
    ("name", "thinks", "calls"),
    [
        ("qwen3", True, False),
        slow("qwen3_training", False, True),
        slow("qwen3_thinking_2507", True, False),
        slow("deepseek_r1_distill", True, False),
        slow("deepseek_r1_distill", False, False),
        slow("llama3_2", False, True),
        slow("qwen2_5", False, True),
        slow("gemma3", False, False),
        slow("qwen3_5_think", True, False),
        slow("qwen3_5_nothink_training", False, True),
        slow("gemma4", False, False),
        slow("phi3", False, False),
    ],
)
def test_chats_have_trls_tokens_and_masks(encode, prepare_with_trl, name, thinks, calls):
    rng = random.Random(1)
    chats = [[*generate_prompt(rng, thinks, calls), generate_reply(rng, thinks)] for _ in range(20)]
    records = [{"messages": chat} | ({"tools": json.dumps(TOOLS)} if calls else {}) for chat in chats]
    assert_same_examples(
        encode(name, records), prepare_with_trl("SFT", name, records, assistant_only_loss=True)
    )


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("qwen3", True),
        slow("qwen3_thinking_2507", True),
        slow("deepseek_r1_distill", False),
        slow("llama3_2", True),
        slow("qwen3_5_think", True),
        slow("gemma4", False),
    ],
)
def test_prompts_and_completions_have_trls_tokens_and_masks(encode, prepare_with_trl, name, calls):
    rng = random.Random(2)
    records = [
        {"prompt": generate_prompt(rng, rng.random() < 0.5, calls), "completion": [reply(words(rng))]}
        | generate_variables(rng, calls)
        for _ in range(20)
    ]
    if "qwen3" not in name:  # These rewrite a prompt's final reply, which TRL then takes for the completion.
        records[-1]["prompt"].append(reply("Let me see."))
    assert_same_examples(encode(name, records), prepare_with_trl("SFT", name, records))


def generate_pair(rng, shape, calls):
    if "text" in shape:
        prompt = "问：港口几点涨潮？答：" if rng.random() < 0.3 else f"{words(rng)} a:"
        gap = "" if prompt.endswith("：") else " "
        replies = {"chosen": gap + words(rng), "rejected": rng.choice(["", f"{gap}no {words(rng)}"])}
        replies["rejected"] = replies["rejected"] or "!" * ("implicit" in shape)
        variables = {}
    else:
        prompt = generate_prompt(rng, rng.random() < 0.5, calls)
        rejected = rng.choice([reply(""), reply(f"no {words(rng)}"), *[call("Leith")] * calls])
        replies = {"chosen": [reply(words(rng))], "rejected": [rejected]}
        variables = generate_variables(rng, calls)
    if "implicit" in shape:
        return {side: prompt + each for side, each in replies.items()} | variables
    return {"prompt": prompt} | replies | variables


@pytest.mark.parametrize(
    ("name", "shape", "calls"),
    [
        ("qwen3", "chat", True),
        ("qwen3", "implicit text", False),
        slow("qwen3", "text", False),
        slow("qwen3_thinking_2507", "implicit chat", True),
        slow("deepseek_r1_distill", "chat", False),
        slow("llama3_2", "implicit chat", True),
    ],
)
def test_pairs_have_trls_tokens_and_masks(encode, prepare_with_trl, name, shape, calls):
    rng = random.Random(3)
    records = [generate_pair(rng, shape, calls) for _ in range(20)]
    ours = encode(name, records, "preference")
    theirs = prepare_with_trl("DPO", name, records)
    for ids, learnt, row in zip(ours.column("tokens/ids"), ours.column("tokens/learnt"), theirs, strict=True):
        chosen, rejected = row["chosen_ids"], row["rejected_ids"]
        assert ids == row["prompt_ids"] + chosen + row["prompt_ids"] + rejected
        # What both replies start with adds the same to both scores, so we leave it out of both.
        shared = trl.data_utils.common_prefix_length(chosen, rejected)
        given = [False] * (len(row["prompt_ids"]) + shared)
        assert learnt == given + [True] * len(chosen[shared:]) + given + [True] * len(rejected[shared:])


# Templates that write a turn differently once others follow it.


@pytest.mark.slow
def test_the_shipped_templates_learn_every_reply_and_nothing_else(encode):
    """Of each model's template, the first revision, and the later ones that differ in kind."""
    names = [file.stem for file in SHIPPED.glob("*.jinja") if not re.search(r"_v\d+$|_training$", file.stem)]
    encoder = encode("qwen3", [{"messages": CHAT}]).job.task.encoder
    chat = [user("Q1 "), reply("A1\n"), user("Q2"), reply("<b>A2</b>"), user("Q3"), reply("A3")]
    for name in [*names, "llama3_1_v2", "mistral_v2"]:
        encoder.tokenizer.chat_template = shipped(name)
        turns = [{"role": "system", "content": "Q0"}] * (name == "mistral_v2") + chat
        conversation = Conversation(turns, [turn["role"] == "assistant" for turn in turns])
        passage = ChatTemplate(encoder).encode_with_loss_mask(conversation, name, Split("train", name))
        learnt = encoder.backend.decode(passage.target_ids(), skip_special_tokens=False)
        assert re.findall(r"[QA]\d", learnt) == ["A1", "A2", "A3"], name
        assert "<|start_header_id|>" not in learnt, name
        assert re.findall(r"Q\d", encoder.backend.decode(passage.ids)).count("Q0") == len(turns) - len(chat)


def learnt_in(encoded):
    return re.findall("⟦(.*?)⟧", encoded.shown[0].replace("\\n", "\n"), re.DOTALL)


def test_plain_replies_and_calls_keep_the_templates_own_tokens(encode):
    chat = [user("When?"), call("Oban"), {"role": "tool", "content": "1200"}, reply("Noon."), *CHAT]
    encoded = encode("qwen3", [{"messages": chat}])
    assert encoded.column("tokens/ids") == [tokenizer_for("qwen3").apply_chat_template(chat)["input_ids"]]
    assert learnt_in(encoded) == [
        '<tool_call>\n{"name": "tides", "arguments": {"port": "Oban"}}\n</tool_call><|im_end|>\n',
        "Noon.<|im_end|>\n",
        "<think>\n\n</think>\n\nAt noon.<|im_end|>\n",
    ]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_a_thought_in_a_field_is_learnt_as_one_in_the_content(encode, name):
    chats = [
        [user("When?"), first, *CHAT]
        for first in (reply("Noon.", thinking="The almanac knows."), reply(f"{THOUGHT}Noon."))
    ]
    encoded = encode(name, [{"messages": chat} for chat in chats])
    assert "The almanac knows.\n</think>\n\nNoon." in learnt_in(encoded)[0]
    assert encoded.shown[0] == encoded.shown[1]


@pytest.mark.parametrize(
    ("name", "chat", "message"),
    [
        ("deepseekv3_v5", [user("When?"), reply(f"{THOUGHT}Noon.")], "leaves out a thought"),
        ("deepseek_r1_distill", [user("When?"), call("Oban") | {"content": "Wait."}], '"tool_calls"'),
        (
            "deepseek_r1_distill",
            [*({"role": "system", "content": each} for each in ("Row.", "Sail.")), *CHAT],
            "system",
        ),
    ],
)
def test_what_a_real_template_has_no_place_for_is_refused(encode, name, chat, message):
    ordinary = [{"role": "system", "content": "Be brief."}, *CHAT]
    with pytest.raises(UserError, match=f"line 2: .*{message}.*Data.chat_template"):
        encode(name, [{"messages": ordinary}, {"messages": chat}])


def test_a_template_with_no_end_token_still_teaches_the_model_to_stop(encode):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    template += "{{ 'assistant:' * add_generation_prompt }}"
    assert learnt_in(encode("qwen3", [{"messages": CHAT}], Data_chat_template=template)) == [" At noon. </s>"]


# Settings.


def test_variables_come_from_the_setting_and_from_each_row(encode):
    records = [
        {"messages": CHAT, "chat_template_kwargs": each} for each in (None, '{"enable_thinking": true}')
    ]
    encoded = encode("qwen3", records, split="predict", Data_chat_template_kwargs={"enable_thinking": False})
    write = functools.partial(
        tokenizer_for("qwen3").apply_chat_template, CHAT[:1], add_generation_prompt=True
    )
    assert encoded.column("tokens/ids") == [
        write(enable_thinking=each)["input_ids"] for each in (False, True)
    ]
    with pytest.raises(UserError, match='line 1: "chat_template_kwargs" sets "chat_template"'):
        encode("qwen3", [{"messages": CHAT, "chat_template_kwargs": {"chat_template": TEMPLATE}}])


def test_the_date_is_the_runs_and_keys_the_cache_only_where_it_is_written(encode):
    def on(name, date):
        return encode(name, [{"messages": CHAT}], schema=DataSchema(date=date))

    assert "Today Date: 03 Feb 2001" in on("llama3_2", "2001-02-03").shown[0]
    assert "Today Date: 04 Feb 2001" in on("llama3_2", "2001-02-04").shown[0]
    before = datetime.date.today()
    shown = on("llama3_2", None).shown[0]
    assert any(f"{day:%d %b %Y}" in shown for day in (before, datetime.date.today()))
    assert (
        on("qwen3", "2001-02-03").dataset.examples.folder == on("qwen3", "2001-02-04").dataset.examples.folder
    )


def test_an_edited_template_file_is_read_again_and_is_no_other_checkpoint(encode, tmp_path):
    own = encode("qwen3", [{"messages": CHAT}])
    for word in ("first", "second"):
        (tmp_path / "other.jinja").write_text(word + TEMPLATE)
        other = encode("qwen3", [{"messages": CHAT}], Data_chat_template=str(tmp_path / "other.jinja"))
        assert other.shown[0].startswith(f"{word}<s><|turn|>user")
    assert other.job.source.fingerprint() == own.job.source.fingerprint()
    with pytest.raises(UserError, match="Data.chat_template must be .* absent.jinja"):
        encode("qwen3", [{"messages": CHAT}], Data_chat_template="absent.jinja")


@pytest.mark.slow
def test_an_export_carries_the_template_and_its_variables(tmp_path):
    template = "{{ greeting }}" + TEMPLATE
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    settings = checkpoint(tmp_path, "causal_lm") | {"Hardware_xla": False}
    chosen = {"Data_chat_template": template, "Data_chat_template_kwargs": {"greeting": "Ahoy"}}
    trained = jobs.run(tmp_path / "run", settings | chosen, Data_train=path, Training_steps=1)
    assert hf.AutoTokenizer.from_pretrained(trained.model).chat_template == template
    assert (
        Encoded(settings, path, "predict", Model_name=trained.model)
        .shown[0]
        .startswith("Ahoy<s><|turn|>user")
    )


# Malformed templates.

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}", "not valid Jinja at line 1"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% for a in range(10**9) %}{% endfor %}", "OverflowError"),
        ("{{ 'a' * 10**10 }}", "more than 512 MB"),
        ("{{ 'a' | center(10**10) }}", "more than 512 MB"),
        ("{{ 'a' * 10**6 }}", "writes 1,000,000 characters"),
        slow(LOOP + "{{ a ~ 'b' * 9999 }}{% endfor %}{% endfor %}", "more than 512 MB|may never end"),
        slow(
            TEMPLATE + "{% if 'When?' in messages[0].content %}" + LOOP + "{% endfor %}" * 2 + "{% endif %}",
            "may never end",
        ),
    ],
    ids=range(9),
)
def test_a_malformed_template_is_refused_and_the_next_one_renders(encode, template, message):
    with pytest.raises(UserError, match=f"chat template .*({message}).*Data.chat_template"):
        encode("qwen3", [{"messages": CHAT}], Data_chat_template=template)
    assert learnt_in(encode("qwen3", [{"messages": CHAT}], Data_chat_template=TEMPLATE)) == [
        "At noon.<|done|>\n"
    ]
