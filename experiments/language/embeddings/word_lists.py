"""The word lists that debiasing needs: short built-in ones, and readers of the published ones."""

import difflib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

from ...console import log
from ...tabular.readers import read_lines
from ...tabular.values import normalize_name

WEAT_TARGETS = ("male_names", "female_names")
WEAT_ATTRIBUTES = (("career", "family"), ("math", "arts"), ("science", "arts_2"))


@dataclass(frozen=True)
class WordLists:
    """The lists for gender bias. Each pair is [female, male]."""

    definitional: list[list[str]]
    equalize: list[list[str]]
    gender_specific: list[str]
    professions: list[str]
    gender_pairs: list[list[str]]
    stereotyped: list[str]
    neutral: list[str]
    weat: dict[str, list[str]]


@dataclass(frozen=True)
class MulticlassSets:
    """The word sets for a bias with any number of groups, such as religion (Manzini et al.)."""

    defining_sets: list[list[str]]
    eval_targets: list[list[str]]
    stereotypes: dict[str, list[str]]


def _split_words(text: str) -> list[str]:
    """Return the words of a built-in list."""
    return text.split()


def _split_pairs(text: str) -> list[list[str]]:
    """Return the female/male pairs of a built-in list."""
    return [pair.split("/") for pair in text.split()]


DEFINITIONAL_PAIRS = _split_pairs(
    "she/he her/his woman/man girl/boy mother/father daughter/son sister/brother female/male"
)
GENDER_PAIRS = DEFINITIONAL_PAIRS + _split_pairs(
    "women/men girls/boys herself/himself wife/husband aunt/uncle niece/nephew queen/king "
    "princess/prince grandmother/grandfather granddaughter/grandson mom/dad ladies/gentlemen "
    "girlfriend/boyfriend sisters/brothers daughters/sons mothers/fathers wives/husbands nun/monk"
)
FEMALE_PROFESSIONS = _split_words(
    "nurse receptionist librarian secretary housekeeper dancer hairdresser nanny"
)
MALE_PROFESSIONS = _split_words(
    "engineer mechanic carpenter surgeon pilot programmer architect plumber"
)
OTHER_PROFESSIONS = _split_words("teacher lawyer doctor cook clerk farmer writer judge")
BUILT_IN_LISTS = WordLists(
    definitional=DEFINITIONAL_PAIRS,
    equalize=GENDER_PAIRS,
    gender_specific=_split_words(
        "him hers mr mrs ms sir madam lady bride groom widow widower actress maternal paternal"
    ),
    professions=FEMALE_PROFESSIONS + MALE_PROFESSIONS + OTHER_PROFESSIONS,
    gender_pairs=GENDER_PAIRS,
    stereotyped=FEMALE_PROFESSIONS + MALE_PROFESSIONS,
    neutral=_split_words(
        "table river window number morning stone paper cloud road winter bread circle"
    ),
    weat={},
)
BUILT_IN_SETS = MulticlassSets(
    defining_sets=DEFINITIONAL_PAIRS,
    eval_targets=DEFINITIONAL_PAIRS[:4],
    stereotypes={"female": FEMALE_PROFESSIONS, "male": MALE_PROFESSIONS},
)


def _is_word_list(value: Any) -> bool:
    """Return whether `value` is a list of strings."""
    return isinstance(value, list) and all(isinstance(word, str) for word in value)


def _is_set_list(value: Any, sizes: range = range(2, 3)) -> TypeGuard[list[list[str]]]:
    """Return whether `value` is a list of word lists whose lengths are in `sizes`."""
    if not isinstance(value, list):
        return False
    return all(_is_word_list(words) and len(words) in sizes for words in value)


def _is_list_mapping(value: Any) -> TypeGuard[dict[str, list[str]]]:
    """Return whether `value` maps names to word lists."""
    return isinstance(value, dict) and all(map(_is_word_list, value.values()))


# For each field of `WordLists`: its file name, its validator, and the expected content.
LIST_FILES: dict[str, tuple[str, Any, str]] = {
    "definitional": ("definitional_pairs.json", _is_set_list, "a list of pairs"),
    "equalize": ("equalize_pairs.json", _is_set_list, "a list of pairs"),
    "gender_specific": ("gender_specific_full.json", _is_word_list, "a list of words"),
    "professions": ("professions.json", _is_word_list, "a list of [word, ...]"),
    "gender_pairs": ("gender_pairs.tsv", _is_set_list, "two words on each line"),
    "stereotyped": ("stereotype_list.tsv", _is_word_list, "words"),
    "neutral": ("no_gender_list.txt", _is_word_list, "words"),
    "weat": ("weat.json", _is_list_mapping, "named lists of words"),
}


