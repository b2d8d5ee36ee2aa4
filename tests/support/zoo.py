"""Tiny random checkpoints written by PyTorch transformers, and seeded data for every task."""

import copy
import hashlib
import json
import random

import tokenizers
import torch
import transformers as hf
from tokenizers import processors

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
WORDS = [f"w{index}" for index in range(48)]
VOCABULARY = [*SPECIAL, *WORDS, ".", "?", "##s", "##ing", "user", "assistant"]
IDS = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 66,
}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 2}
_T5 |= {
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 1,
}
_BART = {"d_model": 16, "max_position_embeddings": 66, "scale_embedding": True, "activation_dropout": 0.1}
for side, layers in (("encoder", 1), ("decoder", 2)):
    _BART |= {f"{side}_layers": layers, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
_LLAMA = _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
# Windows are shorter than the texts, and three layers leave a pattern of two unfinished.
_WINDOWED = _LLAMA | {"sliding_window": 4}
_ALTERNATING = _WINDOWED | {"num_hidden_layers": 3, "head_dim": 6, "query_pre_attn_scalar": 3}
_YARN = {"rope_type": "yarn", "rope_theta": 30.0, "factor": 4.0, "original_max_position_embeddings": 16}
_MODERNBERT = _BERT | {"num_hidden_layers": 3, "local_attention": 4, "global_attn_every_n_layers": 2}
_MODERNBERT |= {"global_rope_theta": 50.0, "local_rope_theta": 5.0, "cls_token_id": 0, "sep_token_id": 2}
_BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
_DEBERTA = _BERT | {"relative_attention": True, "pos_att_type": "p2c|c2p", "max_relative_positions": 12}
_DEBERTA_V3 = _DEBERTA | {"position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_DEBERTA_V3 |= {"position_biased_input": False}
_QWEN3_5 = _LLAMA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
_QWEN3_5 |= {"linear_key_head_dim": 4, "linear_value_head_dim": 6}
_QWEN3_5 |= {
    "rms_norm_eps": 1e-3
}  # So small a head may give nearly zero, whose rounding a norm would magnify.
# The last two layers reuse the keys and values of the first two.
_GEMMA4 = _WINDOWED | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"head_dim": 4, "global_head_dim": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": len(VOCABULARY)}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 2.0}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}

FAMILIES = {
    "bert": (hf.BertConfig, _BERT),
    "distilbert": (
        hf.DistilBertConfig,
        {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 66},
    ),
    "roberta": (hf.RobertaConfig, _BERT | {"type_vocab_size": 1}),
    "xlm-roberta": (hf.XLMRobertaConfig, _BERT | {"type_vocab_size": 1}),
    "albert": (hf.AlbertConfig, _BERT | {"embedding_size": 8, "hidden_dropout_prob": 0.1}),
    "gpt2": (hf.GPT2Config, {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 66, "pad_token_id": 2}),
    "llama": (hf.LlamaConfig, _LLAMA | {"tie_word_embeddings": True}),
    "llama3": (
        hf.LlamaConfig,
        _LLAMA | {"rope_parameters": _LLAMA3 | {"low_freq_factor": 0.1, "high_freq_factor": 1.0}},
    ),
    "t5": (hf.T5Config, _T5),
    "flan-t5": (hf.T5Config, _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": (hf.BartConfig, _BART),
    "camembert": (hf.CamembertConfig, _BERT | {"type_vocab_size": 1}),
    "electra": (hf.ElectraConfig, _BERT | {"embedding_size": 8}),
    "electra-decoder": (hf.ElectraConfig, _BERT | {"embedding_size": 16, "is_decoder": True}),
    "camembert-decoder": (hf.CamembertConfig, _BERT | {"type_vocab_size": 1, "is_decoder": True}),
    "mpnet": (hf.MPNetConfig, _BERT),
    "modernbert": (hf.ModernBertConfig, _MODERNBERT | {"classifier_pooling": "mean"}),
    "modernbert-biased": (hf.ModernBertConfig, _MODERNBERT | _BIASES | {"classifier_activation": "silu"}),
    "deberta-v3": (hf.DebertaV2Config, _DEBERTA_V3),
    "deberta-v2": (hf.DebertaV2Config, _DEBERTA_V3 | {"conv_kernel_size": 3, "conv_act": "gelu"}),
    "deberta-unshared": (hf.DebertaV2Config, _DEBERTA | {"type_vocab_size": 2, "legacy": False}),
    "qwen2": (hf.Qwen2Config, _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": (
        hf.Qwen3Config,
        _LLAMA | {"head_dim": 8, "rope_parameters": _YARN, "tie_word_embeddings": True},
    ),
    "mistral": (hf.MistralConfig, _WINDOWED),
    "gemma": (hf.GemmaConfig, _LLAMA | {"head_dim": 6}),
    "gemma2": (
        hf.Gemma2Config,
        _ALTERNATING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    ),
    "gemma3": (
        hf.Gemma3TextConfig,
        _ALTERNATING
        | {"sliding_window_pattern": 2, "rope_theta": 50.0, "rope_local_base_freq": 5.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "gemma3-both-ways": (hf.Gemma3TextConfig, _ALTERNATING | {"use_bidirectional_attention": True}),
    "gemma4": (hf.Gemma4TextConfig, _GEMMA4),
    "qwen3.5": (hf.Qwen3_5TextConfig, _QWEN3_5),
    "mixtral": (hf.MixtralConfig, _WINDOWED | {"num_local_experts": 4}),
    "qwen3-moe": (hf.Qwen3MoeConfig, _LLAMA | _EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3.5-moe": (hf.Qwen3_5MoeTextConfig, _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 12}),
    "mt5": (hf.MT5Config, _T5),
}
ENCODERS = ["modernbert", "deberta-v2", "deberta-v3", "electra", "mpnet", "camembert"]
DECODERS = ["qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3", "gemma4", "qwen3.5"]
DECODERS += ["mixtral", "qwen3-moe", "qwen3.5-moe"]
_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
_SIGLIP = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 4}
_GEMMA4_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_GEMMA4_VISION |= {"head_dim": 4, "position_embedding_size": 8}
TOWERS = {
    "gemma3": (hf.Gemma3Config, {"vision_config": _SIGLIP, "mm_tokens_per_image": 4}),
    "gemma4": (hf.Gemma4Config, {"vision_config": _GEMMA4_VISION}),
    "qwen3.5": (hf.Qwen3_5Config, {"vision_config": _QWEN_VISION}),
    "qwen3.5-moe": (hf.Qwen3_5MoeConfig, {"vision_config": _QWEN_VISION}),
}
NEWER = [*ENCODERS, *DECODERS, "mt5"]
_UNFRAMED = ("gpt2", "llama", "qwen", "mistral", "mixtral", "gemma")
CLASSES = {
    "classification": hf.AutoModelForSequenceClassification,
    "tagging": hf.AutoModelForTokenClassification,
    "question_answering": hf.AutoModelForQuestionAnswering,
    "masked_lm": hf.AutoModelForMaskedLM,
    "pretraining": hf.AutoModelForPreTraining,
    "causal_lm": hf.AutoModelForCausalLM,
    "seq2seq": hf.AutoModelForSeq2SeqLM,
    "features": hf.AutoModel,
}
# Where a kind of data is not named as its task, or as the head that it needs.
_TASKS = {"pairs": "classification", "pretraining": "masked_lm", "scored": "embedding"}
_HEADS = {"pairs": "classification", "embedding": "features", "scored": "features", "preference": "causal_lm"}
LABELS = {"classification": ["blue", "green", "red"], "tagging": ["B-x", "I-x", "O"]}


def language_task(family):
    if family.endswith(("t5", "bart", "bert2bert")):
        return "seq2seq"
    return "causal_lm" if family.startswith(_UNFRAMED) or family.endswith("decoder") else "masked_lm"


def _qwen_tokenizer():
    """transformers gives some Qwen models such a class, whatever was saved with it."""
    merges = [("Ġ", "w"), ("i", "n"), ("in", "g"), ("u", "s"), ("a", "s")]
    pieces = [*SPECIAL, *"Ġ0123456789.?abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    pieces += [f"<{number}>" for number in range(len(VOCABULARY) - len(pieces))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    names = {"unk_token": "[UNK]", "eos_token": "[SEP]", "pad_token": "[PAD]"}
    return hf.Qwen2Tokenizer(vocabulary, merges, chat_template=CHAT_TEMPLATE, **names)


def tokenizer(family):
    if family in ("qwen2", "qwen3.5-moe"):
        return _qwen_tokenizer()
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({word: index for index, word in enumerate(VOCABULARY)}, unk_token="[UNK]")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    ends = [("[CLS]", 0), ("[SEP]", 2)]
    if "t5" in family:
        backend.post_processor = processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B [SEP]", ends)
    elif family in ("roberta", "xlm-roberta", "bart", "camembert", "mpnet"):
        backend.post_processor = processors.RobertaProcessing(ends[1], ends[0], trim_offsets=False)
    elif not family.startswith(_UNFRAMED):
        backend.post_processor = processors.BertProcessing(ends[1], ends[0])
    names = dict(
        zip(["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"], SPECIAL, strict=True)
    )
    names |= {"eos_token": "[SEP]"} | ({"pad_token": "[SEP]"} if family == "gpt2" else {})
    segments = ["token_type_ids"] if family in ("bert", "albert", "electra", "deberta-unshared") else []
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", *segments, "attention_mask"],
        **names,
    )


def _model(family, head, changes):
    """`shallow=True` gives one layer, which halves the time to trace a step."""
    depths = ("num_hidden_layers", "n_layers", "n_layer", "num_layers", "decoder_layers")
    shallow = dict.fromkeys(depths, 1) if changes.pop("shallow", False) else {}

    def sized(sizes):
        return {name: shallow.get(name, size) for name, size in sizes.items()}

    if family == "bert2bert":
        halves = [hf.BertConfig(**IDS, **sized(_BERT)) for _ in range(2)]
        ids = {"decoder_start_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        return hf.EncoderDecoderModel(hf.EncoderDecoderConfig.from_encoder_decoder_configs(*halves, **ids))
    kind, sizes = FAMILIES[family]
    if changes.pop("with_tower", False):
        whole, towers = TOWERS[family]
        config = whole(text_config=copy.deepcopy(IDS | sizes), **copy.deepcopy(towers))
        return hf.AutoModelForImageTextToText.from_config(config)
    names = {"id2label": dict(enumerate(LABELS[head]))} if head in LABELS else {}
    model = CLASSES[head].from_config(kind(**copy.deepcopy(IDS | sized(sizes) | names | changes)))
    if family in ("flan-t5", "mt5") and head == "seq2seq":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def sentence(rng, shortest=1, longest=14):
    return [
        rng.choice(WORDS) + rng.choice(["", "", "", "s", "ing"])
        for _ in range(rng.randint(shortest, longest))
    ]


def _record(task, rng, number):
    words = sentence(rng)
    text = " ".join(words)
    if task == "tagging":
        return {"tokens": words, "tags": [LABELS[task][len(word) % 3] for word in words]}
    if task == "question_answering":
        context = sentence(rng, 4, 30)
        place = rng.randrange(len(context) - 1)
        answers = {
            "text": [" ".join(context[place : place + 2])],
            "answer_start": [len(" ".join([*context[:place], ""]))],
        }
        return {
            "id": str(number),
            "question": text[:12] + " ?",
            "context": " ".join(context),
            "answers": answers,
        }
    if task == "embedding":
        negatives = {f"negative_{place}": " ".join(sentence(rng)) for place in (1, 2)}
        return {"anchor": text, "positive": " ".join(words[:4] + sentence(rng, 1, 3))} | negatives
    if task == "scored":
        return {"sentence1": text, "sentence2": " ".join(sentence(rng)), "score": rng.randint(0, 10) / 2}
    if task == "preference":
        replies = {side: " " + " ".join(sentence(rng, 1, 6)) for side in ("chosen", "rejected")}
        return {"prompt": " ".join(words[:6])} | replies
    if task in ("causal_lm", "seq2seq"):
        return {"prompt": text, "target": " ".join(words[:4])}
    label = LABELS["classification"][number % 3]
    text = f"{WORDS[number % 3]} {text}"  # so that the label can be learnt
    if task == "pairs":
        return {"sentence1": text, "sentence2": " ".join(sentence(rng, 1, 6)), "label": label}
    return {"text": text, "label": label}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


class Zoo:
    def __init__(self, folder):
        self.folder = folder

    def model(self, family="bert", head="classification", **changes):
        """The folder of a checkpoint, which is cached under the names and values of `changes`."""
        digest = hashlib.sha256(repr(sorted(changes.items())).encode()).hexdigest()[:12]
        folder = self.folder / (f"{family}-{head}-{digest}" if changes else f"{family}-{head}")
        if not folder.exists():
            torch.manual_seed(0)
            model = _model(family, head, changes)
            with torch.no_grad():
                # Biases of zero and norms of one would hide a weight that is read under the wrong name.
                for name, weight in [*model.named_parameters(), *model.named_buffers()]:
                    if not name.endswith(("inv_freq", "embed_scale")) and weight.is_floating_point():
                        weight.add_(torch.randn_like(weight) * 0.15)
                    if name.endswith("A_log"):  # Its usual values would forget a token at once.
                        weight.sub_(4)
                    if family == "gemma4" and name.endswith("q_norm.weight"):
                        weight.mul_(0.3)  # It scales no scores, so its real norms are small too.
            model.save_pretrained(folder)
            is_qwen_class = family.startswith("qwen") and hasattr(model.config, "vision_config")
            (_qwen_tokenizer() if is_qwen_class else tokenizer(family)).save_pretrained(folder)
        return str(folder)

    def records(self, task, rows=21):
        rng = random.Random(rows)
        return [_record(task, rng, number) for number in range(rows)]

    def data(self, task="classification", rows=21):
        if task not in ("masked_lm", "pretraining", "text"):
            return write_jsonl(self.folder / f"{task}-{rows}.jsonl", self.records(task, rows))
        rng, path = random.Random(rows), self.folder / f"text-{rows}.txt"
        lines = [
            " ".join(sentence(rng) + ["."]) + "\n" * (1 + (number % 5 == 4)) for number in range(2 * rows)
        ]
        path.write_text("".join(lines))
        return str(path)

    def job(self, task="classification", family=None, rows=21, shallow=False, **settings):
        """The settings of a short job. `Scope_name` stands for `Scope.name`."""
        head = _HEADS.get(task, task)
        family = family or {"causal_lm": "gpt2", "seq2seq": "t5"}.get(head, "bert")
        return {
            "Run_task": _TASKS.get(task, task),
            "Model_name": self.model(family, head, shallow=True) if shallow else self.model(family, head),
            "Data_train": self.data(task, rows),
            "Data_max_length": 32,
            "Training_batch_size": 8,
            "Training_steps": 5,
            "Training_log_every": 1,
            "Optimizer_learning_rate": 3e-3,
            "Training_report_replies": 0,  # Tracing generation would take as long as the rest of the job.
            "Hardware_xla": False,
            "Generation_max_new_tokens": 5,
            "MaskedLM_sentence_objective": "sentence_order" if task == "pretraining" else None,
        } | settings
