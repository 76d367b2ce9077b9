"""Reads the CSV of Spark, which writes a quote inside a cell as \" where other programs double it.

Arrow's `escape_char` would take the backslashes out of unquoted cells too, and must be chosen for the whole file.
"""

import re

from aiotf._scoring.read.header import Header
from aiotf._scoring.read.source import InputFile

# A quoted cell without its closing quote, in each of the two styles.
_DOUBLING = r'"[^"]*(?:""[^"]*)*'
_ESCAPING = r'"[^"\\]*(?:\\[\s\S][^"\\]*)*'


def double_escaped_quotes(text: str, may_hold: bool, header: Header, source: InputFile) -> tuple[str, str]:
    """Rewrites each row that is well-formed only if a backslash escapes a quote.

    If `may_hold`, a last row that ends inside quotes is returned apart, to go before the next piece of text.
    """
    separator, others = re.escape(header.dialect.separator), len(header.table.names) - 1
    usual, escaped = (rf'(?:{opened}"|[^"{separator}\r\n]*)' for opened in (_DOUBLING, _ESCAPING))
    end = r"\Z" if may_hold else "(?!)"  # The second never matches.
    readings = (  # The first that fits counts, so a row that is well-formed in the usual way stays as it is.
        rf"{usual}(?:{separator}{usual}){{{others}}}[\r\n]",
        rf"(?P<open>(?:{usual}{separator})*{_DOUBLING}{end})",
        rf"(?P<escaped>{escaped}(?:{separator}{escaped}){{{others}}}[\r\n])",
        rf"(?P<open_escaped>(?:{escaped}{separator})*{_ESCAPING}{end})",
        r"[^\r\n]*[\r\n]",
    )
    rows: list[str] = []
    for found in re.finditer("|".join(readings), text):
        if found["open"] or found["open_escaped"]:
            return "".join(rows), found[0]
        if found["escaped"]:
            source.notices.correction = "it misread quotes that a backslash escapes"
            notice = "a backslash before a quote is read as an escape, as Spark writes it. --quoting turns that off."
            source.notices.say("escapes", f"{source.part.label}: {notice}")
        rows.append(re.sub(f'{_ESCAPING}"', _doubled, found[0]) if found["escaped"] else found[0])
    return "".join(rows), ""


def _doubled(cell: re.Match[str]) -> str:
    return '"' + re.sub(r'\\(["\\])', r"\1", cell[0][1:-1]).replace('"', '""') + '"'