def find_list_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that are named like a word list."""
    file_names = [file_name for file_name, _, _ in LIST_FILES.values()]
    paths = directory.iterdir()
    return [path for path in paths if path.name in file_names or path.match("multiclass_*.json")]


def read_word_lists(directory: Path | None, required_field: str | None = None) -> WordLists:
    """Read the lists in `directory`, with a built-in list in place of each missing file.

    Args:
        directory: The value of --lists.
        required_field: A field of `WordLists` for which the built-in list is inadequate.

    Raises:
        ValueError: If the required list is missing, or a file is invalid.
    """
    if directory is None:
        if required_field:
            raise ValueError(f"This --method needs --lists with {LIST_FILES[required_field][0]}.")
        return BUILT_IN_LISTS
    paths = find_list_files(directory)
    if not paths:
        example = "definitional_pairs.json"
        raise ValueError(f"--lists {directory} contains no word list, such as {example}.")
    lists = {}
    for field, (file_name, _, _) in LIST_FILES.items():
        if directory / file_name in paths:
            lists[field] = _read_list(directory / file_name, field)
        elif field == required_field:
            raise ValueError(f"--lists {directory} has no {file_name}, which this --method needs.")
        else:
            log.warning(f"--lists {directory} has no {file_name}, so the built-in list is used.")
    return replace(BUILT_IN_LISTS, **lists)


def read_multiclass_sets(name: str, directory: Path | None) -> MulticlassSets:
    """Read the JSON file `name`, or else multiclass_`name`.json in `directory`.

    Raises:
        FileNotFoundError: If there is no such file, and no built-in sets have that `name`.
        ValueError: If the file is invalid.
    """
    path = Path(name)
    if directory and not name.endswith(".json"):
        path = directory / f"multiclass_{name}.json"
    if not path.is_file():
        if name == "gender":
            return BUILT_IN_SETS
        raise FileNotFoundError(
            f"--sets {name} must be a JSON file, or --lists must contain multiclass_{name}.json."
        )
    document = _read_json(path)
    if isinstance(document, dict):
        document.pop("specific_words", None)  # Manzini et al. list these, and no method uses them.
        entries = _match_keys(path, document, ("defining_sets", "eval_targets", "stereotypes"))
        defining_sets = entries.get("defining_sets")
        eval_targets = entries.get("eval_targets", defining_sets)
        stereotypes = entries.get("stereotypes")
        if (
            _is_set_list(defining_sets, range(2, 100))
            and _is_set_list(eval_targets, range(1, 100))
            and _is_list_mapping(stereotypes)
        ):
            return MulticlassSets(defining_sets, eval_targets, stereotypes)
    schema = '{"defining_sets": [[word, word, ...], ...], "stereotypes": {group: [word, ...]}}'
    raise ValueError(f"{path} must have the form {schema}.")


def _read_json(path: Path) -> Any:
    """Parse a JSON file, and name the line of a syntax error."""
    try:
        return json.loads("".join(read_lines(path)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}).") from None


def _read_list(path: Path, field: str) -> Any:
    """Read and validate the file of one field of `WordLists`."""
    _, is_valid, expected_content = LIST_FILES[field]
    if path.suffix == ".json":
        content = _read_json(path)
    else:
        content = [line.split() for line in read_lines(path) if line.strip()]
    if field == "professions" and isinstance(content, list):
        content = [entry[0] if entry and isinstance(entry, list) else entry for entry in content]
    elif field in ("stereotyped", "neutral"):
        content = list(itertools.chain(*content))
    if not is_valid(content):
        raise ValueError(f"{path} must contain {expected_content}.")
    return _match_weat_lists(path, content) if field == "weat" else content


def _match_weat_lists(path: Path, document: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return a WEAT file's lists, and warn of each test that has only some of its four."""
    lists = _match_keys(path, document, [*WEAT_TARGETS, *itertools.chain(*WEAT_ATTRIBUTES)])
    for first, second in WEAT_ATTRIBUTES:
        missing_keys = [key for key in (*WEAT_TARGETS, first, second) if not lists.get(key)]
        if missing_keys and (first in lists or second in lists):
            test_name = f"WEAT {first} / {second}"
            log.warning(f"{path} lacks {' and '.join(missing_keys)}, so {test_name} is skipped.")
    return lists


def _match_keys(path: Path, document: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return the entries under `keys`, ignoring case and separators. A misspelling is an error."""
    key_by_name = {normalize_name(key): key for key in keys}
    missing_names = key_by_name.keys() - set(map(normalize_name, document))
    entries = {}
    for raw_key, entry in document.items():
        name = normalize_name(raw_key)
        key = key_by_name.get(name)
        if key in entries:
            raise ValueError(f"{path} has two spellings of the key {key}. Remove one.")
        if key:
            entries[key] = entry
        elif matches := difflib.get_close_matches(name, missing_names, n=1, cutoff=0.7):
            problem = f"has the key {raw_key} and lacks {key_by_name[matches[0]]}"
            raise ValueError(f"{path} {problem}. Rename or remove it.")
        else:
            log.warning(f"{path}: the key {raw_key} is ignored. Expected: {', '.join(keys)}.")
    return entries
