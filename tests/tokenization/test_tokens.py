"""The model sees the tokens that transformers' tokenizer gives the whole text."""

import itertools
import json
import logging
import random

import pytest
import torch
import transformers as hf
from tokenizers import normalizers

from tests.support import jobs, reference, tokenizing
from tests.support.tokenizing import KINDS, Encoded, checkpoint, prose
from tests.support.zoo import write_jsonl
from trainer.jobs.job import Job
from trainer.tokenization import blocks

START, PAD, END, UNKNOWN = range(4)
every_kind = pytest.mark.parametrize("kind", KINDS)


def bare(kind, text):
    return tokenizing.tokenizer(kind)(text, add_special_tokens=False)["input_ids"]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def pairs(count=150):
    rng = random.Random(1)
    return [{"prompt": prose(rng), "target": rng.choice(["", " "]) + prose(rng)} for _ in range(count)]


@pytest.fixture
def small_windows(monkeypatch):
    """So that a short file has many seams."""
    monkeypatch.setattr(blocks, "WINDOW_CHARACTERS", 200)
    monkeypatch.setattr(blocks, "MARGIN_CHARACTERS", 100)


@every_kind
def test_a_prompt_and_its_target_are_one_text_and_only_the_target_is_learnt(tmp_path, kind):
    records = pairs()
    encoded = Encoded(checkpoint(tmp_path, "causal_lm", kind), write_jsonl(tmp_path / "a.jsonl", records))
    clean_joins = 0
    for record, ids, learnt in zip(
        records, *map(encoded.column, ["tokens/ids", "tokens/learnt"]), strict=True
    ):
        assert ids == [START, *bare(kind, record["prompt"] + record["target"]), END]
        assert learnt == sorted(learnt)
        given = [START, *bare(kind, record["prompt"])]
        if ids[: len(given)] == given:
            clean_joins += 1
            assert learnt.index(1) == len(given)
        # What is given lies within the prompt, so all of the target is learnt.
        decoded = tokenizing.tokenizer(kind).backend_tokenizer.decode(ids[: learnt.index(1)])
        assert "".join(record["prompt"].split()).startswith("".join(decoded.split()))
    assert clean_joins > 50


