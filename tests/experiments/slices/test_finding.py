"""`tadet.slices`, on synthetic features in which one cluster of one class has more errors."""

import numpy as np
import pytest

import tadet


def make_planted_slice(seed=0, row_count=1200, slice_error_rate=0.6):
    """Return the classes, the predictions, the features, and a mask of the planted slice."""
    rng = np.random.default_rng(seed)
    clusters = rng.integers(4, size=row_count)
    features = 6 * np.eye(4)[clusters] + rng.normal(size=(row_count, 4))
    y_true = rng.integers(2, size=row_count)
    in_slice = (clusters == 0) & (y_true == 1)
    is_error = rng.random(row_count) < np.where(in_slice, slice_error_rate, 0.1)
    return y_true, y_true ^ is_error, features, in_slice


@pytest.mark.parametrize("seed", range(3))
def test_first_slice_is_the_planted_one(seed):
    y_true, y_pred, features, in_slice = make_planted_slice(seed)
    first, *_ = tadet.slices(y_true, y_pred, features)
    assert first.label == 1
    assert in_slice[first.rows].mean() > 0.9
    assert first.recall.low < 0.4 < first.recall.high < first.rest.low
    assert sorted([*first.rows, *first.others]) == np.flatnonzero(y_true == 1).tolist()


def test_recall_is_measured_on_the_holdout_half():
    y_true, y_pred, features, _ = make_planted_slice()
    first, *_ = tadet.slices(y_true, y_pred, features)
    assert 0.35 < first.tested / len(first.rows) < 0.65
    correct_count = first.recall.value * first.tested
    assert correct_count == pytest.approx(round(correct_count))


def test_slices_are_sorted_by_recall_gap():
    y_true, y_pred, features, _ = make_planted_slice(row_count=2400)
    is_always_wrong = (features[:, 1] > 3) & (y_true == 0)
    slices = tadet.slices(y_true, np.where(is_always_wrong, 1, y_pred), features)
    labels = [confirmed.label for confirmed in slices]
    assert labels[0] == 0
    assert 1 in labels


def test_errors_independent_of_the_features_are_rarely_confirmed():
    false_positive_count = 0
    for seed in range(12):
        y_true, y_pred, features, _ = make_planted_slice(seed, 400, slice_error_rate=0.1)
        false_positive_count += bool(tadet.slices(y_true, y_pred, features))
    assert false_positive_count <= 1


def test_one_misclassified_person_with_many_rows_is_not_a_slice():
    rng = np.random.default_rng(0)
    person_ids = np.concatenate([np.arange(400), np.full(150, 400)])
    is_outlier = person_ids == 400
    features = rng.normal(size=(550, 4)) + 9 * is_outlier[:, None]
    y_true = np.where(is_outlier, 1, person_ids % 2)
    y_pred = y_true ^ (is_outlier | (rng.random(550) < 0.1))
    assert tadet.slices(y_true, y_pred, features, person_ids) == []
    assert tadet.slices(y_true, y_pred, features)  # As 150 people, those rows are a slice.


def test_pandas_input_gives_positional_rows_and_original_labels():
    pandas = pytest.importorskip("pandas")
    y_true, y_pred, features, _ = make_planted_slice()
    class_names = np.array(["cat", "dog"], object)
    columns = dict(y_true=class_names[y_true], y_pred=class_names[y_pred])
    frame = pandas.DataFrame(columns, index=np.arange(1200)[::-1])
    feature_frame = pandas.DataFrame(features, index=frame.index)
    first, *_ = tadet.slices(frame.y_true, frame.y_pred, feature_frame)
    assert first.label == "dog"
    assert first.rows.tolist() == tadet.slices(y_true, y_pred, features)[0].rows.tolist()


def test_row_of_unknown_class_is_in_no_slice():
    y_true, y_pred, features, _ = make_planted_slice()
    is_unknown = np.arange(len(y_true)) % 5 == 0
    first, *_ = tadet.slices(np.where(is_unknown, np.nan, y_true), y_pred, features)
    assert not is_unknown[first.rows].any()


def test_model_without_errors_has_no_slice():
    y_true, _, features, _ = make_planted_slice()
    assert tadet.slices(y_true, y_true, features) == []


def test_single_class_is_searched():
    y_true, y_pred, features, in_slice = make_planted_slice()
    mask = y_true == 1
    first, *_ = tadet.slices(y_true[mask], y_pred[mask], features[mask])
    assert in_slice[mask][first.rows].mean() > 0.9


def test_warning_names_a_class_that_is_too_small():
    y_true, y_pred, features, _ = make_planted_slice()
    y_true[:10] = y_pred[:10] = 7
    with pytest.warns(UserWarning, match="7"):
        assert tadet.slices(y_true, y_pred, features)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda y_true, y_pred, x: (y_true[:60], y_pred[:60], x[:60]), "too few"),
        (lambda y_true, y_pred, x: (y_true, y_pred, x[1:]), "features.*1199"),
        (lambda y_true, y_pred, x: (y_true, y_pred, np.where(x > 8, np.nan, x)), "finite"),
        (lambda y_true, y_pred, x: (y_true, y_pred, x.astype(str)), "numbers"),
    ],
)
def test_invalid_input_is_rejected(corrupt, message):
    y_true, y_pred, features, _ = make_planted_slice()
    with pytest.raises(ValueError, match=message):
        tadet.slices(*corrupt(y_true, y_pred, features))
