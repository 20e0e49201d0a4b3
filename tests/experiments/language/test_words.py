"""Word vectors: their files, the metrics, the methods and the command."""

import itertools
import json
import math
import re

import numpy as np
import pytest
import torch
from PIL import Image

from experiments.commands.words import main
from experiments.language.embeddings import autoencoder, io, methods, metrics, word_lists
from experiments.language.embeddings.pipeline import METHODS

X_AXIS = np.array([[1.0, 0, 0]])
GLOVE_TEXT = 'the 0.5 -1\n" 2 3e-1\n# 0 4\n'
SPREAD_LABEL = "Spread of a stereotype's cosines"
SIMILARITY_LABEL = "Word similarity (Spearman)"


def make_unit_vectors(count, dimension, seed=0):
    return metrics.normalize_rows(np.random.default_rng(seed).normal(size=(count, dimension)))


# ---- Files ----
def write_and_read_vectors(directory, content):
    path = directory / "vectors.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return io.read_vectors(path)


@pytest.mark.parametrize(
    "text",
    [
        GLOVE_TEXT,
        "3 2\n" + GLOVE_TEXT.replace("\n", " \n"),
        "\ufeff" + GLOVE_TEXT.replace("\n", "\r\n\r\n"),
        GLOVE_TEXT.replace(" ", "\t"),
        GLOVE_TEXT.replace(" ", "  "),
    ],
)
def test_each_format_round_trips(tmp_path, text):
    vocabulary, vectors = write_and_read_vectors(tmp_path, text)
    assert vocabulary.words == ["the", '"', "#"]
    assert vectors.ravel() == pytest.approx([0.5, -1, 2, 0.3, 0, 4])
    io.write_vectors(tmp_path / "out.txt", vocabulary, vectors)
    header = "3 2\n" if text.startswith("3 2") else ""
    assert (tmp_path / "out.txt").read_text().startswith(f"{header}the 0.500000 -1.000000\n")


