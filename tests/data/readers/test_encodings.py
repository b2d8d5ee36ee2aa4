"""Text is UTF-8, or what its byte-order mark or Data.encoding says. Anything else is refused at its line."""

import pytest

from tests.support.reading import cells
from trainer.errors import UserError

WESTERN = ["Le café était déjà fermé à midi.", "Die Größe paßt überhaupt nicht.", "“Très bien” – 20 €"]
POLISH = ["Przesyłka dotarła późno i była uszkodzona.", "Dziękuję za szybką odpowiedź.", "Źle, że już."]
RUSSIAN = ["Посылка пришла вовремя, всё работает.", "Очень плохое качество, не советую.", "Спасибо большое."]
CHINESE = ["包裹按时送到了，质量很好。", "客服的态度不太好，我很失望。", "价格便宜，下次还会再买。"]
JAPANESE = ["荷物は時間どおりに届きました。", "品質があまり良くなかったです。", "また買いたいと思います。"]


def table(texts):
    return "text\tlabel\n" + "".join(f"{each}\t{number % 2}\n" for number, each in enumerate(texts))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("setting", [None, "cp1252"])
def test_a_byte_order_mark_gives_the_encoding(save, encoding, setting):
    path = save("\ufeff" + table(WESTERN + CHINESE), encoding=encoding)
    assert [row[0] for row in cells(path, encoding=setting)] == WESTERN + CHINESE


@pytest.mark.parametrize(
    ("texts", "encoding", "line"),
    [
        (["a film", "naïve", "£5"], "cp1252", 3),
        (WESTERN, "cp1252", 2),
        (POLISH, "cp1250", 2),
        (RUSSIAN, "cp1251", 2),
        (CHINESE, "gbk", 2),
        (JAPANESE, "shift_jis", 2),
        (["plain words", "and more"], "utf-16-le", 1),
        (["plain words", "and more"], "utf-32-be", 1),
    ],
)
def test_any_other_encoding_needs_its_setting(save, texts, encoding, line):
    path = save(table(texts), encoding=encoding)
    with pytest.raises(UserError, match=f"line {line} is not.*Data.encoding"):
        cells(path)
    assert [row[0] for row in cells(path, encoding=encoding)] == texts


@pytest.mark.parametrize("rows", [1, 20_000])
def test_one_foreign_byte_is_refused_at_its_own_line(save, rows):
    mixed = table(["café \ufffd"] * rows).encode() + "thé\t0\n".encode("cp1252")
    with pytest.raises(UserError, match=f"line {rows + 2} is not utf-8.*Data.encoding"):
        cells(save(mixed))


def test_the_setting_is_followed_whatever_the_bytes_look_like(save):
    assert cells(save("text\né\n"), encoding="cp1252") == [["Ã©"]]
    assert cells(save("text\na\0\0\0b\n"), encoding="utf-8") == [["a\0\0\0b"]]


def test_a_stray_zero_byte_is_text(save):
    assert cells(save("text\na\0\n")) == [["a\0"]]
