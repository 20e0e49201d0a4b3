"""A port to plain numpy, which follows docs/porting.md and reads docs/vectors.json."""

import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

VECTORS = json.loads((ROOT / "docs" / "vectors.json").read_text())
DEFAULT_CONFIG = dict(classes=2, groups=2, shared_kv=True, probe=False)
VARIANTS = ["three_by_three", "three_by_two", "two_by_four", "separate_values", "probe"]
CASES = {"paper": VECTORS} | {name: VECTORS[name] for name in VARIANTS}
every_case = pytest.mark.parametrize("case", CASES)
LOSS_CASES = {"paper": VECTORS["tadet_loss"]} | VECTORS["edges"]
every_loss = pytest.mark.parametrize("case", LOSS_CASES.values(), ids=LOSS_CASES)
both_precisions = pytest.mark.parametrize("precision", ["float64", "float32"])


def get_config(case):
    implicit_counts = dict(classes=3, groups=3) if case == "three_by_three" else {}
    return SimpleNamespace(**DEFAULT_CONFIG | implicit_counts | CASES[case]["config"])


def linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def layer_norm(w, name, x, eps):
    centered = x - x.mean(-1, keepdims=True)
    deviation = np.sqrt(x.var(-1, keepdims=True) + eps)
    return centered / deviation * w[f"{name}.weight"] + w[f"{name}.bias"]


def gelu(x):
    erf = np.vectorize(math.erf, otypes=[x.dtype])  # numpy has no erf.
    return x * (1 + erf(x / math.sqrt(2))) / 2


def extract_patches(x, patch_size):
    grid = x.shape[1] // patch_size
    x = x.reshape(len(x), grid, patch_size, grid, patch_size, 3)  # (B, S/P, P, S/P, P, 3)
    x = x.transpose(0, 1, 3, 5, 2, 4)  # (B, S/P, S/P, channel, row, column)
    return x.reshape(len(x), grid * grid, -1)  # (B, N, 3·P²)


def split_heads(x, heads):
    x = x.reshape(*x.shape[:2], heads, -1)  # (B, N + 1, M, D)
    return x.swapaxes(1, 2)  # (B, M, N + 1, D)


def merge_heads(x):
    x = x.swapaxes(1, 2)  # (B, N + 1, M, D)
    return x.reshape(*x.shape[:2], -1)  # (B, N + 1, W)


def softmax(z):
    exponentials = np.exp(z - z.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def attention(q, k, v):
    scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1])  # (B, M, queries, keys)
    return softmax(scores) @ v


def apply_block(config, w, name, t):
    u = layer_norm(w, f"{name}.attention_norm", t, config.eps)
    q = split_heads(linear(w, f"{name}.query", u), config.heads)
    k = split_heads(linear(w, f"{name}.key", u), config.heads)
    v = k if config.shared_kv else split_heads(linear(w, f"{name}.value", u), config.heads)
    t = t + linear(w, f"{name}.merge", merge_heads(attention(q, k, v)))
    u = layer_norm(w, f"{name}.mlp_norm", t, config.eps)
    hidden = gelu(linear(w, f"{name}.mlp.0", u))
    return t + linear(w, f"{name}.mlp.2", hidden), q, k, v


def compute_logits(w, name, x):
    z = linear(w, name, x)
    return z[:, 0] if z.shape[1] == 1 else z  # (B,), or (B, K) or (B, G)


def apply_mlp(w, name, x):
    hidden = np.maximum(linear(w, f"{name}.0", x), 0)
    return compute_logits(w, f"{name}.2", hidden)


def apply_probe_head(w, features, mean, variance):
    standardized = (features - mean) / np.sqrt(variance + 1e-5)
    return compute_logits(w, "head.1", standardized)


def compute_adversary_logits(config, w, q, y):
    class_query = merge_heads(q)[:, -1]  # (B, W)
    adversaries = [f"adversary.networks.{label}" for label in range(config.classes)]
    logits_by_class = [apply_mlp(w, name, class_query) for name in adversaries]
    return np.stack([logits_by_class[label][i] for i, label in enumerate(y)])