@every_kind
def test_a_cut_prompt_keeps_its_start_token_and_both_of_its_ends(tmp_path, kind):
    def ends(ids, count):
        return ids if len(ids) <= count else ids[: count - count // 2] + ids[len(ids) - count // 2 :]

    records = pairs()
    settings = checkpoint(tmp_path, "causal_lm", kind)
    path = write_jsonl(tmp_path / "a.jsonl", records)
    whole, cut = Encoded(settings, path), Encoded(settings, path, Data_max_length=12)
    for long, short in zip(whole.examples, cut.examples, strict=True):
        given = long["tokens/learnt"].argmax()
        target = list(range(given, len(long["tokens/ids"])))
        places = [0, *ends(list(range(1, given)), max(12 - len(target), 6) - 1), *target][:12]
        assert short["tokens/ids"].tolist() == long["tokens/ids"][places].tolist()
        assert short["tokens/learnt"].tolist() == long["tokens/learnt"][places].tolist()
        assert len(short["picks/labels"])
    prompts = Encoded(settings, path, "predict", Data_max_length=8).column("tokens/ids")
    assert prompts == [[START, *ends(bare(kind, record["prompt"]), 7)] for record in records]


@every_kind
def test_a_conversation_has_the_templates_tokens_and_its_replies_are_learnt(tmp_path, kind):
    rng = random.Random(2)
    chats = [
        [{"role": ["user", "assistant"][turn % 2], "content": prose(rng).strip()} for turn in range(4)]
        for _ in range(30)
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    encoded = Encoded(checkpoint(tmp_path, "causal_lm", kind), path)
    write = tokenizing.tokenizer(kind).apply_chat_template
    for chat, example in zip(chats, encoded.examples, strict=True):
        ids = write(chat)["input_ids"]
        assert example["tokens/ids"].tolist() == ids
        starts = [len(write(chat[:turn], add_generation_prompt=True)["input_ids"]) for turn in (1, 3)]
        first_end = len(write(chat[:2])["input_ids"])
        # A token that also holds the line break before a reply is learnt too.
        wanted = {*range(starts[0], first_end), *range(starts[1], len(ids))}
        learnt = set(example["tokens/learnt"].nonzero()[0].tolist())
        assert wanted <= learnt <= wanted | {start - 1 for start in starts}


@every_kind
def test_plain_text_is_cut_into_blocks_after_it_is_tokenised_whole(tmp_path, kind, small_windows):
    text = prose(random.Random(3), 3000, 3000) + "\n"
    (tmp_path / "a.txt").write_text(text)
    options = {"Data_max_length": 50, "Data_delimiter": ""}
    causal = Encoded(checkpoint(tmp_path, "causal_lm", kind), tmp_path / "a.txt", **options)
    assert flat(causal.column("tokens/ids")) == [START, *bare(kind, text)]
    masked = Encoded(checkpoint(tmp_path, "masked_lm", kind), tmp_path / "a.txt", **options)
    ends = -1 if "sentencepiece" not in kind else None
    assert flat(block[1:ends] for block in masked.column("tokens/ids")) == bare(kind, text)


@pytest.mark.parametrize("kind", ["wordpiece", "byte_level", "unigram"])
def test_sentence_pairs_are_cut_from_a_whole_document(tmp_path, kind, small_windows):
    rng = random.Random(4)
    text = "\n".join(prose(rng).replace("\n", "").strip() for _ in range(100))
    (tmp_path / "a.txt").write_text(text)
    settings = checkpoint(tmp_path, "masked_lm", kind) | {"MaskedLM_sentence_objective": "sentence_order"}
    restored = []
    for example in Encoded(
        settings, tmp_path / "a.txt", Data_max_length=41, Data_delimiter=""
    ).cached.one_by_one():
        ids = example["tokens/ids"].tolist()
        halves = [ids[1 : ids.index(END)], ids[ids.index(END) + 1 : -1]]
        restored += flat(reversed(halves) if example["examples/labels"] else halves)
    assert restored == bare(kind, text)


@every_kind
def test_seq2seq_has_the_tokenizers_own_cut_texts_and_every_short_target_ends(tmp_path, kind):
    records = pairs(60)
    path = write_jsonl(tmp_path / "a.jsonl", records)
    encoded = Encoded(checkpoint(tmp_path, "seq2seq", kind), path, Data_max_length=14)
    tokenizer = tokenizing.tokenizer(kind)
    sources, targets = (
        tokenizer([record[side] for record in records], truncation=True, max_length=14)["input_ids"]
        for side in ("prompt", "target")
    )
    assert encoded.column("tokens/ids") == sources
    if "sentencepiece" in kind:  # these add no end token of their own
        targets = [[*ids, END][:14] for ids in targets]
    assert encoded.column("targets/labels") == targets


@every_kind
def test_a_questions_windows_are_the_tokenizers_own_and_its_answer_is_marked(tmp_path, kind):
    rng = random.Random(2)
    records = []
    for _ in range(60):
        before = prose(rng, 1, 20) + " "
        answers = {"text": ["noon"], "answer_start": [len(before)]}
        context = f"{before}noon {prose(rng, 1, 20)}"
        records.append({"question": prose(rng, 1, 2), "context": context, "answers": answers})
    settings = checkpoint(tmp_path, "question_answering", kind)
    path = write_jsonl(tmp_path / "a.jsonl", records)
    encoded = Encoded(settings, path, Data_max_length=40, QuestionAnswering_stride=6)
    questions = [record["question"] for record in records]
    contexts = [record["context"] for record in records]
    wanted = tokenizing.tokenizer(kind)(
        questions, contexts, truncation="only_second", max_length=40, stride=6, return_overflowing_tokens=True
    )
    assert len(wanted["input_ids"]) > len(records)
    assert encoded.column("tokens/ids") == wanted["input_ids"]
    for window, ends in enumerate(encoded.column("examples/ends")):
        (start,) = records[wanted["overflow_to_sample_mapping"][window]]["answers"]["answer_start"]
        tokens = [wanted.char_to_token(window, place, sequence_index=1) for place in (start, start + 3)]
        if None in tokens:
            assert ends == [0, 0]
        else:
            assert ends == tokens


@every_kind
@pytest.mark.parametrize("task", ["causal_lm", "seq2seq", "masked_lm"])
def test_texts_written_with_start_and_end_tokens_get_no_second_pair(tmp_path, kind, task):
    settings = checkpoint(tmp_path, task, kind)
    forms = {
        "causal_lm": [{"text": "<s>a red boat</s>"}, {"prompt": "<s>what colour\n", "target": "red</s>"}],
        "seq2seq": [{"prompt": "<s>what colour</s>", "target": "<s>red</s>"}],
        "masked_lm": [{"text": "<s>a red boat</s>"}],
    }
    for number, record in enumerate(forms[task]):
        encoded = Encoded(settings, write_jsonl(tmp_path / f"{number}.jsonl", [record]))
        if task == "seq2seq":
            assert encoded.column("targets/labels") == [bare(kind, record.pop("target"))]
        assert encoded.column("tokens/ids") == [bare(kind, "".join(record.values()))]


def test_a_token_across_prompt_and_target_is_learnt_and_reported(tmp_path, caplog):
    records = [{"prompt": "what colour: ", "target": "red"}, {"prompt": "what colour:", "target": " red"}]
    encoded = Encoded(checkpoint(tmp_path, "causal_lm"), write_jsonl(tmp_path / "a.jsonl", records))
    assert encoded.shown == ["<s>what colour:⟦ red</s>⟧"] * 2
    assert "1 with a token that spans prompt and target" in encoded.summary
    assert "End prompts with a line break" not in caplog.text  # prediction leaves that space to the model
    inside_a_word = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a har", "target": "bour"}])
    Encoded(checkpoint(tmp_path, "causal_lm"), inside_a_word)
    assert "End prompts with a line break" in caplog.text


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_targets_that_the_tokenizer_cannot_write_are_counted_each_time(tmp_path, caplog, task):
    targets = ["red", "a {boat}", "Ω", "red\nboat", "written <unk>"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Ж what\n", "target": each} for each in targets])
    for _ in range(2):  # the second comes from the cache
        caplog.clear()
        summary = Encoded(checkpoint(tmp_path, task, "unigram"), path).summary
        assert "2 with unknown tokens in the target" in summary
        assert "1 with target characters that the tokenizer drops" in summary
        assert "a.jsonl line 2: the tokenizer cannot write '{', '}'" in caplog.text
    summary = Encoded(checkpoint(tmp_path, task, "byte_level"), path).summary
    assert "unknown" not in summary and "drops" not in summary


def test_targets_that_the_tokenizer_respells_are_counted(tmp_path, caplog):
    settings = checkpoint(tmp_path, "seq2seq", "wordpiece")
    uncased = hf.AutoTokenizer.from_pretrained(settings["Model_name"])
    uncased.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    uncased.save_pretrained(settings["Model_name"])
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "what", "target": each} for each in ("Red", "café")])
    assert "1 with target characters that the tokenizer drops or changes" in Encoded(settings, path).summary
    assert "line 2: the tokenizer cannot write 'é'" in caplog.text


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm"])
def test_unknown_tokens_in_running_text_are_counted(tmp_path, task):
    (tmp_path / "a.txt").write_text("a red Ω boat\nthe Ж tide\n")
    assert "2 unknown tokens" in Encoded(checkpoint(tmp_path, task, "wordpiece"), tmp_path / "a.txt").summary
    assert "unknown" not in Encoded(checkpoint(tmp_path, task), tmp_path / "a.txt").summary.split("\n")[1]


