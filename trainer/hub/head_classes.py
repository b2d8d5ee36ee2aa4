"""What transformers and PEFT call each kind of head. A kind has the name of the task that trains it."""

CLASS_SUFFIXES: dict[str, tuple[str, ...]] = {
    "classification": ("ForSequenceClassification",),
    "tagging": ("ForTokenClassification",),
    "question_answering": ("ForQuestionAnswering",),
    "masked_lm": ("ForMaskedLM", "ForPreTraining"),
    "causal_lm": (
        *("ForCausalLM", "LMHeadModel"),
        *(f"{family}ForConditionalGeneration" for family in ("Gemma3", "Gemma4", "Qwen3_5", "Qwen3_5Moe")),
    ),
    "seq2seq": ("ForConditionalGeneration", "EncoderDecoderModel"),
}
PEFT_TASK_TYPES: dict[str, str] = {
    "classification": "SEQ_CLS",
    "tagging": "TOKEN_CLS",
    "question_answering": "QUESTION_ANS",
    "causal_lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
}
# The heads that predict labels, with the modules that PEFT always trains and saves in full for each.
LABEL_HEAD_MODULES: dict[str, list[str]] = {
    "classification": ["classifier", "score"],
    "tagging": ["classifier", "score"],
    "question_answering": ["qa_outputs"],
}


def head_kind_of_class(class_name: str) -> str | None:
    """Returns None for a class without a head, such as BertModel."""
    return next((kind for kind, suffixes in CLASS_SUFFIXES.items() if class_name.endswith(suffixes)), None)