def forward(config, w, pixels, y):
    """Return the outputs in training mode."""
    t = linear(w, "embedding", extract_patches(pixels / 127.5 - 1, config.patch))
    class_token = w["class_token"].repeat(len(t), axis=0)  # (B, 1, W)
    t = np.concatenate([t, class_token], axis=1) + w["position"]  # (B, N + 1, W)
    for i in range(config.layers):
        s = t
        t, q, k, v = apply_block(config, w, f"blocks.{i}", s)
    features = layer_norm(w, "norm", t, config.eps)[:, -1]  # (B, W)
    if config.probe:
        mean_patch = layer_norm(w, "norm", s, config.eps)[:, :-1].mean(1)
        features = np.concatenate([features, mean_patch], axis=1)  # (B, 2·W)
        z = apply_probe_head(w, features, features.mean(0), features.var(0))
    else:
        z = apply_mlp(w, "head", features)
    adversary_logits = compute_adversary_logits(config, w, q, y)
    outputs = {
        "q": q,
        "k": k,
        "features": features,
        "logits": z,
        "adversary_logits": adversary_logits,
    }
    if not config.shared_kv:
        outputs["v"] = v
    return outputs


def cross_entropy(z, target):
    if z.ndim == 2:
        z = z - z.max(1, keepdims=True)
        return np.log(np.exp(z).sum(1)) - z[np.arange(len(z)), target]
    return np.logaddexp(0, z) - target.astype(z.dtype) * z


def query_loss(q, y, a, classes, groups):
    _, heads, _, channels = q.shape
    total = q.dtype.type(0)
    pairs = list(itertools.combinations(range(groups), 2))
    for label, pair in itertools.product(range(classes), pairs):
        cells = [q[(y == label) & (a == group), :, :-1] for group in pair]  # (count, M, N, D)
        if len(cells[0]) and len(cells[1]):
            gap = cells[0].mean(0) - cells[1].mean(0)  # (M, N, D)
            total += np.linalg.norm(gap, axis=1).sum()
    term_count = classes * len(pairs) * heads * channels
    return total / term_count


def tadet_loss(config, w, z, q, y, a, weights=1):
    """Return Eq. 5's terms, from the logits z and the last block's queries q."""
    task = np.mean(weights * cross_entropy(z, y))
    adversary = np.mean(cross_entropy(compute_adversary_logits(config, w, q, y), a))
    query = q.dtype.type(config.beta) * query_loss(q, y, a, config.classes, config.groups)
    return {"task": task, "adversary": adversary, "query": query, "total": task + adversary + query}


def compute_losses(config, w, pixels, y, a):
    outputs = forward(config, w, pixels, y)
    return tadet_loss(config, w, outputs["logits"], outputs["q"], y, a)


def get_objective(config, name, terms):
    """Return the loss whose gradient the array `name` receives."""
    if name.startswith("adversary."):
        return terms["adversary"]
    return terms["task"] - config.alpha * terms["adversary"] + terms["query"]


def weighted_average_precision(y, a, score, groups=2):
    weight = np.ones(len(y))
    for group in range(groups):
        positives = (y == 1) & (a == group)
        weight[positives] = y.sum() / (groups * positives.sum())
    is_selected = score >= np.unique(score)[::-1, None]  # (distinct scores from the top, examples)
    true_positives = is_selected @ (weight * y)
    precision = true_positives / (is_selected @ weight)
    recall = true_positives / (weight * y).sum()
    return np.sum(precision * np.diff(recall, prepend=0))


def compute_binary_metrics(y, a, score):
    prediction = score > 0
    tpr = [prediction[(y == 1) & (a == group)].mean() for group in (0, 1)]
    fpr = [prediction[(y == 0) & (a == group)].mean() for group in (0, 1)]
    tpr_gap = tpr[0] - tpr[1]
    fpr_gap = fpr[0] - fpr[1]
    return {
        "equalized_odds": (abs(tpr_gap) + abs(fpr_gap)) / 2,
        "balanced_accuracy_difference": abs(tpr_gap - fpr_gap) / 2,
        "balanced_accuracy": (sum(tpr) + 2 - sum(fpr)) / 4,
        "accuracy": np.mean(prediction == y),
        "weighted_average_precision": weighted_average_precision(y, a, score),
    }


