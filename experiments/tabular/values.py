"""Pure functions that normalize and parse column names and field values.

>>> parse_value("1,0") == parse_value(" TRUE"), split_multivalue("mel, bcc")
(True, ['mel, bcc', 'mel', 'bcc'])
"""

import difflib
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal

Value = Decimal | str

MISSING = -1  # The code of a missing value.
MISSING_TOKENS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "unknown", "{}", "[]", "()")
BINARY_CATEGORIES = ["no", "yes"]
BOOLEAN_CODES = {"1": 1, "true": 1, "yes": 1, "0": 0, "-1": 0, "false": 0, "no": 0}
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".heic", ".heif"),
)

DIRECTORY_SPLIT_CODES = {
    **dict.fromkeys(["train", "training", "trainset", "trainingset"], 0),
    **dict.fromkeys(["val", "valid", "validation", "valset", "validationset"], 1),
    **dict.fromkeys(["test", "testing", "testset"], 2),
}
SPLIT_CODES = {  # A column accepts more spellings than a directory name does.
    **DIRECTORY_SPLIT_CODES,
    **dict.fromkeys(["validate", "dev", "development", "tune", "tuning"], 1),
    **dict.fromkeys(["eval", "evaluation", "holdout", "hold-out", "heldout", "held-out"], 2),
    **{"0": 0, "1": 1, "2": 2},
}

SPLIT_COLUMN_NAMES = ("split", "partition")
CLASS_COLUMN = "class"  # Filled from the names of class directories.
GROUP_COLUMN = "group"  # Left blank in the CSV file that `tadet slices` writes for annotation.
TRAINED_ON_COLUMN = "trained_on"  # Marks the rows of a model's training set.
NO_GROUPS_MESSAGE = (
    "Fairness is measured between groups: pass their column as --protected. Without group labels, "
    "`tadet slices` finds the rows on which a model fails, and writes a CSV file to annotate."
)

NUMBER_PATTERN = r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?"
THOUSANDS_PATTERN = r"[+-]?[1-9]\d{0,2}(,\d{3})+"  # With one comma, it may also be a decimal.
FILE_COLUMN_PATTERN = (
    r"^(f|file|image|img|photo|picture|pic|jpg|png|sample|path|name|url|index|id|s|\W)+$"
)
KEY_COLUMN_PATTERN = r"(^|[\W_])(?i:u{0,2}id|key|identifier|accession)$|[a-z]I[dD]$"
# Punctuation that is part of an item: a decimal point, and the signs in A+ and <5.
ITEM_PUNCTUATION = re.compile(r"(?<=\d)\.(?=\d)|(?<=\w)[+%]+(?! ?\w)|(?<!\w)[<>=≤≥]+(?= ?\w)")
# Full-width forms, and the Unicode minus sign.
ASCII_TRANSLATION = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)} | {0x2212: "-"}


# ---- Normalization ----
def normalize_name(name: str) -> str:
    """Return `name` case-folded, with no whitespace or underscores."""
    return "".join(name.split()).replace("_", "").casefold()


def normalize_token(text: str) -> str:
    """Apply `normalize_name`, and remove a plus sign and a zero fraction. 1,000 is unchanged."""
    text = normalize_name(text).replace("\N{MINUS SIGN}", "-").removeprefix("+")
    if re.fullmatch(THOUSANDS_PATTERN, text):
        return text
    return re.sub(r"[.,]0*$", "", text)


