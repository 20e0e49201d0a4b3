"""Reading and writing word vectors in the text formats of GloVe and word2vec."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...console import log, track_progress
from ...tabular.readers import check_not_html, read_lines
from ...torchless import Array

MAX_FILE_BYTES = 8_000_000_000
MAX_DIMENSION = 4096
LINES_PER_CHUNK = 10_000
SCORED_PAIR_PATTERN = re.compile(r'"?(.+?)["\s,;]+(.+?)["\s,;]+(-?\d+([.,]\d+)?)["\s,;]*')


@dataclass
class Vocabulary:
    """The words of a vector file, in the order of its rows.

    Attributes:
        words: One word for each row.
        has_header: Whether the file begins with word2vec's word count and dimension.
        missing_words: Every word that was looked up and has no vector, in lowercase.
    """

    words: list[str]
    has_header: bool = False
    missing_words: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._row_by_word: dict[str, int] = {}
        for row, word in enumerate(self.words):
            self._row_by_word.setdefault(word, row)

    def find_rows(self, words: Iterable[str]) -> list[int]:
        """Return the rows of those `words` that have a vector, in lowercase or else as written."""
        rows = []
        for word in words:
            row = self._row_by_word.get(word.lower(), self._row_by_word.get(word))
            if row is None:
                self.missing_words.add(word.lower())
            else:
                rows.append(row)
        return rows

    def find_row_sets(self, word_sets: Iterable[Sequence[str]]) -> list[list[int]]:
        """Return the rows of each set in which every word has a vector."""
        row_sets = []
        for words in word_sets:
            rows = self.find_rows(words)
            if len(rows) == len(words):
                row_sets.append(rows)
        return row_sets


def read_vectors(path: Path) -> tuple[Vocabulary, Array]:
    """Return the vocabulary and the float32 (words, dimension) vectors in `path`.

    Raises:
        ValueError: If the file is too large, is empty, or has an invalid line.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds the limit of {MAX_FILE_BYTES // 10**9} GB.")
    check_not_html(path)
    lines = _iterate_numbered_lines(path)
    line_number, first_line = next(lines, (1, ""))
    header = re.fullmatch(r"\s*(\d+)\s+(\d+)", first_line)
    dimension = int(header[2]) if header else len(_split_fields(first_line)) - 1
    if not 2 <= dimension <= MAX_DIMENSION:
        expected = f"a word and 2 to {MAX_DIMENSION} numbers"
        raise ValueError(f"{path} must have {expected} on each line, not {dimension}.")
    if not header:
        lines = itertools.chain([(line_number, first_line)], lines)

    words = []
    blocks = []
    progress = track_progress(lines, "Reading vectors", unit="word")
    for chunk in itertools.batched(progress, LINES_PER_CHUNK, strict=False):
        chunk_words, block = _parse_chunk(path, chunk, dimension)
        words += chunk_words
        blocks.append(block)
    if not words:
        raise ValueError(f"{path} contains no vectors.")
    if header and int(header[1]) != len(words):
        log.warning(f"The header of {path} declares {header[1]} words, but there are {len(words)}.")
    return Vocabulary(words, has_header=bool(header)), np.concatenate(blocks)


def write_vectors(path: Path, vocabulary: Vocabulary, vectors: Array) -> None:
    """Write `vectors` with six decimals, in the format from which `vocabulary` was read."""
    line_format = "%s" + " %.6f" * vectors.shape[1] + "\n"
    words = track_progress(vocabulary.words, "Writing vectors", unit="word")
    with open(path, "w", encoding="utf-8", newline="\n") as file:
        if vocabulary.has_header:
            file.write("{} {}\n".format(*vectors.shape))
        for word, vector in zip(words, vectors, strict=True):
            file.write(line_format % (word, *vector.tolist()))


def read_similarity_benchmark(path: Path, vocabulary: Vocabulary) -> tuple[Array, Array]:
    """Return the (pairs, 2) rows and human scores of a file of two words and a score per line.

    Raises:
        ValueError: If a line below the header is invalid, or fewer than 3 pairs have vectors.
    """
    row_pairs = []
    scores = []
    is_past_header = False
    for line_number, line in enumerate(read_lines(path), 1):
        if match := SCORED_PAIR_PATTERN.fullmatch(line.strip()):
            is_past_header = True
            for pair in vocabulary.find_row_sets([match.group(1, 2)]):
                row_pairs.append(pair)
                scores.append(float(match[3].replace(",", ".")))
        elif is_past_header and re.search(r"\w", line):
            raise ValueError(f"{path}, line {line_number}: expected two words and a score.")
    if len(scores) < 3:
        raise ValueError(f"{path} needs 3 pairs whose words have vectors, but has {len(scores)}.")
    return np.array(row_pairs), np.array(scores)


def _iterate_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line with its line number."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                if stripped := line.rstrip(" \t\n"):
                    yield line_number, stripped
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Extract it, or save it as text.") from None


def _split_fields(line: str) -> list[str]:
    """Split at spaces and tabs only, since a word may contain other Unicode whitespace."""
    return re.split("[ \t]+", line.strip(" \t"))


def _split_line(line: str, dimension: int) -> tuple[str, str] | None:
    """Return a line's word and the text of its numbers, or None unless it has `dimension`."""
    word, _, numbers = line.partition(" ")
    if word and numbers.count(" ") == dimension - 1 and "\t" not in line and "  " not in line:
        return word, numbers
    fields = _split_fields(line)
    word_fields = fields[:-dimension]
    # A word may contain spaces, but if its last part is a number then the vector is too long.
    if not word_fields or (len(word_fields) > 1 and re.fullmatch(r"[-+.\de]*\d", word_fields[-1])):
        return None
    return " ".join(word_fields), " ".join(fields[-dimension:])


def _parse_chunk(
    path: Path, lines: Sequence[tuple[int, str]], dimension: int
) -> tuple[list[str], Array]:
    """Return the words and vectors of numbered `lines`."""
    words = []
    number_texts = []
    for line_number, line in lines:
        parts = _split_line(line, dimension)
        if parts is None:
            problem = f"expected {dimension} numbers, but found {len(line.split()) - 1}"
            raise ValueError(f"{path}, line {line_number}: {problem}.")
        words.append(parts[0])
        number_texts.append(parts[1])
    with suppress(ValueError):
        vectors = np.loadtxt(number_texts, np.float32, comments=None, ndmin=2)
        if vectors.shape[1] == dimension and np.isfinite(vectors).all():
            return words, vectors
    if len(lines) > 1:  # Bisect, so that the error names the first invalid line.
        _parse_chunk(path, lines[: len(lines) // 2], dimension)
        _parse_chunk(path, lines[len(lines) // 2 :], dimension)
    raise ValueError(f"{path}, line {lines[0][0]}: every value must be a finite number.")
