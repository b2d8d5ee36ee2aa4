"""Tokenizers in a graph give the ids that Hugging Face's give."""

import functools
import json
import random
import subprocess
import sys
import unicodedata

import pytest
import tensorflow as tf
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from trainer.errors import UserError
from trainer.saved_model.checks import HARD_TEXTS
from trainer.serving.tokenizer.detokenizer import Detokenizer
from trainer.serving.tokenizer.graph import GraphTokenizer

BERT, ALBERT, ROBERTA = (
    "google/bert_uncased_L-2_H-128_A-2",
    "albert/albert-base-v2",
    "FacebookAI/roberta-base",
)
OTHERS = [
    "google-bert/bert-base-cased",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
]
STRINGS = tf.TensorSpec([None], tf.string)
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
AWKWARD_PARTS = [*"   \n\r\t\xa0.!a1é\u0301▁", "'S", "'ſ", "'ll", "1234", " unmergedé", "<unused7>"]


@functools.cache
def random_texts():
    plane = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    pools = [
        plane,
        plane[:0x3400],
        plane[:128],
        "    \r\n\t\u200d\ufe0f\u0301'sa0.",
        [character for character in plane if unicodedata.category(character).startswith("M")],
        [character for character in plane if unicodedata.decomposition(character)],
        [word for text in HARD_TEXTS if len(text) < 100 for word in text.split(" ")],
    ]
    draw = random.Random(0)
    return ["".join(draw.choice(draw.choice(pools)) for _ in range(draw.randrange(30))) for _ in range(500)]


def texts_from(parts):
    draw = random.Random(1)
    return ["".join(draw.choices(parts, k=draw.randrange(16))) for _ in range(300)]


@functools.cache
def real(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return tokenizer, GraphTokenizer(tokenizer, 128)


def small(model=None, added=(), **pieces):
    letters = ["?", *"abc _"]
    vocabulary = {piece: index for index, piece in enumerate(letters + [f"##{one}" for one in letters])}
    backend = Tokenizer(model or models.WordPiece(vocabulary, unk_token="?"))
    for name, piece in pieces.items():
        setattr(backend, name, piece)
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def byte_pairs(merges, letters=BYTES, **options):
    pieces = dict.fromkeys(letters + [first + second for first, second in merges])
    return models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, **options)


def expected(tokenizer, max_length, *columns):
    encoded = tokenizer(*columns, truncation=True, max_length=max_length, return_token_type_ids=True)
    return [encoded["input_ids"], encoded["token_type_ids"]]


def assert_same(tokenizer, module, *columns):
    found = module(*map(tf.constant, columns))
    assert [rows.dtype for rows in found] == [tf.int32, tf.int32]
    for ours, theirs in zip(found, expected(tokenizer, module.max_length, *columns), strict=True):
        rows = zip(ours.to_list(), theirs, *columns, strict=True)
        assert [texts for one, other, *texts in rows if one != other] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ALBERT, ROBERTA, *OTHERS])
def test_real_tokenizers_match_on_hard_and_random_texts(name):
    texts = HARD_TEXTS + random_texts()
    assert_same(*real(name), HARD_TEXTS)
    assert_same(*real(name), texts, texts[1:] + texts[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, ALBERT, ROBERTA])
def test_nothing_to_tokenize_and_malformed_bytes(name):
    tokenizer, module = real(name)
    assert_same(tokenizer, module, [""])
    assert module(tf.constant([], tf.string))[0].to_list() == []
    assert module(tf.constant([b"a\xffb"]))[0].to_list() == expected(tokenizer, 128, ["a\ufffdb"])[0]


@pytest.mark.slow
def test_saved_model_works_in_a_process_without_the_trainer(tmp_path):
    names = BERT, ALBERT, ROBERTA
    root = tf.Module()
    root.tokenizers = [real(name)[1] for name in names]
    root.encode = tf.function(
        lambda text, pair: [module(text, pair) for module in root.tokenizers], [STRINGS] * 2, autograph=False
    )
    tf.saved_model.save(root, str(tmp_path))
    code = (
        "import json, sys, tensorflow as tf, tensorflow_text\n"
        "model = tf.saved_model.load('.')\n"
        "found = model.encode(*json.load(sys.stdin))\n"
        "print(json.dumps([[rows.to_list() for rows in one] for one in found]))"
    )
    columns = HARD_TEXTS, HARD_TEXTS[::-1]
    output = subprocess.check_output(
        [sys.executable, "-c", code], input=json.dumps(columns), text=True, cwd=tmp_path
    )
    assert json.loads(output) == [expected(real(name)[0], 128, *columns) for name in names]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [4, 9, 10])
def test_truncation_at_every_pair_of_lengths(side, max_length):
    tokenizer = small(post_processor=processors.BertProcessing(("[SEP]", 21), ("[CLS]", 20)))
    tokenizer.truncation_side = side
    module = GraphTokenizer(tokenizer, max_length)
    texts = ["abcbacca_ab_cab"[:length] for length in range(14)]
    assert_same(tokenizer, module, texts)
    assert_same(tokenizer, module, [text for text in texts for _ in texts], texts * len(texts))


@pytest.mark.slow
def test_a_length_without_room_for_text_is_refused():
    with pytest.raises(UserError, match="Data.max_length is 2.* 3 or more"):
        GraphTokenizer(real(BERT)[0], 2)(tf.constant(["a"]))


