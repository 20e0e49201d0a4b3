"""Corsair, its bag-of-words classifier, TextRank, and the files of labeled documents."""

import csv
import io
import itertools
import json
import re

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import f1_score

from experiments.commands.corsair import main
from experiments.language import corsair, textrank
from experiments.language.text_classifier import BagOfWordsClassifier, read_text_split


# ---- The method ----
def test_counterfactual_matches_hand_computed_value():
    logits, blank, context = np.array([[2, 1]]), np.array([1.5, 0]), np.array([[0.5, 0]])
    assert corsair.counterfactual(logits, blank, context, (0.5, 1)).tolist() == [[0.75, 1]]


def test_label_and_keyword_bias_match_hand_computed_values():
    confident_logits = np.array([[900.0, 0], [0, 900.0]])
    assert corsair.compute_label_bias(confident_logits) == pytest.approx(21.576, abs=1e-3)
    assert corsair.compute_label_bias(np.zeros((3, 4))) == 0
    # "of" occurs with one prediction, and "the" with both equally often.
    keyword_bias = corsair.compute_keyword_bias([["of", "the"], ["the"]], confident_logits)
    assert keyword_bias == pytest.approx(21.576 / 2, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_macro_f1_matches_scikit_learn(seed):
    y_true, y_pred = np.random.default_rng(seed).choice([0, 1, 2, 5], (2, 12))
    expected = f1_score(y_true, y_pred, average="macro")
    assert corsair.compute_macro_f1(y_true, y_pred) == pytest.approx(expected)


def test_grid_search_recovers_an_injected_bias_and_otherwise_selects_zero():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=300)
    blank = np.array([3.0, 0, 0])
    context = 3 * rng.normal(size=(300, 3))
    signal = 0.05 * np.eye(3)[y]
    biased_logits = signal + 0.7 * blank - 0.4 * context
    assert corsair.choose_weights(biased_logits, blank, context, y) == (0.7, -0.4)
    assert corsair.choose_weights(1000 * signal, blank, context, y) == (0, 0)


@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_minimizes_the_multinomial_objective(class_count):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.7, (60, 5))
    y = rng.integers(class_count, size=60)
    documents = [np.repeat(list("abcde"), row).tolist() for row in counts]
    classifier = BagOfWordsClassifier(documents, y, c=0.1)
    bias = classifier.compute_logits([["unseen"]])[0]
    weights = classifier.compute_logits([[word] for word in "abcde"]) - bias
    # The gradient of c·Σ CE + ‖W‖²/2 is 0 at the minimum.
    residuals = softmax(counts @ weights + bias, axis=1) - np.eye(class_count)[y]
    assert 0.1 * counts.T @ residuals + weights == pytest.approx(0, abs=1e-5)
    assert residuals.sum(axis=0) == pytest.approx(0, abs=1e-5)
    assert classifier.mean_document_logits == pytest.approx(counts.mean(axis=0) @ weights + bias)


# ---- The command ----
def write_splits(directory, suffix, minority_test_label="rare"):
    """Write three splits with 18 documents of one class and 2 of another, and return the argv."""
    directory.mkdir()
    for split in ("train", "dev", "test"):
        minority_label = minority_test_label if split == "test" else "rare"
        rows = [("the usual, thing", "common")] * 18 + [("the odd one", minority_label)] * 2
        if suffix == "csv":
            lines = ["\ufeffMy data\r\nLabel;Text\r\n"]
            lines += [f'{label};"{text}"\r\n;\r\n' for text, label in rows]
        else:
            lines = [json.dumps({"text": text, "label": label}) + "\n" for text, label in rows]
        (directory / f"{split}.{suffix}").write_bytes("".join(lines).encode())
    return [f"--data={directory}"]


def parse_result_rows(stdout):
    lines = re.findall(r"^(?:before|after).*", stdout, re.MULTILINE)
    return [list(map(float, line.split()[1:])) for line in lines]


def test_result_is_independent_of_file_format_and_weights_of_test_labels(tmp_path, capsys):
    results = []
    for suffix, label in [("jsonl", "rare"), ("csv", "rare"), ("json", "common")]:
        assert main(write_splits(tmp_path / suffix, suffix, label)) == 0
        results.append(parse_result_rows(capsys.readouterr().out))
    (before, after), csv_result, (_, relabeled_after) = results
    assert (before[2:4], after[2:4]) == ([47.4, 90], [100, 100])
    assert csv_result == [before, after]
    assert relabeled_after[:2] == after[:2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 21"),
        ('{"text": "x"}', "line 21: the label"),
        ('{"text": " ", "label": "rare"}', "line 21: the text"),
        ('{"text": "x", "label": "new"}', "train split: new"),
    ],
)
def test_invalid_line_is_rejected(tmp_path, capsys, line, message):
    argv = write_splits(tmp_path / "data", "jsonl")
    with open(tmp_path / "data/dev.jsonl", "a") as file:
        file.write(line)
    assert main(argv) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--textrank=0", "--textrank=1.5", "--textrank=nan", "--c=0"])
