"""A table as Markdown, CSV and LaTeX. Names that users chose stay text in all three."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

ACROSS = 4  # columns of figures that fit a page
PAGE = 345  # points: the text width of LaTeX's article class
LETTER, GAP = 5.3, 12  # points: a letter at the normal size, and the space between columns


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
    return "\n".join([f"## {table.caption}", "", *lines, *note, ""])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    # A spreadsheet would run a cell that starts like a formula.
    csv.writer(text).writerows(written(table, lambda cell: re.sub(r"^(?=[=+@-])", "'", cell), "{}"))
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
    found = []
    for dataset, same in groupby(enumerate(table.titles, 1), key=lambda pair: pair[1][0]):
        own = [j for j, _ in same]
        found += [(dataset, own[i : i + ACROSS]) for i in range(0, len(own), ACROSS)]
    return found


def wrapping(share: float) -> str:
    """A column that takes this share of the line, gaps included."""
    return rf"p{{\dimexpr{share - 0.0005:.3f}\linewidth-2\tabcolsep}}"


def words_in_latex(cells: list[list[str]]) -> list[str]:
    """A table of sentences: each row is a paragraph, in which the headers name its parts."""
    header, *rows = cells
    lines = [rf"{{\scriptsize\begin{{tabular}}{{{wrapping(0.08)}{wrapping(0.92)}}}", r"\toprule"]
    for first, *rest in rows:
        pairs = zip(header[1:], rest, strict=True)
        parts = [rf"\emph{{{name.capitalize()}:}} {text}." for name, text in pairs if text]
        lines.append(rf"{first} & \raggedright {' '.join(parts)} \tabularnewline\addlinespace")
    return lines


def figures_in_latex(table: Table, cells: list[list[str]]) -> list[str]:
    plain, stacked = written(table, str, "{}"), blocks(table)
    for j, (_, split) in enumerate(table.titles, 1):
        plain[0][j], cells[0][j] = split, latex_text(split)
    across = max(len(columns) for _, columns in stacked)

    def take(row: list[str], columns: list[int]) -> list[str]:
        return [row[0], *(row[j] for j in columns), *[""] * (across - len(columns))]

    texts = zip(*(take(row, columns) for _, columns in stacked for row in plain), strict=True)
    points = [LETTER * max(map(len, column)) + GAP for column in texts]
    size, spec, before, end = "", f"l{'r' * across}", [""] * (1 + across), r" \\"
    first = min(0.3, 0.92 * points[0] / PAGE)
    longest_title = LETTER * max(len(dataset) for dataset, _ in stacked) + GAP
    if max(sum(points), points[0] + longest_title) > PAGE:  # smaller type, and text that wraps
        spec = wrapping(first) + wrapping((1 - first) / across) * across
        size, end = r"\footnotesize\setlength{\tabcolsep}{3pt}", r" \tabularnewline"
        before = [r"\raggedright ", *[r"\raggedleft "] * across]

    lines = [rf"{{{size}\begin{{tabular}}{{{spec}}}"]
    for dataset, columns in stacked:
        span = len(columns)
        title = wrapping(span * (1 - first) / across) if size else "c"
        lines.append(r"\midrule" if lines[1:] else r"\toprule")
        lines.append(
            rf" & \multicolumn{{{span}}}{{{title}}}{{\centering {latex_text(dataset)}}} \\"
        )
        lines.append(rf"\cmidrule(l){{2-{span + 1}}}")
        for i, row in enumerate(cells):
            pairs = zip(before, take(row, columns), strict=True)
            lines.append(" & ".join(start + text for start, text in pairs) + end)
            if i == 0:
                lines.append(r"\midrule")
    return lines


def as_latex(table: Table) -> str:
    cells = written(table, latex_text, r"\textbf{{{}}}")
    body = figures_in_latex(table, cells) if table.titles else words_in_latex(cells)
    remarks = [table.caption, table.note, r"It needs \usepackage{booktabs}."]
    top = [f"% {' '.join(remark.split())}" for remark in remarks if remark]
    return "\n".join([*top, *body, r"\bottomrule", r"\end{tabular}}", ""])