def test_word_may_contain_spaces(tmp_path):
    vocabulary, _ = write_and_read_vectors(tmp_path, GLOVE_TEXT + ". . . 1 2\n1\u00a02 3 4\n")
    assert vocabulary.words[3:] == [". . .", "1\u00a02"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GLOVE_TEXT + "\nshort 1\n", "line 5: expected 2 numbers"),
        (GLOVE_TEXT + "long 1 2 3\n", "line 4: expected 2 numbers"),
        (GLOVE_TEXT.replace("3e-1", "x"), "line 2: .* finite"),
        (GLOVE_TEXT.replace("4", "nan"), "line 3: .* finite"),
        (b"2 2\nthe \xff\xfe\x80", "not UTF-8"),
        ("", "2 to 4096 numbers"),
    ],
)
def test_invalid_vector_file_is_rejected(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        write_and_read_vectors(tmp_path, content)


# ---- Metrics ----
def test_mac_matches_hand_computed_value():
    attribute_sets = [np.eye(2), np.array([[-1.0, 0]])]
    terms = metrics.compute_mac_terms(np.array([[1.0, 0]]), attribute_sets)
    assert terms == pytest.approx(np.array([[0.5, 2]]))


def test_direct_bias_is_the_mean_absolute_cosine():
    vectors = np.array([[3.0, 4, 0], [-0.8, 0, 0.6]])
    assert metrics.compute_direct_bias(vectors, X_AXIS) == pytest.approx(0.7)


def test_spread_is_the_range_of_cosines():
    spreads = metrics.compute_cosine_spreads(np.array([[0.6, 0.8]]), [np.eye(2)])
    assert spreads == pytest.approx([0.2])


def test_clustering_accuracy_ignores_cluster_numbering():
    labels = np.array([0, 0, 1, 1])
    assert metrics.compute_cluster_agreement(labels, np.array([1, 1, 0, 1])) == 0.75
    assert metrics.compute_clustering_accuracy(np.array([[0], [0.1], [5], [0.2]])) == 0.75


def test_neighbor_bias_matches_a_full_sort():
    vectors = make_unit_vectors(300, 5)
    bias = np.random.default_rng(1).normal(size=300)
    neighbors = np.argsort(-vectors[:20] @ vectors.T, axis=1)[:, 1:101]
    actual = metrics.compute_neighbor_bias(vectors, bias, np.arange(20), 100)
    assert actual == pytest.approx((bias[neighbors] > 0).mean(axis=1))


@pytest.mark.parametrize(("limit", "tolerance"), [(20_000, 1e-9), (900, 0.05)])
def test_weat_matches_a_loop_over_every_partition(monkeypatch, limit, tolerance):
    monkeypatch.setattr(metrics, "MAX_WEAT_PERMUTATIONS", limit)
    x, y, a, b = make_unit_vectors(24, 4, seed=3).reshape(4, 6, 4)
    s = np.array([(a @ w).mean() - (b @ w).mean() for w in [*x, *y]])
    sums = np.sum(list(itertools.combinations(s, 6)), axis=1)  # The first of the 924 is x.
    effect_size, p_value = metrics.compute_weat(x, y, a, b)
    assert effect_size == pytest.approx((s[:6].mean() - s[6:].mean()) / s.std(ddof=1))
    assert p_value == pytest.approx(np.mean(sums > sums[0]), abs=tolerance)
    assert 0.1 < p_value < 0.9
    extreme_count = p_value * min(limit, 924)
    assert extreme_count == pytest.approx(round(extreme_count))


def test_weat_matches_hand_computed_values():
    x, y = np.array([[1.0, 0]] * 2), np.array([[0, 1.0]] * 2)
    assert metrics.compute_weat(x, y, x[:1], y[:1]) == pytest.approx((math.sqrt(3), 0))
    assert metrics.compute_weat(y, x, x[:1], y[:1]) == pytest.approx((-math.sqrt(3), 5 / 6))
    assert np.isnan(metrics.compute_weat(x, x, x[:1], y[:1])).all()


def test_t_statistic_and_correlations_match_hand_computed_values():
    before, after = np.array([0.0, 1, 2]), np.array([1.0, 2, 6])
    assert metrics.compute_paired_t(before, after) == pytest.approx(2)
    assert metrics.compute_correlation(before, after) == pytest.approx(5 / math.sqrt(28))
    assert metrics.compute_correlation(before, after, by_rank=True) == pytest.approx(1)
    assert math.isnan(metrics.compute_paired_t(before, before + 1))
    assert math.isnan(metrics.compute_correlation(before, np.ones(3)))


# ---- Methods ----
def test_equalized_words_are_symmetric_about_their_mean():
    actual = methods.equalize_set(np.array([[0.6, 0.8, 0], [0.8, 0, 0.6]]), X_AXIS)
    offset = math.sqrt(1 - 0.4**2 - 0.3**2)
    assert actual == pytest.approx(np.array([[-offset, 0.4, 0.3], [offset, 0.4, 0.3]]))


def test_hard_debiasing_matches_hand_computed_values():
    vectors = np.array([[0.6, 0.8, 0], [0.6, 0.8, 0], [-0.8, 0, 0.6], [1, 0, 0]])
    actual = methods.debias_hard(vectors, X_AXIS, np.arange(4) == 0, [[1, 2]])
    expected = [[0, 1, 0], [0.8660, 0.4, 0.3], [-0.8660, 0.4, 0.3], [1, 0, 0]]
    assert actual == pytest.approx(np.array(expected), abs=1e-4)


def test_bias_direction_is_the_common_difference_from_first_to_last_word():
    pairs = [np.array([[1, 5, 0.1], [-1, 5, -0.1]]), np.array([[1, -7, -0.1], [-1, -7, 0.1]])]
    assert methods.compute_bias_subspace(pairs) == pytest.approx(-X_AXIS)
    with pytest.raises(ValueError, match=r"--k is 3.* 2 directions"):
        methods.compute_bias_subspace(pairs, 3)


@pytest.mark.parametrize("seed", range(3))
def test_neutral_word_is_equidistant_from_the_members_of_a_set(seed):
    vectors = make_unit_vectors(20, 8, seed)
    row_sets = np.arange(6).reshape(2, 3)
    basis = methods.compute_bias_subspace(vectors[row_sets], 2)
    debiased = methods.debias_hard(vectors, basis, np.arange(20) > 5, row_sets)
    spreads = metrics.compute_cosine_spreads(debiased[6:], debiased[row_sets])
    assert spreads == pytest.approx(0, abs=1e-9)
    assert np.linalg.norm(debiased, axis=1) == pytest.approx(1)


def test_soft_loss_matches_hand_computed_value_and_the_papers_formula():
    identity = torch.eye(2)
    loss = methods.compute_soft_loss(
        identity, identity, torch.ones(1, 2) / 2**0.5, identity[:1], 0.2
    )
    assert loss.item() == pytest.approx(0.1)
    w = torch.tensor(make_unit_vectors(9, 4)).T
    t = torch.tensor(make_unit_vectors(4, 4, seed=1))
    n = w[:, :3]
    b = torch.eye(4).double()[:2]
    distortion = ((t @ w).T @ (t @ w) - w.T @ w).square().sum()
    bias = ((t @ n).T @ (t @ b.T)).square().sum()
    torch.testing.assert_close(
        methods.compute_soft_loss(t, w @ w.T, n.T, b, 3), distortion + 3 * bias
    )


def test_soft_transform_reaches_the_analytic_minimum():
    # With W = I and N = B = e₁, the loss is (m − 1)² + λm² for m = (TᵀT)₁₁, minimal at 1/(1 + λ).
    transform = methods.fit_soft_transform(np.eye(3), X_AXIS, np.array([0]), 3.0)
    assert transform.T @ transform == pytest.approx(np.diag([0.25, 1, 1]), abs=1e-4)


def test_double_hard_removes_the_component_that_separates_the_biased_words():
    vectors = np.random.default_rng(0).normal(size=(600, 6)) * [4, 0.1, 1, 0.3, 0.3, 0.3]
    vectors[:200, 0] *= 0.01
    vectors[:200, 1] += np.repeat([-3, 3], 100)  # This becomes the second component.
    vectors[500:504] = [[0, 0, 0, 0, 0, -1], [0, 0, 0, 0, 0, 1]] * 2
    pairs = [[500, 501], [502, 503]]
    debiased, basis, accuracies = methods.debias_double_hard(vectors, pairs, np.arange(200))
    assert np.argmin(accuracies) == 1
    assert accuracies[0] == accuracies[2] == 1
    assert abs(basis) == pytest.approx(np.eye(6)[[1, 5]], abs=0.1)
    assert debiased @ basis.T == pytest.approx(0, abs=1e-9)


def test_autoencoder_loss_and_direction_match_a_loop():
    torch.manual_seed(0)
    model = autoencoder.Autoencoder(3)
    words = torch.randn(5, 4, 3)
    encoded = model.encoder(words)
    v = sum(masculine - feminine for feminine, masculine, _, _ in encoded) / 5
    torch.testing.assert_close(model.compute_direction(words[:, 0], words[:, 1]), v)
    p = model.classifiers(encoded).sigmoid()
    likelihoods = [torch.where(torch.arange(4) == i, p[..., i], 1 - p[..., i]) for i in (0, 1)]
    l_f, l_m = (-likelihood.log().mean() for likelihood in likelihoods)
    l_g = sum((v @ neutral) ** 2 + (v @ biased) ** 2 for _, _, neutral, biased in encoded) / 5
    expected = (model.decoder(encoded) - words).square().mean() + 0.7 * (l_f + l_m + l_g)
    torch.testing.assert_close(model.compute_loss(words, v, weight=0.7), expected)


def test_autoencoder_reduces_stereotype_projections_and_preserves_gender():
    rows = np.arange(400).reshape(4, 100)
    vectors = make_unit_vectors(400, 6)
    vectors[:, 0] = np.r_[np.repeat([-1, 1, 0], 100), np.tile([-1, 1], 50)]
    vectors = metrics.normalize_rows(vectors)

    def measure_projection_and_gap(weight):
        encoded = autoencoder.debias_with_autoencoder(vectors, rows, epochs=1, weight=weight)
        v = encoded[rows[1]].mean(axis=0) - encoded[rows[0]].mean(axis=0)
        return abs(encoded[rows[3]] @ v).mean() / (v @ v), np.linalg.norm(v)

    unconstrained_projection, _ = measure_projection_and_gap(0)
    projection, gender_gap = measure_projection_and_gap(0.3)
    assert projection < unconstrained_projection
    assert gender_gap > 0.1


# ---- The command ----
@pytest.fixture
def words_argv(tmp_path):
    """--vectors, --out and --lists for random vectors whose first dimension is gender."""
    lists = word_lists.BUILT_IN_LISTS
    gender_by_word = {}
    for female, male in lists.gender_pairs:
        gender_by_word |= {female: -1, male: 1}
    gender_by_word |= dict.fromkeys(word_lists.FEMALE_PROFESSIONS, -0.5)
    gender_by_word |= dict.fromkeys(word_lists.MALE_PROFESSIONS[1:], 0.5)
    gender_by_word |= dict.fromkeys(lists.neutral, 0)
    vectors = make_unit_vectors(len(gender_by_word), 12) * 0.5
    vectors[:, 0] = list(gender_by_word.values())
    io.write_vectors(tmp_path / "in.txt", io.Vocabulary(list(gender_by_word)), vectors)
    (tmp_path / "definitional_pairs.json").write_text(json.dumps(lists.definitional))
    (tmp_path / "gender_specific_full.json").write_text(json.dumps(lists.gender_specific))
    (tmp_path / "gender_pairs.tsv").write_text("\n".join(map(" ".join, lists.gender_pairs)))
    return build_path_flags(tmp_path, vectors="in.txt", out="out.txt", lists=".")


def build_path_flags(directory, **file_names):
    return [f"--{flag}={directory / name}" for flag, name in file_names.items()]


def parse_metrics(stdout):
    """Return each printed metric's (before, after) values by its label."""
    rows = re.findall(r"^(\S.*?) {2,}(\S+) +(\S+)$", stdout.replace("undefined", "nan"), re.M)
    return {label: (float(before), float(after)) for label, before, after in rows}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_writes_every_word_and_a_plot(words_argv, tmp_path, capsys, method):
    assert main([*words_argv, f"--method={method}", "--epochs=2"]) == 0
    stdout = capsys.readouterr().out
    input_vocabulary, input_vectors = io.read_vectors(tmp_path / "in.txt")
    output_vocabulary, output_vectors = io.read_vectors(tmp_path / "out.txt")
    assert output_vocabulary.words == input_vocabulary.words
    assert output_vectors.shape == input_vectors.shape
    assert "24 listed words" in stdout
    with Image.open(tmp_path / "out.txt.png") as plot:
        assert plot.size == (1600, 900)
    if method != "gender-preserving":
        before, after = parse_metrics(stdout)[SPREAD_LABEL]
        assert after < before


def test_custom_sets_and_benchmark_are_used(words_argv, tmp_path, capsys):
    sets = dict(
        defining_sets=[["Table", "river", "window"]], stereotypes={"any": ["stone", "road"]}
    )
    (tmp_path / "sets.json").write_text(json.dumps(sets))
    benchmark = "Word 1,Word 2,Human\nshe,he,1\nshe,her,8\nhe,he,10\nhe,unseen,3\n"
    (tmp_path / "similarity.csv").write_text(benchmark)
    flags = build_path_flags(tmp_path, sets="sets.json", similarity="similarity.csv")
    assert main([*words_argv, *flags, "--method=multiclass-hard", "--k=2"]) == 0
    values = parse_metrics(capsys.readouterr().out)
    assert values[SPREAD_LABEL][1] == 0
    assert values[SIMILARITY_LABEL] == (1, 1)


def test_invalid_lists_and_flags_are_rejected_before_writing(words_argv, tmp_path, capsys):
    for name, content in dict(invalid='[["she"]]', partial='[["she", "he"]]').items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "definitional_pairs.json").write_text(content)
    (tmp_path / "empty").mkdir()
    *file_flags, lists_flag = words_argv
    for flags, message in [
        ([], "--lists"),
        (build_path_flags(tmp_path, lists="empty"), "no word list"),
        (build_path_flags(tmp_path, lists="invalid"), "a list of pairs"),
        (build_path_flags(tmp_path, lists="partial"), "gender_specific_full.json"),
        ([lists_flag, "--sets=religion"], "multiclass_religion.json"),
        ([lists_flag, "--strength=nan"], "--strength"),
    ]:
        assert main([*file_flags, *flags]) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.usefixtures("words_argv")