def test_out_of_range_flag_is_rejected(flag, capsys):
    assert main(["--data=unread", flag]) == 1
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_scierc_matches_reference_metrics(shared, capsys):
    data_flag = f"--data={shared / 'language/scierc'}"
    stop_words_flag = f"--stop-words={shared / 'language/lists/context_stop_words.txt'}"
    assert main([data_flag, stop_words_flag]) == 0
    before, after = parse_result_rows(capsys.readouterr().out)
    assert before == pytest.approx([0, 0, 25.3, 58.1, 18.57, 39.79], abs=0.3)
    assert after == pytest.approx([0.7, 0, 35.0, 49.8, 8.81, 24.37], abs=0.3)


# ---- TextRank ----
def test_textrank_of_a_path_graph_matches_hand_computed_values():
    # The ends have e = 0.15 + 0.85·m/2, and the middle has m = 0.15 + 0.85·2e. "z" is isolated.
    scores = textrank.compute_scores(["a", "b", "c", "of", "z"], set("abcz"), window=2)
    assert scores == pytest.approx({"a": 57 / 74, "b": 54 / 37, "c": 57 / 74, "z": 0.15})


def test_textrank_matches_a_dense_solve_with_edges_counted_by_a_loop():
    words = np.random.default_rng(0).choice(list("abcdef-"), 40).tolist()
    adjacency = np.zeros((6, 6))
    for (i, first), (j, second) in itertools.product(enumerate(words), repeat=2):
        if abs(i - j) < 5 and first != second and "-" not in (first, second):
            adjacency["abcdef".index(first), "abcdef".index(second)] += 1
    system = np.eye(6) - 0.85 * adjacency / adjacency.sum(axis=0)
    expected = np.linalg.solve(system, np.full(6, 0.15))
    scores = textrank.compute_scores(words, set("abcdef"))
    assert [scores[word] for word in "abcdef"] == pytest.approx(expected)


def test_keyword_count_is_rounded_up_and_the_earlier_word_wins_a_tie():
    assert textrank.extract_keywords(list("cba"), set("abc"), 1 / 3, window=2) == {"b"}
    assert textrank.extract_keywords(list("cba"), set("abc"), 0.4, window=2) == {"b", "c"}
    assert textrank.extract_keywords(list("cba"), set(), 1) == set()


def test_context_excludes_all_content_words_or_only_the_keywords():
    words = ["left", "the", ",", "<<", "hub", "the", "a", ">>", "right"]
    assert corsair.extract_context(words, {"the"}) == ["the", ",", "the", "a"]
    assert corsair.extract_context(words, {"the"}, 1 / 3) == words[:4] + words[5:]
    assert corsair.extract_context(words, {"the"}, 1) == words[1:4] + words[5:8]


# ---- Files ----
def write_and_read_split(directory, suffix, content):
    (directory / f"train.{suffix}").write_bytes(content.encode())
    split = read_text_split(directory, "train")
    return [" ".join(words) for words in split.documents], split.labels


@pytest.mark.parametrize("last_text", ['a 5"', "no quote", '"so" bad'])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\t\n\n"])
def test_unbalanced_quote_in_tsv_is_literal(tmp_path, last_text, line_ending):
    lines = ["text\tlabel", '"open\tpos', "fine\tneg", f"{last_text}\tneg", ""]
    texts, labels = write_and_read_split(tmp_path, "tsv", line_ending.join(lines))
    assert texts == ['"open', "fine", last_text]
    assert labels == ["pos", "neg", "neg"]


@pytest.mark.parametrize("separator", [" ", "\t", "\n"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_spreadsheet_quoting_in_tsv_is_removed(tmp_path, caplog, separator, quoting):
    buffer = io.StringIO()
    rows = [("label", "text"), ("pos", f'say{separator}"hi"'), ("neg", "no")]
    csv.writer(buffer, delimiter="\t", quoting=quoting).writerows(rows)
    result = write_and_read_split(tmp_path, "tsv", buffer.getvalue())
    assert result == (['say "hi"', "no"], ["pos", "neg"])
    assert not caplog.text


def test_quoted_csv_field_may_span_lines(tmp_path):
    content = 'text,label\n"one\nneg\nthree, pos\nfour",pos\nno,neg\n'
    expected = (["one neg three, pos four", "no"], ["pos", "neg"])
    assert write_and_read_split(tmp_path, "csv", content) == expected


def test_labels_are_normalized(tmp_path):
    raw_labels = ["Spam", "SPAM ", "spam", True, "true", 1.0, "1"]
    lines = [json.dumps({"text": "x", "label": label}) for label in raw_labels]
    _, labels = write_and_read_split(tmp_path, "jsonl", "\n".join(lines))
    assert labels == ["spam", "spam", "spam", "true", "true", "1", "1"]
