"""A sentence's words as the tokens that transformers gives them with `is_split_into_words=True`."""

import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from trainer.hub.pretrained import Pretrained


def expect_split_words(source: Pretrained) -> None:
    """Byte-level tokenizers learnt words with the space before them. The export's is set to add it too."""
    source.tokenizer_digest  # noqa: B018  # A job's identity holds the tokenizer as it was stored.
    tokenizer = source.tokenizer
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = True
        tokenizer.add_prefix_space = True
        tokenizer.init_kwargs["add_prefix_space"] = True
        return
    if not isinstance(backend.decoder, decoders.ByteLevel):
        return
    if type(tokenizer) is not transformers.PreTrainedTokenizerFast:
        return  # such as Qwen's, whose class builds its normalizer anew when the export is loaded
    probe = backend.encode("a", add_special_tokens=False)
    if not backend.decode(probe.ids).startswith(" "):
        # Llama 3's splits by a pattern first, so its own setting would put a space before every piece.
        earlier = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])
