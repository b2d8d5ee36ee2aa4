"""Which encoding a text file has. The whole file counts: its first accent may be on the last line."""

import codecs
import re
from pathlib import Path

from trainer.data.readers.sources import open_bytes
from trainer.errors import UserError

_CHUNK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_LINE_WITH_ACCENTS = re.compile(rb"(?<![^\r\n])[^\r\n\x80-\xff]*[\x80-\xff][^\r\n]*")
# What other code pages look like when read as Windows-1252: long runs of accents (Cyrillic, CJK),
# capitals after small letters (Mac Roman) and symbols inside words (Central European).
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f\xa0]{4,}|[À-ÿ]{3,}|\ufffd|[a-z][À-ÖØ-ÞŽŠŒŸ]|[A-Za-z][³¹¿¾¼±¶¥ˆ‡‰ƒ‚„†‹›¤¦¨¯¸][a-z]"
)


def detect_encoding(file: Path, chosen: str | None) -> str:
    """A byte-order mark wins over the setting, which may be meant for another of the job's files."""
    with open_bytes(file) as stream:
        start = stream.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if chosen:
        try:
            "a".encode(chosen)
        except (LookupError, ValueError):
            raise UserError(
                f'Data.encoding is "{chosen}", which is no encoding. Try "utf-8", "utf-16" or "cp1252".'
            ) from None
        return chosen
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) / 50, 3) and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    if len(re.findall(rb"[\x01-\x08\x0e-\x1a]", start)) > max(len(start) / 20, 4):
        raise UserError(
            f"{file} is not text. Save it as CSV, TSV, JSON, JSON Lines, Parquet, xlsx or plain text, "
            "or set Data.encoding if it is text in an unusual encoding."
        )
    return "utf-8" if _is_utf8(file) else _legacy_encoding(file)


def _is_utf8(file: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with open_bytes(file) as stream:
        try:
            while chunk := stream.read(_CHUNK):
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return True


def _legacy_encoding(file: Path) -> str:
    evidence = bytearray()
    valid = invalid = 0
    with open_bytes(file) as stream:
        while chunk := stream.read(_CHUNK) + stream.readline(_CHUNK):
            for line in _LINE_WITH_ACCENTS.findall(chunk):
                try:
                    line.decode()
                    valid += 1
                except UnicodeDecodeError:
                    invalid += 1
                    if len(evidence) < 100_000:
                        evidence += line[:10_000] + b"\n"
    western = evidence.decode("cp1252", errors="replace")
    odd = sum(map(len, _NOT_WESTERN.findall(western)))
    is_western = odd <= len(re.findall(r"[^\0-\x7f]", western)) / 5
    # Legacy text is rarely valid UTF-8 by chance, so more than a trace of it means a mixture.
    if valid >= invalid or (is_western and valid > invalid / 100):
        raise UserError(
            f"{file.name} line {undecodable_line(file, 'utf-8')} is not UTF-8, but other lines are. "
            "Repair that line and save the whole file as UTF-8, or set Data.encoding."
        )
    if is_western:
        return "cp1252"
    import charset_normalizer  # Slow to import, and needed only for this message.

    guess = charset_normalizer.from_bytes(bytes(evidence)).best()
    raise UserError(
        f"{file.name} line {undecodable_line(file, 'utf-8')} is neither UTF-8 nor Western European text. "
        f'Save the file as UTF-8, or set Data.encoding (a guess: "{guess.encoding if guess else "cp1250"}").'
    )


def undecodable_line(file: Path, encoding: str) -> int:
    decoder = codecs.getincrementaldecoder(encoding)(errors="surrogateescape")
    number = 1
    with open_bytes(file) as stream:
        while chunk := stream.read(4096):
            try:
                text = decoder.decode(chunk)
            except UnicodeError:
                break
            bad = re.search("[\udc80-\udcff]", text)
            number += text.count("\n", 0, bad.start() if bad else None)
            if bad:
                break
    return number