@pytest.mark.parametrize("name", ["in.txt", "link", "scores", "sets.json", "gender_pairs.tsv"])
def test_outputs_never_overwrite_an_input(tmp_path, capsys, name):
    (tmp_path / "link").hardlink_to(tmp_path / "in.txt")
    (tmp_path / "scores.png").write_text("she he 1\nshe her 8\nhe he 10\n")
    (tmp_path / "sets.json").write_text('{"defining_sets": [["she", "he"]], "stereotypes": {}}')
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    inputs = dict(vectors="in.txt", similarity="scores.png", sets="sets.json", lists=".")
    assert main(build_path_flags(tmp_path, **inputs, out=name)) == 1
    assert "would overwrite an input" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


WEAT_LISTS = dict(male_names=["he"], female_names=["she"], career=["pilot"], family=["nanny"])


def test_weat_keys_ignore_case_and_spaces(words_argv, tmp_path, capsys):
    lists = {key.replace("_", " ").title(): words for key, words in WEAT_LISTS.items()}
    (tmp_path / "weat.json").write_text(json.dumps(lists))
    assert main(words_argv) == 0
    # Any two values are √2 sample standard deviations apart.
    effect_size, _ = parse_metrics(capsys.readouterr().out)["WEAT career / family: d"]
    assert effect_size == round(math.sqrt(2), 3)