def compute_recall_metrics(y, a, prediction, classes, groups):
    is_correct = prediction == y
    recall = np.zeros((classes, groups))
    for k, g in np.ndindex(classes, groups):
        recall[k, g] = is_correct[(y == k) & (a == g)].mean()
    return {
        "equalized_odds": np.ptp(recall, axis=1).mean(),
        "balanced_accuracy_difference": np.ptp(recall.mean(axis=0)),
        "balanced_accuracy": recall.mean(),
        "accuracy": is_correct.mean(),
        "worst_group_accuracy": recall.min(),
    }


def compute_general_metrics(y, a, score, classes, groups):
    if classes == 2:
        prediction = score > 0
        precisions = [weighted_average_precision(y, a, score, groups)]
    else:
        prediction = score.argmax(1)
        p = softmax(score)
        precisions = [
            weighted_average_precision(y == k, a, p[:, k], groups) for k in range(classes)
        ]
    recall_metrics = compute_recall_metrics(y, a, prediction, classes, groups)
    return recall_metrics | {"weighted_average_precision": np.mean(precisions)}


def load_case(case, precision):
    w = {name: np.array(value, precision) for name, value in CASES[case]["weights"].items()}
    batch = CASES[case]["batch"]
    pixels = np.array(batch["pixels"], precision)
    return get_config(case), w, pixels, np.array(batch["y"]), np.array(batch["a"])


def assert_close(actual, expected, precision):
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert value.dtype == precision, name
        assert value.shape == np.shape(expected[name]), name
        error = np.abs(value - np.array(expected[name])).max()
        assert error <= VECTORS["tolerances"][precision], name


@every_case
@both_precisions
def test_forward_pass_matches_the_outputs(case, precision):
    config, w, pixels, y, _ = load_case(case, precision)
    assert_close(forward(config, w, pixels, y), CASES[case]["outputs"], precision)


@both_precisions
def test_probe_evaluates_with_its_running_statistics(precision):
    config, w, pixels, y, _ = load_case("probe", precision)
    features = forward(config, w, pixels, y)["features"]
    z = apply_probe_head(w, features, w["head.0.running_mean"], w["head.0.running_var"])
    assert_close({"logits": z}, {"logits": CASES["probe"]["evaluation_logits"]}, precision)


@both_precisions
def test_running_statistics_have_momentum_one_tenth(precision):
    config, w, pixels, y, _ = load_case("probe", precision)
    features = forward(config, w, pixels, y)["features"]
    batch = {"head.0.running_mean": features.mean(0), "head.0.running_var": features.var(0, ddof=1)}
    updated = {name: 0.9 * w[name] + 0.1 * value for name, value in batch.items()}
    assert_close(updated, CASES["probe"]["running_statistics"], precision)


@every_case
@both_precisions
def test_losses_match_with_and_without_an_empty_cell(case, precision):
    config, w, pixels, y, a = load_case(case, precision)
    actual = compute_losses(config, w, pixels, y, a)
    q = forward(config, w, pixels, y)["q"]
    keep_mask = ~((y == 1) & (a == 0))
    sizes = config.classes, config.groups
    actual["query"] = query_loss(q, y, a, *sizes)  # These cases store L_q without β.
    actual["query_without_cell_10"] = query_loss(q[keep_mask], y[keep_mask], a[keep_mask], *sizes)
    assert_close(actual, CASES[case]["losses"], precision)


def assert_directional_derivatives(config, compute_terms, arrays, gradients):
    """Check each gradient by a central difference along one random direction."""
    rng = np.random.default_rng(0)
    step = 1e-6
    derivatives = {}
    expected = {}
    for name, gradient in gradients.items():
        direction = rng.normal(size=arrays[name].shape)
        above = compute_terms(arrays | {name: arrays[name] + step * direction})
        below = compute_terms(arrays | {name: arrays[name] - step * direction})
        difference = get_objective(config, name, above) - get_objective(config, name, below)
        derivatives[name] = difference / (2 * step)
        expected[name] = np.sum(direction * gradient)
    assert_close(derivatives, expected, "float64")


