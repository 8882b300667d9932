"""When two names are the same, how names are ordered, and the names of the three sets."""

import re
import unicodedata
from functools import cache
from typing import Any

TRAIN = ["train", "training"]
VALIDATION = ["val", "valid", "validation"]
TEST = ["test", "testing"]
SPLITS = [*TRAIN, *VALIDATION, *TEST]
MISSING = re.compile(r"\?+|na|n/a|<na>|nan|null|#n/a|#name\?|#[a-z/0]+!", re.IGNORECASE)

PERSON = "patient|subject|participant|person|donor|volunteer|individual|mrn|pid"
SPECIMEN = "lesion|case|study|slide|specimen|biopsy|visit|exam|encounter|accession|series"
ID_WORD = "id|ids|no|nr|num|number|name|code|key|ref|hash|index|identifier|uid|uuid|instance"
ID_WORD += "|deid|deidentified|anon|anonymous|anonymi[sz]ed|pseudo|pseudonym|unique|study"


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()  # macOS stores accents apart from letters


@cache
def spelling_key(name: str) -> str:
    """Equal for Cat and "cat.", or for 1, 01 and 1.0."""
    if len(name) > 1:
        name = " ".join(unicodedata.normalize("NFKC", name).split())
        name = "".join(filter(str.isprintable, name)).rstrip(".") or name
    if re.fullmatch(r"[+-]?\d{1,99}([.,]0*)?", name):
        return str(int(re.split("[.,]", name)[0]))
    return name.casefold()


def natural_key(path: str) -> list[Any]:
    """Sorts 2 before 10, and a folder's files together."""
    pieces: list[Any] = re.split(r"(\d+)", clean(path).casefold().replace("/", "\0"))
    pieces[1::2] = map(int, pieces[1::2])
    return pieces


def split_named(name: str) -> str:
    """The split that a name such as Train or seg_test stands for, or ""."""
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in words if word in SPLITS), "")


def names_ids_of(header: str, things: str = f"{PERSON}|{SPECIMEN}") -> bool:
    """True of patient_no and of "Slide ID", and not of "patient age"."""
    letters = re.sub(r"[\W_]", "", header.casefold())
    return bool(re.fullmatch(f"({ID_WORD})*({things})({ID_WORD})*", letters))
