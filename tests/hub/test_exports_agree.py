"""Pooling, padding and a tagger's words are the same in training and in the export as PyTorch uses it."""

import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from tests.support import jobs, reference
from tests.support.zoo import write_jsonl
from trainer.data.readers import Sentence
from trainer.data.split import Split
from trainer.jobs.job import Job

TEXTS = ["w1 w2 [SEP]", "w3 [SEP] w4 w5 w6", "w7 [SEP] [SEP]", "[SEP]", "w8", "w9 [PAD]"]


def copy_with(folder, tmp_path, **changes):
    """`changes` holds, for each JSON file's stem, the entries to set."""
    copy = shutil.copytree(folder, tmp_path / "start")
    for stem, entries in changes.items():
        file = copy / f"{stem}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | entries))
    return str(copy)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "gpt2",
            {
                "config": {"pad_token_id": None},
                "tokenizer_config": {"pad_token": None, "padding_side": "left"},
            },
        ),
        ("llama", {"config": {"pad_token_id": None}}),  # its tokenizer's pad is not its end token
    ],
)
def test_a_decoder_classifier_pools_as_pytorch_does_in_a_padded_batch(zoo, tmp_path, family, changes):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": text, "label": len(text) % 2} for text in TEXTS])
    settings = zoo.job(family=family, shallow=True, Data_train=path, Data_eval=path, Training_steps=1)
    settings["Model_name"] = copy_with(settings["Model_name"], tmp_path, **changes)
    trained = jobs.run(tmp_path / "run", settings, Model_trainable_layers=0)
    inputs = transformers.AutoTokenizer.from_pretrained(trained.model)(
        TEXTS, padding=True, return_tensors="pt"
    )
    wanted = reference.load(trained.model, "classification")(**inputs).logits.softmax(-1).detach().numpy()
    loss = -np.log([row[len(text) % 2] for row, text in zip(wanted, TEXTS, strict=True)]).mean()
    assert trained.json("eval.json")["loss"] == pytest.approx(loss, abs=1e-5)
    lines = jobs.run(
        tmp_path / "run", settings, "predict", Model_name=trained.model, Data_predict=path
    ).predictions
    np.testing.assert_allclose([line["scores"] for line in lines], wanted, atol=1e-5)


def trained_tokenizer(kind):
    lines = ["the boat is in the harbour", "the tide is high, and the boat is red"] * 5
    options = {"special_tokens": ["<unk>", "<end>"], "show_progress": False}
    if kind == "wordpiece":
        backend = tokenizers.BertWordPieceTokenizer(unk_token="<unk>")
    elif kind == "sentencepiece":
        backend = tokenizers.SentencePieceBPETokenizer()
    else:
        backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(lines, vocab_size=300, **options)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if kind == "split_byte_level":  # as Llama 3's
        steps = tokenizers.pre_tokenizers
        backend.pre_tokenizer = steps.Sequence([steps.Digits(), steps.ByteLevel(add_prefix_space=False)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="<end>"
    )


@pytest.mark.parametrize("kind", ["wordpiece", "byte_level", "split_byte_level", "sentencepiece"])
def test_a_taggers_words_get_the_tokens_that_its_export_gives_them(zoo, tmp_path, kind):
    start = shutil.copytree(zoo.model("gpt2", "tagging", vocab_size=300), tmp_path / "start")
    trained_tokenizer(kind).save_pretrained(start)
    job = Job(jobs.config(zoo.job("tagging", Model_name=str(start), Data_max_length=64)), "train")
    job.source.tokenizer.save_pretrained(tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    rng = random.Random(0)
    for _ in range(50):
        words = ["the", *rng.choices(["boat", "harbours", "red,", "<end>", "\u200b", "", "é", "a b"], k=5)]
        tags = rng.choices(job.task.classes(), k=len(words))
        example = job.task.encode([Sentence(words, tags, "")], Split("train", ""))
        wanted = exported(words, is_split_into_words=True)
        assert example["tokens/ids"].tolist() == wanted["input_ids"]
        firsts = [place for place in dict.fromkeys(wanted.word_ids()) if place is not None]
        assert [job.task.classes()[tag] for tag in example["tokens/labels"] if tag >= 0] == [
            tags[i] for i in firsts
        ]
        outputs = {"tokens/labels": example["tokens/labels"], "tokens/tags": example["tokens/labels"]}
        outputs["tokens/score"] = example["tokens/labels"] * 0.0
        predicted = job.task.predict(Sentence(words, None, ""), [outputs])["tags"]
        assert predicted == [tag if place in firsts else "O" for place, tag in enumerate(tags)]
    if "byte_level" in kind:
        assert exported.tokenize("the") == ["Ġthe"]
