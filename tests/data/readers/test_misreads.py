"""Files that look like something else. Each is read rightly, or refused with the setting that decides."""

import random

import pytest

from tests.support.reading import cells
from trainer.config import Data
from trainer.data.readers import holds_records
from trainer.errors import UserError

ROWS = [
    f'"Parcel {number} has not come, where is it?",{("late", "lost")[number % 2]}' for number in range(12)
]


def lines(*parts):
    return "\n".join(parts) + "\n"


def test_an_escaped_quote_leaves_other_backslashes_alone(save):
    path = save(lines("text,label", r'"she wrote \"no\", twice",a', r'"see D:\notes\today",b', r'"a\nb",a'))
    assert [row[0] for row in cells(path)] == ['she wrote "no", twice', r"see D:\notes\today", r"a\nb"]


def test_a_writer_that_escapes_backslashes_too_is_followed(save):
    path = save(lines("text,label", r'"she wrote \"no\", twice",a', r'"see D:\\notes",b'))
    assert [row[0] for row in cells(path)] == ['she wrote "no", twice', r"see D:\notes"]


@pytest.mark.parametrize("second", ["label,text", "Label,Text", "text,category"])
def test_a_second_header_never_becomes_a_row(save, second):
    with pytest.raises(UserError, match="line 7( is a second header|.*could be column names)"):
        cells(save(lines("text,label", *ROWS[:5], second, 'lost,"It is gone."')))


def test_a_row_of_column_like_words_drops_none_above_it(save):
    path = save(lines(*ROWS[:6], "Description,question", *ROWS[6:]))
    with pytest.raises(UserError, match="line 7.*Data.header"):
        cells(path)
    assert len(cells(path, header=False)) == 13


ENGLISH = ["the river rose by 1,200 mm", "nobody left the valley", "it rained all week", "the bridge held"]
CHINESE = ["河水涨得很快", "村里的人都没有离开", "雨下了整整一个星期", "那座老桥还在", "孩子们照常去上学"]


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize(("clauses", "commas", "stop"), [(ENGLISH, [",", ", "], "."), (CHINESE, [","], "。")])
def test_prose_with_commas_is_no_table(save, seed, clauses, commas, stop):
    rng = random.Random(seed)
    comma = rng.choice(commas)
    texts = [comma.join(rng.sample(clauses, rng.choice([2, 2, 3]))) + stop for _ in range(rng.randint(1, 6))]
    path = save(lines(*texts), "prose.txt")
    assert not holds_records(path, Data())
    assert cells(path) == [[text] for text in texts]