def test_a_chat_model_stops_at_the_token_it_was_taught_here_and_in_pytorch(tmp_path):
    # The template ends a reply with <|done|>, the tokenizer with </s>, and the config names neither.
    settings = checkpoint(tmp_path, "causal_lm", eos_token_id=0, pad_token_id=4)
    chat = [{"role": "user", "content": "what colour"}, {"role": "assistant", "content": "a red boat"}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    training = {"Training_steps": 60, "Optimizer_learning_rate": 0.03, "Hardware_xla": False}
    trained = jobs.run(tmp_path / "run", settings, Data_train=path, **training)
    said = jobs.run(tmp_path / "said", settings, "predict", Model_name=trained.model, Data_predict=path)
    assert said.predictions[0]["text"] == "a red boat"
    tokenizer = hf.AutoTokenizer.from_pretrained(trained.model)
    model = reference.load(trained.model, "causal_lm")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :]
    assert tokenizer.decode(reply) == "a red boat<|done|>"
    assert model.config.eos_token_id == reply[-1]
    assert model.config.pad_token_id == model.generation_config.pad_token_id == tokenizer.pad_token_id


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_generation_ends_and_pads_as_training_does(tmp_path, task):
    settings = checkpoint(tmp_path, task, eos_token_id=4, pad_token_id=3)
    stale = {"eos_token_id": [5], "pad_token_id": 5}
    (jobs.Path(settings["Model_name"]) / "generation_config.json").write_text(json.dumps(stale))
    encoded = Encoded(settings, write_jsonl(tmp_path / "a.jsonl", pairs(2)))
    assert encoded.examples[0]["picks/labels"][-1] == END
    task = encoded.job.task
    assert task.search.end_ids == (END, 5)
    assert task.generation_config().items() >= {"eos_token_id": [END, 5], "pad_token_id": PAD}.items()
    assert task.exported_config().items() >= {"eos_token_id": END, "pad_token_id": PAD}.items()