@every_case
def test_gradients_match_finite_differences(case):
    config, w, pixels, y, a = load_case(case, "float64")
    assert_directional_derivatives(
        config, lambda w: compute_losses(config, w, pixels, y, a), w, CASES[case]["gradients"]
    )


def load_loss_case(case, precision):
    """Return the config, the arrays and the loss function of a case of Eq. 5 alone."""
    config = SimpleNamespace(**DEFAULT_CONFIG | case["config"])
    inputs = case["weights"] | case["inputs"]
    y = np.array(inputs.pop("y"))
    a = np.array(inputs.pop("a"))
    arrays = {name: np.array(value, precision) for name, value in inputs.items()}
    return config, arrays, lambda w: tadet_loss(config, w, w["logits"], w["q"], y, a, w["weights"])


@every_loss
@both_precisions
def test_eq_5_matches_its_terms(case, precision):
    config, arrays, compute_terms = load_loss_case(case, precision)
    actual = compute_adversary_logits(config, arrays, arrays["q"], case["inputs"]["y"])
    assert_close(compute_terms(arrays), case["terms"], precision)
    assert_close({"logits": actual}, {"logits": case["adversary_logits"]}, precision)


@every_loss
def test_eq_5_reverses_the_gradient_of_the_queries_but_not_of_the_adversaries(case):
    """At a norm of 0 the loss is symmetric, so the central difference is 0."""
    config, arrays, compute_terms = load_loss_case(case, "float64")
    assert_directional_derivatives(config, compute_terms, arrays, case["gradients"])


def test_edge_cases_expose_inferred_counts_overflow_and_a_zero_norm():
    edges = VECTORS["edges"]
    absent = edges["last_class_and_group_absent"]
    q, y, a = (np.array(absent["inputs"][name]) for name in "qya")
    naive_loss = absent["config"]["beta"] * query_loss(q, y, a, y.max() + 1, a.max() + 1)
    assert abs(naive_loss - absent["terms"]["query"]) > 0.1
    for name in ("overflow", "overflow_of_a_softmax"):
        with np.errstate(over="ignore"):
            assert np.isinf(np.exp(edges[name]["inputs"]["logits"])).any()
    q, y, a = (np.array(edges["norm_of_zero"]["inputs"][name]) for name in "qya")
    assert query_loss(q[y == 0], y[y == 0], a[y == 0], 1, 2) == 0


def test_scored_cases_cover_each_sign_of_each_gap():
    signs = set()
    for case in VECTORS["scored"]:
        y, a, score = (np.array(case[name]) for name in ("y", "a", "score"))
        fpr, tpr = ([(score[(y == k) & (a == g)] > 0).mean() for g in (0, 1)] for k in (0, 1))
        signs.add((tpr[0] > tpr[1], fpr[0] > fpr[1], tpr[0] - tpr[1] > fpr[0] - fpr[1]))
    assert len({sign[:2] for sign in signs}) == 4 and len({sign[2] for sign in signs}) == 2


@pytest.mark.parametrize("case", VECTORS["scored"])
def test_scored_cases_match_the_five_metrics(case):
    y, a, score = (np.array(case[name]) for name in ("y", "a", "score"))
    assert_close(compute_binary_metrics(y, a, score), case["metrics"], "float64")


def test_three_by_three_predictions_match_the_metrics():
    (case,) = VECTORS["three_by_three"]["scored"]
    y, a, prediction = (np.array(case[name]) for name in ("y", "a", "prediction"))
    assert_close(
        compute_recall_metrics(y, a, prediction, classes=3, groups=3), case["metrics"], "float64"
    )


@pytest.mark.parametrize("case", ["three_by_two", "two_by_four"])
def test_logits_match_the_metrics_with_unequal_class_and_group_counts(case):
    config = get_config(case)
    (scored,) = CASES[case]["scored"]
    y, a, score = (np.array(scored[name]) for name in ("y", "a", "score"))
    actual = compute_general_metrics(y, a, score, config.classes, config.groups)
    assert_close(actual, scored["metrics"], "float64")
