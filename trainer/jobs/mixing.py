"""The datasets of a mixture's sources, joined as one."""

from collections.abc import Iterator, Sequence

import numpy as np

from trainer.data.dataset import SOURCE, Dataset
from trainer.data.examples import HELD_OUT, RECORDS_A_CHUNK, Examples, stream_of
from trainer.errors import UserError

_OF_RECORDS = {"examples/record"}  # blocks of running text have none
_WHERE_ABSENT = {"tokens/learnt": 1, "tokens/types": 0, HELD_OUT: -1}


def _shared_fields(sources: Sequence[Dataset]) -> set[str]:
    each = [set(source.examples.fields) for source in sources]
    uneven = set.union(*each) - set.intersection(*each)
    for field in sorted(uneven - _OF_RECORDS - set(_WHERE_ABSENT)):
        having, lacking = (
            [one.split.path for one in sources if (field in one.examples.fields) == has]
            for has in (True, False)
        )
        raise UserError(
            f"{having[0]} and {lacking[0]} give different kinds of example: only the first has {field}. "
            "Remove one from Data.mixture."
        )
    return set.union(*each) - (uneven & _OF_RECORDS)


def joined_chunks(sources: Sequence[Dataset]) -> Iterator[Examples]:
    """All their examples in order, each with the number of its source."""
    wanted = sorted(_shared_fields(sources))
    rows_before = 0
    for number, source in enumerate(sources):
        count = len(source.examples)
        for start in range(0, count, RECORDS_A_CHUNK):
            chunk = source.examples.take(np.arange(start, min(start + RECORDS_A_CHUNK, count)))
            fields = {name: chunk.fields[name] for name in wanted if name in chunk.fields}
            for name in set(wanted) - set(fields):
                size = len(chunk) if name == HELD_OUT else chunk.lengths[stream_of(name)].sum()
                fields[name] = np.full(size, _WHERE_ABSENT[name], np.int32)
            if "examples/record" in fields:
                fields["examples/record"] = fields["examples/record"] + rows_before
            yield Examples(fields, chunk.lengths).updated({SOURCE: np.full(len(chunk), number)})
        rows_before += source.split.rows