def test_somebody_elses_checkpoint_generates_as_its_config_says(zoo):
    settings = {"Run_task": "causal_lm", "Model_name": zoo.model("llama", "causal_lm", eos_token_id=7)}
    assert Job(jobs.config(settings), None).task.search.end_ids == (7,)


QUESTION = {"question": "w1 ?", "context": "w2 w3s w4", "answers": {"text": ["w3s"], "answer_start": [3]}}


@pytest.mark.parametrize(
    ("task", "records", "wanted"),
    [
        ("classification", [{"text": "w1s w2", "label": each} for each in "ab"], "[CLS] w1s w2 [SEP] → ⟦a⟧"),
        ("classification", [{"text": "w1", "labels": ["a", "b"]}], "[CLS] w1 [SEP] → ⟦a, b⟧"),
        (
            "classification",
            [{"text": "w1", "label": 0.3}, {"text": "w2", "label": 1.5}],
            "[CLS] w1 [SEP] → ⟦0.3⟧",
        ),
        ("tagging", [{"tokens": ["w1", "w2"], "tags": ["B-x", "O"]}], "[CLS] w1⟦B-x⟧ w2⟦O⟧ [SEP]"),
        ("question_answering", [QUESTION], "[CLS] w1? [SEP] w2⟦ w3s⟧ w4 [SEP]"),
        ("masked_lm", [{"text": "w1"}], "[CLS]⟦ w1⟧ [SEP]"),
        ("causal_lm", [{"text": "w1 w2"}], "w1⟦ w2 [SEP]⟧"),
        ("seq2seq", [{"source": "w1", "target": "w2 w3"}], "w1 [SEP] → ⟦w2 w3 [SEP]⟧"),
    ],
)
def test_an_example_is_shown_with_what_is_learnt_marked(zoo, tmp_path, task, records, wanted):
    assert Encoded(zoo.job(task), write_jsonl(tmp_path / "a.jsonl", records)).shown[0] == wanted


def test_an_example_is_shown_on_one_line_that_a_terminal_does_not_obey(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "\x1b[2J\u202ewhat\n", "target": "red\tboat"}])
    shown = Encoded(checkpoint(tmp_path, "causal_lm"), path).shown
    assert shown == [r"<s>\x1b[2J\u202ewhat\n⟦red\tboat</s>⟧"]


def test_the_summary_shows_the_first_example_of_a_users_own_task(zoo, tmp_path, caplog):
    (tmp_path / "stars.txt").write_text("4\tw1 w2\n1\tw3\n")
    settings = {"Model_name": zoo.model(shallow=True), "Data_train": str(tmp_path / "stars.txt")}
    settings |= {"Training_steps": 1, "Run_output_dir": str(tmp_path / "run"), "Hardware_xla": False}
    config = jobs.trainer.load_config(["examples/star_ratings.gin"], jobs.bindings(settings))
    with caplog.at_level(logging.INFO, "trainer"):
        jobs.trainer.run(config, "train")
    assert "Example  [CLS] w1 w2 [SEP] → ⟦stars: 4⟧" in caplog.text
    assert "w1 w2" not in (tmp_path / "run/model/README.md").read_text()  # a card is made to be published
