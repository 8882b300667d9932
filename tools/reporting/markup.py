"""A table as Markdown, CSV and LaTeX. Names that users chose stay text in all three."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from fedmto_support.messages import as_text

ACROSS = 4  # columns of figures that fit a page


@dataclass
class Table:
    name: str
    caption: str
    rows: list[list[str]]  # the header first
    bold: set[tuple[int, int]] = field(default_factory=set)
    daggers: set[tuple[int, int]] = field(default_factory=set)
    note: str = ""
    titles: list[tuple[str, str]] = field(default_factory=list)  # each column's data and split


def written(table: Table, escape: Callable[[str], str], bold: str, dagger: str) -> list[list[str]]:
    def cell(i: int, j: int, text: str) -> str:
        text = escape(" ".join(text.split()))
        if (i, j) in table.bold:
            return bold.format(text)
        return text + dagger if (i, j) in table.daggers else text

    return [[cell(i, j, text) for j, text in enumerate(row)] for i, row in enumerate(table.rows)]


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", text)


def as_markdown(table: Table) -> str:
    header, *rows = written(table, markdown_text, "**{}**", " †")
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    note = ["", markdown_text(table.note)] if table.note else []
    return "\n".join([f"## {markdown_text(table.caption)}", "", *lines, *note, ""])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(written(table, as_text, "{}", ""))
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
LATEX |= {"†": r"$\dagger$"}
LATEX |= {"[": "{[}", "*": "{*}"}  # after \\, these would be its options


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX)).replace("--", "-{}-")


def blocks(table: Table) -> list[tuple[str, list[int]]]:
    """The columns in blocks of one data set, which LaTeX stacks so that they fit a page."""
    found = []
    titles = table.titles or [("", "")] * (len(table.rows[0]) - 1)
    for dataset, same in groupby(enumerate(titles, 1), key=lambda pair: pair[1][0]):
        columns = [j for j, _ in same]
        found += [(dataset, columns[i : i + ACROSS]) for i in range(0, len(columns), ACROSS)]
    return found


def as_latex(table: Table) -> str:
    """Equal columns that share the line and wrap their text, so that nothing need be measured."""
    cells = written(table, latex_text, r"\textbf{{{}}}", r"$^\dagger$")
    stacked = blocks(table)
    for j, (_, split) in enumerate(table.titles, 1):
        cells[0][j] = latex_text(split)
    across = max(len(columns) for _, columns in stacked)
    column = rf"p{{\dimexpr\linewidth/{across + 1}-2\tabcolsep}}"
    wide = rf"\multicolumn{{{across + 1}}}{{p{{\dimexpr\linewidth-2\tabcolsep}}}}"
    lines = [r"% It needs \usepackage{booktabs}."]
    lines.append(r"{\footnotesize\setlength{\tabcolsep}{3pt}%")
    lines.append(rf"\begin{{tabular}}{{{column * (across + 1)}}}")
    for number, (dataset, columns) in enumerate(stacked):
        lines.append(r"\midrule" if number else r"\toprule")
        if dataset:
            lines.append(rf"{wide}{{{latex_text(dataset)}}} \\")
        for i, row in enumerate(cells):
            texts = (rf"\raggedright {row[j]}" for j in (0, *columns))
            lines.append(" & ".join(texts) + r" \tabularnewline" + ("" if i else r"\midrule"))
    caption = latex_text(f"{table.caption}. {table.note}")
    return "\n".join([*lines, r"\bottomrule", rf"{wide}{{{caption}}}", r"\end{tabular}}", ""])