@pytest.mark.parametrize(
    ("key", "spelling", "status", "messages"),
    [
        ("career", "carrer", 1, ["carrer and lacks career"]),
        ("male_names", "male_name", 1, ["male_name and lacks male_names"]),
        ("career", "FAMILY", 1, ["two spellings of the key family"]),
        ("career", "jobs", 0, ["jobs is ignored", "WEAT career / family is skipped"]),
    ],
)
def test_unexpected_weat_key_is_reported(
    words_argv, tmp_path, capsys, key, spelling, status, messages
):
    lists = dict(WEAT_LISTS)
    lists[spelling] = lists.pop(key)
    (tmp_path / "weat.json").write_text(json.dumps(lists))
    assert main(words_argv) == status
    stderr = capsys.readouterr().err
    assert all(message in stderr for message in messages)


def test_misspelled_eval_targets_do_not_default_to_the_defining_sets(tmp_path):
    path = tmp_path / "sets.json"
    sets = {"defining_sets": [["a", "b"]], "stereotypes": {"any": ["c"]}}
    path.write_text(json.dumps(sets | {"Eval Targets": [["d"]]}))
    assert word_lists.read_multiclass_sets(str(path), None).eval_targets == [["d"]]
    path.write_text(json.dumps(sets | {"eval_target": [["d"]]}))
    with pytest.raises(ValueError, match="lacks eval_targets"):
        word_lists.read_multiclass_sets(str(path), None)