def test_added_tokens_and_their_options():
    added = [
        AddedToken("<l>", lstrip=True, normalized=False),
        AddedToken("<r>", rstrip=True, normalized=False),
        AddedToken("AB", normalized=True),
        AddedToken("abc", normalized=True),
    ]
    steps = [normalizers.Lowercase(), normalizers.Replace(Regex("_{2,}"), "c"), normalizers.Strip(left=False)]
    tokenizer = small(added=added, normalizer=normalizers.Sequence(steps))
    assert_same(tokenizer, GraphTokenizer(tokenizer, 64), texts_from([*"aAbBc  _", "<l>", "<r>", "<L>"]))


@pytest.mark.parametrize(
    "merges",
    [
        [("a", "a"), ("a", "b"), ("aa", "aa"), ("Ġ", "ab"), ("1", "1")],
        [("ab", "a"), ("aa", "a"), ("a", "b"), ("a", "a")],
    ],
    ids=["in order", "a merge outranks its parts"],
)
def test_byte_pairs_with_digits_a_prefix_space_and_a_missing_byte(merges):
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(True)])
    tokenizer = small(byte_pairs(merges, [one for one in BYTES if one != "c"]), pre_tokenizer=splitter)
    assert_same(tokenizer, GraphTokenizer(tokenizer, 64), texts_from([*"aaabc 1", "ab"]))


def trained_like(family):
    """The family's own components, with a vocabulary that is learnt from our texts."""
    if family == "gemma":
        tokenizer = transformers.GemmaTokenizer()
    else:
        tokenizer = (transformers.Qwen3_5Tokenizer if family == "qwen3.5" else transformers.Qwen2Tokenizer)()
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": [], "post_processor": None}
    if family == "llama3":
        spec["normalizer"] = None
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = TikTokenConverter().pattern
    backend = Tokenizer.from_str(json.dumps(spec))
    alphabet = {"limit_alphabet": 150} if family == "gemma" else {"initial_alphabet": BYTES}
    texts = [text[:200] for text in HARD_TEXTS] + texts_from(AWKWARD_PARTS)
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, show_progress=False, **alphabet))
    spec = json.loads(backend.to_str())
    vocabulary = spec["model"]["vocab"]
    # Llama 3 has words that no merges lead to.
    more = [f"<0x{byte:02X}>" for byte in range(256) if byte != 9] if family == "gemma" else ["ĠunmergedÃ©"]
    vocabulary |= {piece: index for index, piece in enumerate(more, len(vocabulary))}
    spec["model"]["ignore_merges"] = family == "llama3"
    backend = Tokenizer.from_str(json.dumps(spec))
    backend.add_special_tokens([f"<unused{number}>" for number in range(6400 if family == "gemma" else 9)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3.5", "gemma"])
def test_split_patterns_and_byte_fallback(family):
    tokenizer = trained_like(family)
    texts = [text[:2000] for text in HARD_TEXTS] + random_texts() + texts_from(AWKWARD_PARTS)
    assert_same(tokenizer, GraphTokenizer(tokenizer, 512), texts)
    draw = random.Random(0)
    ids = [draw.choices(range(tokenizer.vocab_size + 3), k=draw.randrange(9)) for _ in range(300)]
    ids += tokenizer(texts)["input_ids"]
    decoded = Detokenizer(tokenizer, skips_special=True)(tf.ragged.constant(ids, tf.int32))
    assert [text.decode() for text in decoded.numpy()] == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(form):
    splitter = pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer = small(byte_pairs([]), normalizer=getattr(normalizers, form)(), pre_tokenizer=splitter)
    assert_same(tokenizer, GraphTokenizer(tokenizer, 512), [*random_texts(), "\U00011935\U00011930"])


@pytest.mark.parametrize(("scheme", "split"), [("always", True), ("always", False), ("never", True)])
def test_unigram_ties_and_unknown_characters(scheme, split):
    pieces = [("?", 0.0), ("▁", -1.1), ("a", -2.3), ("aa", -3.7), ("▁a", -3.4), ("bc", -4.0), ("a▁", -2.0)]
    splitter = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)
    tokenizer = small(models.Unigram(pieces, 0), pre_tokenizer=splitter)
    assert_same(tokenizer, GraphTokenizer(tokenizer, 64), texts_from("aaaabc ?"))


@pytest.mark.parametrize(
    ("pieces", "named"),
    [
        ({"normalizer": normalizers.Prepend("_")}, "Prepend normalizer"),
        ({"normalizer": normalizers.Replace(Regex(r"\s+"), " ")}, "Replace normalizer"),
        ({"pre_tokenizer": pre_tokenizers.Split("a", "isolated")}, "Split pre-tokenizer"),
        ({"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")}, "prepend_scheme 'first'"),
        ({"model": models.WordLevel({"?": 0}, "?")}, "WordLevel model"),
        ({"model": models.Unigram([("?", 0.0)], 0, True)}, "byte_fallback"),
        ({"model": byte_pairs([])}, "BPE model without a ByteLevel"),
        ({"model": byte_pairs([], dropout=0.1), "pre_tokenizer": pre_tokenizers.ByteLevel()}, "dropout"),
        ({"added": [AddedToken("ab", single_word=True)]}, "single_word"),
    ],
)
def test_unsupported_pieces_are_named(pieces, named):
    with pytest.raises(UserError, match=named):
        GraphTokenizer(small(**pieces), 16)
