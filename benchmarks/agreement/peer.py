"""PyTorch transformers' side of the agreement check. It shares no code with the product."""

import math
import re
import string
from typing import Any

import numpy as np
import torch
import transformers as hf

torch.set_grad_enabled(False)


def _load(kind: Any, name: str) -> tuple[Any, Any]:
    return kind.from_pretrained(name, dtype=torch.float32).eval(), hf.AutoTokenizer.from_pretrained(name)


def classes(name: str, texts: list[str]) -> list[int]:
    results = hf.pipeline("text-classification", name)
    return [results.model.config.label2id[each["label"]] for each in results(texts, batch_size=8)]


def _match(*answers: str) -> tuple[bool, float]:
    bare = ("".join(each for each in answer.lower() if each not in string.punctuation) for answer in answers)
    given, true = (re.sub(r"\b(?:an?|the)\b", " ", answer).split() for answer in bare)
    shared = sum(min(given.count(word), true.count(word)) for word in set(given))
    return given == true, shared and 2 / (len(given) / shared + len(true) / shared)


def squad_scores(name: str, questions: list[Any]) -> tuple[float, float]:
    model, tokenizer = _load(hf.AutoModelForQuestionAnswering, name)
    scores = []
    for each in questions:
        options = {
            "truncation": "only_second",
            "max_length": 384,
            "stride": 128,
            "return_overflowing_tokens": True,
        }
        spans = []
        for window in tokenizer(each.question.lstrip(), each.context, **options).encodings:
            output = model(input_ids=torch.tensor([window.ids]))
            starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
            context = [place for place, part in enumerate(window.sequence_ids) if part == 1]
            spans += [
                (starts[first] + ends[last], window.offsets[first][0], window.offsets[last][1])
                for index, first in enumerate(context)
                for last in context[index : index + 30]
            ]
        _, start, end = max(spans)
        scores.append(np.max([_match(each.context[start:end], text) for text, _ in each.answers], 0))
    exact, f1 = np.mean(scores, 0)
    return exact, f1


def perplexity(name: str, lines: list[str]) -> float:
    model, tokenizer = _load(hf.AutoModelForCausalLM, name)
    blocks = torch.tensor([each for ids in tokenizer(lines)["input_ids"] for each in ids]).split(1024)
    total = sum(
        model(block[None], labels=block[None]).loss.item() * (len(block) - 1)
        for block in blocks
        if len(block) > 1
    )
    return math.exp(total / sum(len(block) - 1 for block in blocks))


def tags(name: str, sentences: list[list[str]]) -> list[dict[int, str]]:
    model, tokenizer = _load(hf.AutoModelForTokenClassification, name)
    tagged = []
    for words in sentences:
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        pieces = list(zip(inputs.word_ids(), model(**inputs).logits[0].argmax(-1).tolist(), strict=True))
        tagged.append(
            {word: model.config.id2label[best] for word, best in reversed(pieces) if word is not None}
        )
    return tagged


def masked_logits(name: str, ids: list[int]) -> np.ndarray:
    return _load(hf.AutoModelForMaskedLM, name)[0](torch.tensor([ids])).logits[0].numpy()


def mean_vectors(name: str, texts: list[str]) -> np.ndarray:
    model, tokenizer = _load(hf.AutoModel, name)
    return np.stack([model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts])


def generated(name: str, task: str, prompts: list[Any], **options: Any) -> list[str]:
    causal = task == "causal_lm"
    model, tokenizer = _load(hf.AutoModelForCausalLM if causal else hf.AutoModelForSeq2SeqLM, name)
    if "min_new_tokens" in options:
        model.generation_config.min_length = 0
    texts = []
    for prompt in prompts:
        if isinstance(prompt, list):
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, **options)[0]
        texts.append(tokenizer.decode(ids[inputs["input_ids"].shape[1] * causal :], skip_special_tokens=True))
    return texts