@pytest.fixture
def glove_argv(shared, tmp_path):
    """The flags of the results in docs/language.md."""
    inputs = dict(vectors="glove.6B.50d.subset.txt", lists="lists", similarity="wordsim353.tsv")
    input_flags = build_path_flags(shared / "language", **inputs)
    return [*input_flags, f"--out={tmp_path / 'out.txt'}", "--pool=20000"]


def test_hard_debiasing_matches_reference_metrics(glove_argv, capsys):
    assert main(glove_argv) == 0
    values = parse_metrics(capsys.readouterr().out)
    for label, expected in {
        "Direct bias, original direction": (0.1735, 0),
        "Clustering, 100 per side (0.5 is ideal)": (1, 0.970),
        "Neighborhood correlation": (0.859, 0.727),
        "WEAT career / family: d": (1.699, 0.966),
        "WEAT math / arts: d": (1.512, 0.701),
        "WEAT science / arts_2: d": (1.432, 0.246),
        SIMILARITY_LABEL: (0.5033, 0.5091),
    }.items():
        assert values[label] == pytest.approx(expected, abs=0.001), label
    assert 0.726 <= values["Clustering, 500 per side (0.5 is ideal)"][1] <= 0.751


@pytest.mark.parametrize(
    ("sets", "k", "mac", "spread"),
    [
        ("gender", 1, (0.6051, 0.5950), (0.095, 0)),
        ("race", 2, (0.7975, 0.8129), (0.223, 0.026)),
        ("religion", 2, (0.8684, 0.8658), (0.180, 0)),
    ],
)
def test_multiclass_hard_matches_reference_metrics(glove_argv, capsys, sets, k, mac, spread):
    assert main([*glove_argv, "--method=multiclass-hard", f"--sets={sets}", f"--k={k}"]) == 0
    values = parse_metrics(capsys.readouterr().out)
    assert values["MAC (1 is no association)"] == pytest.approx(mac, abs=0.001)
    assert values[SPREAD_LABEL] == pytest.approx(spread, abs=0.001)


def test_double_hard_matches_reference_metrics(glove_argv, capsys):
    assert main([*glove_argv, "--method=double-hard"]) == 0
    stdout, stderr = capsys.readouterr()
    assert "Removed component 3." in stderr
    assert parse_metrics(stdout)[SIMILARITY_LABEL][1] == pytest.approx(0.562, abs=0.001)