def normalize_text(text: str) -> str:
    """Return `text` stripped, case-folded and in NFC, with full-width forms in ASCII."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(ASCII_TRANSLATION)
    return text.strip().casefold()


# ---- Single values ----
def is_unambiguous_number(text: str) -> bool:
    """Return whether the normalized `text` is a number in which no comma can group thousands."""
    return bool(re.fullmatch(NUMBER_PATTERN, text)) and not re.fullmatch(THOUSANDS_PATTERN, text)


def has_decimal_commas(texts: Iterable[str]) -> bool:
    """Return whether `texts` include a number such as 0,5, which shows that 1,000 means one."""
    return any(is_unambiguous_number(normalize_text(text)) for text in texts if "," in text)


def parse_value(text: str, decimal_commas: bool = False) -> Value:
    """Parse a field, so that all spellings of one number, boolean or word compare equal."""
    text = normalize_text(text)
    if re.fullmatch(THOUSANDS_PATTERN, text) and not decimal_commas:
        return text
    if re.fullmatch(NUMBER_PATTERN, text):
        return Decimal(text.replace(",", "."))  # A float would merge long identifiers.
    if text.endswith(".") and text[:-1].isalpha():
        text = text[:-1]
    if text in BOOLEAN_CODES:
        return Decimal(BOOLEAN_CODES[text])
    return text


def parse_values(texts: Collection[str]) -> dict[str, Value]:
    """Parse the distinct `texts` of one column. In a boolean column with no 0, −1 becomes 0."""
    decimal_commas = has_decimal_commas(texts)
    values = {text: parse_value(text, decimal_commas) for text in texts}
    is_boolean = set(values.values()) <= {-1, 0, 1, *MISSING_TOKENS}
    if is_boolean and "0" not in map(normalize_token, texts):
        return {text: Decimal(0) if value == -1 else value for text, value in values.items()}
    return values


def parse_missing_values(arguments: Iterable[str]) -> set[str]:
    """Return the normalized tokens in the `arguments` of --missing-values, and the blank."""
    tokens = [token for text in arguments if text != "none" for token in text.split(",")]
    return {"", *map(normalize_text, tokens)}


def parse_number(text: str, decimal_commas: bool) -> float:
    """Parse a field as a float. A missing-value token is NaN.

    Raises:
        ValueError: If `text` is not a number, or has an ambiguous comma.
    """
    text = normalize_text(text)
    if not decimal_commas and re.fullmatch(THOUSANDS_PATTERN, text):
        raise ValueError("Write thousands with no comma, or decimals with a point.")
    if text in MISSING_TOKENS:
        return math.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError("Expected a number or a blank field.") from None


def get_sort_key(text: str) -> tuple[bool, Value]:
    """Return a key that sorts numbers by value, followed by words in alphabetical order."""
    normalized = normalize_text(text)
    if is_unambiguous_number(normalized):
        return False, parse_value(text)
    return True, normalized


# ---- Multi-valued fields ----
def is_item_separator(character: str) -> bool:
    """Return whether `character` is a newline, or punctuation other than a dash or underscore."""
    category = unicodedata.category(character)
    is_joiner = category in ("Pd", "Pc") or character == "\N{MINUS SIGN}"
    return character == "\n" or (category[0] in "PS" and not is_joiner)


def split_at_punctuation(text: str) -> list[str]:
    """Split `text` at each item separator that does not match `ITEM_PUNCTUATION`."""
    matches = ITEM_PUNCTUATION.finditer(text)
    exempt_indices = {index for match in matches for index in range(*match.span())}
    items = [""]
    for index, character in enumerate(text):
        if is_item_separator(character) and index not in exempt_indices:
            items.append("")
        else:
            items[-1] += character
    return items


def split_multivalue(text: str) -> list[str]:
    """Return `text`, followed by its items if it is a list such as Mass|Edema."""
    if text.isalnum() or normalize_text(text) in MISSING_TOKENS:
        return [text]
    if re.fullmatch(f"{NUMBER_PATTERN}|{THOUSANDS_PATTERN}", normalize_text(text)):
        return [text]
    # An item such as "Black/African American" contains punctuation, so it is also kept unsplit.
    outer_items = [item.strip(" []{}'\"") for item in re.split("[|;,]", text)]
    items = [item.strip() for item in outer_items]
    for item in outer_items:
        if normalize_text(item) not in MISSING_TOKENS:  # N/A is not the items N and A.
            items += [part.strip() for part in split_at_punctuation(item)]
    return list(dict.fromkeys([text, *filter(None, items)]))


def parse_multivalue(text: str, value: Value) -> set[Value]:
    """Return `value`, which is the parsed `text`, together with the values of its items."""
    return {value, *map(parse_value, split_multivalue(text))}


# ---- Names ----
def suggest_names(name: str, candidates: Iterable[str]) -> str:
    """Return a hint that lists the three `candidates` most similar to the misspelled `name`."""
    spellings = {normalize_name(candidate): candidate for candidate in candidates if candidate}
    matches = difflib.get_close_matches(normalize_name(name), spellings, n=3, cutoff=0)
    if not matches:
        return "It has no header or values."
    return f"The closest matches are: {', '.join(spellings[match] for match in matches)}."


def is_image_name(text: str) -> bool:
    """Return whether `text` ends in an image file extension."""
    return text.rstrip().lower().endswith(IMAGE_SUFFIXES)


def is_file_column_name(name: str) -> bool:
    """Return whether `name` is conventional for a column of file names, as image_id is."""
    return re.search(FILE_COLUMN_PATTERN, normalize_name(name)) is not None
