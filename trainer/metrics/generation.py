"""BLEU, chrF and ROUGE. Where a script has no spaces between its words, each character counts as one."""

from collections.abc import Sequence

import regex

ROUGE = ("rouge1", "rouge2", "rougeL")

_OTHER_UNSPACED = (
    r"\p{Hiragana}\p{Katakana}\N{KATAKANA-HIRAGANA PROLONGED SOUND MARK}"
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
_UNSPACED = rf"\p{{Han}}{_OTHER_UNSPACED}"
_WIDE_PUNCTUATION = r"\u3001-\u303f\u30fb\uff01-\uff0f\uff1a-\uff20\uff5b-\uff65"
_SEPARATE_CHARACTER = regex.compile(f"[{_UNSPACED}{_WIDE_PUNCTUATION}]")
_HAN = regex.compile(r"\p{Han}")
_NOT_CHINESE = regex.compile(f"[{_OTHER_UNSPACED}]")
# Vowel signs are marks, not letters, and Persian has joiners inside its words.
_WORD = regex.compile(
    rf"[[{_UNSPACED}]&&[\p{{L}}\p{{M}}\p{{N}}]]"
    rf"|[\p{{L}}\p{{N}}][[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d]--[{_UNSPACED}]]*",
    regex.VERSION1,
)


class Rouge:
    def __init__(self) -> None:
        from rouge_score.rouge_scorer import RougeScorer  # slow to import, and needed only here

        self._scorer = RougeScorer(ROUGE, tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        """The scorer's own splitter drops every letter outside ASCII."""
        return _WORD.findall(text.lower())

    def score_pair(self, reference: str, text: str) -> list[float]:
        """The F-measures, in the order of `ROUGE`."""
        scores = self._scorer.score(reference, text)
        return [scores[name].fmeasure for name in ROUGE]


def _are_chinese(references: Sequence[str]) -> bool:
    with_han = sum(_HAN.search(text) is not None for text in references)
    with_others = sum(_NOT_CHINESE.search(text) is not None for text in references)
    return with_han > len(references) / 2 and with_others < len(references) / 20


def corpus_scores(texts: Sequence[str], references: Sequence[str], lowercase: bool) -> dict[str, float]:
    import sacrebleu  # slow to import, and needed only here

    chrf = sacrebleu.CHRF(lowercase=lowercase).corpus_score(texts, [references])
    splitter = "zh" if _are_chinese(references) else "13a"
    if splitter == "13a":  # This tokenizer splits only at spaces and ASCII punctuation.
        texts = [_SEPARATE_CHARACTER.sub(r" \g<0> ", text) for text in texts]
        references = [_SEPARATE_CHARACTER.sub(r" \g<0> ", text) for text in references]
    bleu = sacrebleu.BLEU(lowercase=lowercase, force=True, tokenize=splitter)
    return {"bleu": bleu.corpus_score(texts, [references]).score, "chrf": chrf.score}
