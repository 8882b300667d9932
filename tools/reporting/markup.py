"""A table as Markdown, CSV and LaTeX. Names that users chose stay text in all three."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from fedmto_support.records import as_text

ACROSS = 4  # columns of figures that fit a page


@dataclass
class Table:
    name: str
    caption: str
    rows: list[list[str]]  # the header first
    bold: set[tuple[int, int]]
    note: str = ""
    titles: list[tuple[str, str]] = field(default_factory=list)  # each column's data and split


def written(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    def cell(i: int, j: int, text: str) -> str:
        text = escape(" ".join(text.split()))
        return bold.format(text) if (i, j) in table.bold else text

    return [[cell(i, j, text) for j, text in enumerate(row)] for i, row in enumerate(table.rows)]


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", text)


def as_markdown(table: Table) -> str:
    header, *rows = written(table, markdown_text, "**{}**")
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    note = ["", markdown_text(table.note)] if table.note else []
    return "\n".join([f"## {markdown_text(table.caption)}", "", *lines, *note, ""])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(written(table, as_text, "{}"))
    return text.getvalue()


def greek() -> dict[str, str]:
    """pdfLaTeX has these only as mathematics, and lacks those that look like Latin letters."""
    letters = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΥΧο", "ABEZHIKMNOPTYXo", strict=True))
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":
        name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
        letters[letter] = rf"$\{name.title() if letter.isupper() else name.lower()}$"
    return letters


LATEX = {char: rf"\{char}" for char in "&%$#_{}"} | greek()
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
LATEX |= {"±": r"$\pm$", "≤": r"$\le$", "≥": r"$\ge$", "−": "$-$", "ς": r"$\varsigma$"}
LATEX |= {"[": "{[}", "*": "{*}"}  # after \\, these would be its options


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX)).replace("--", "-{}-")


def blocks(table: Table) -> list[tuple[str, list[int]]]:
    """The columns in blocks of one data set, which LaTeX stacks so that they fit a page."""
    found, titles = [], table.titles or [("", "")] * (len(table.rows[0]) - 1)
    for dataset, same in groupby(enumerate(titles, 1), key=lambda pair: pair[1][0]):
        own = [j for j, _ in same]
        found += [(dataset, own[i : i + ACROSS]) for i in range(0, len(own), ACROSS)]
    return found


def as_latex(table: Table) -> str:
    """Equal columns that share the line and wrap their text, so that nothing need be measured."""
    cells, stacked = written(table, latex_text, r"\textbf{{{}}}"), blocks(table)
    for j, (_, split) in enumerate(table.titles, 1):
        cells[0][j] = latex_text(split)
    across = max(len(columns) for _, columns in stacked)
    column = rf"p{{\dimexpr\linewidth/{across + 1}-2\tabcolsep}}"
    remarks = [table.caption, table.note, r"It needs \usepackage{booktabs}."]
    lines = [f"% {' '.join(remark.split())}" for remark in remarks if remark]
    lines.append(r"{\footnotesize\setlength{\tabcolsep}{3pt}%")
    lines.append(rf"\begin{{tabular}}{{{column * (across + 1)}}}")
    for number, (dataset, columns) in enumerate(stacked):
        lines.append(r"\midrule" if number else r"\toprule")
        if dataset:
            whole = r"p{\dimexpr\linewidth-2\tabcolsep}"
            lines.append(rf"\multicolumn{{{across + 1}}}{{{whole}}}{{{latex_text(dataset)}}} \\")
        for i, row in enumerate(cells):
            texts = (rf"\raggedright {row[j]}" for j in (0, *columns))
            lines.append(" & ".join(texts) + r" \tabularnewline" + ("" if i else r"\midrule"))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", ""])
