"""Small tokenizers of each kind, and jobs taken as far as their token cache."""

import functools
import random

import numpy as np
import tokenizers
import transformers as hf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support import jobs
from trainer.jobs.job import Job
from trainer.tasks.parts import Batching, get_part

KINDS = ["wordpiece", "byte_level", "sentencepiece", "legacy_sentencepiece", "unigram"]
WORDS = ["the", "tide", "is", "high", "at", "noon", "a", "red", "boat", "boats", "what", "12", "café", "你好"]
WORDS += ["harbour", "colour"]
GAPS = [" ", " ", " ", " ", "", "  ", "\n", "\n\n", " \n", "\n  ", ". ", ": ", "。", "?\n"]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|done|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|turn|>", "<|done|>"]


def prose(rng, least=1, most=12):
    return "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(rng.randint(least, most)))


def _untrained(kind):
    options = {"vocab_size": 400, "special_tokens": _SPECIAL, "show_progress": False}
    if kind == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        return backend, trainers.WordPieceTrainer(**options)
    if kind == "byte_level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return backend, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    if kind == "unigram":  # as T5's and ALBERT's
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
        backend.decoder = decoders.Metaspace()
        return backend, trainers.UnigramTrainer(unk_token="<unk>", **options)
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return backend, trainers.BpeTrainer(**options)


@functools.cache
def tokenizer(kind):
    rng = random.Random(0)
    backend, trainer = _untrained(kind)
    letters = "abcdefghijklmnopqrstuvwxyz"
    backend.train_from_iterator(
        [*(prose(rng) for _ in range(300)), f"{letters} {' '.join(letters)}"], trainer
    )
    # Llama's two forms see the text unsplit.
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "legacy_sentencepiece":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if "sentencepiece" in kind:
        backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    else:
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    names = ["bos_token", "pad_token", "eos_token", "unk_token", "mask_token"]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **dict(zip(names, _SPECIAL, strict=False))
    )


def checkpoint(folder, task, kind="byte_level", template=TEMPLATE, **changes):
    """The settings of a job whose model has a config and a tokenizer, and draws its weights."""
    words = tokenizer(kind)
    ids = {"vocab_size": len(words), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2} | changes
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    if task == "seq2seq":
        config = hf.T5Config(
            d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=1, **ids
        )
    else:
        config = (hf.LlamaConfig if task == "causal_lm" else hf.BertConfig)(**sizes, **ids)
    model = folder / f"{task}-{kind}"
    config.save_pretrained(model)
    words.save_pretrained(model)
    (model / "chat_template.jinja").write_text(template)
    return {"Run_task": task, "Model_name": str(model), "Model_random_weights": True}


class Encoded:
    """A file as the model will get it."""

    def __init__(self, settings, path, split="train", schema=None, **more):
        config = jobs.config(settings | {"Data_train": str(path), f"Data_{split}": str(path)}, **more)
        self.job = Job(config, "train", schema=schema)
        self.dataset = self.job.datasets.dataset(split)
        self.cached = self.dataset.examples.take(np.arange(len(self.dataset.examples)))
        self.examples = list(
            get_part(self.job.task, Batching).collate(self.cached, self.dataset.split, 0).one_by_one()
        )
        self.summary = self.dataset.describe()

    def column(self, field):
        return [example[field].tolist() for example in self.cached.one_by_one()]

    @property
    def shown(self):
        return [self.job.task.describe_example(example) for example in self.examples]
