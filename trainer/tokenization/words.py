"""Makes single words tokenise as they do with transformers' `is_split_into_words=True`."""

import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from trainer.hub.pretrained import Pretrained


def expect_split_words(source: Pretrained) -> None:
    """Makes a byte-level tokenizer, and so the export's, add the space that its words were trained with."""
    source.tokenizer_digest  # noqa: B018  # Cache the digest now, since it must cover the stored tokenizer.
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
        return  # A class such as Qwen's rebuilds its normalizer on loading, and would lose the change.
    probe = backend.encode("a", add_special_tokens=False)
    if not backend.decode(probe.ids).startswith(" "):
        # Llama 3's tokenizer splits by a pattern first, so add_prefix_space would affect every piece.
        earlier = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])
