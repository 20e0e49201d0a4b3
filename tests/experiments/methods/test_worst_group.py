"""JTT and DFR, for users who know the group of only some rows."""

import pytest
import torch

import tadet
from experiments import linear_models
from experiments.methods import dfr, jtt
from experiments.runs import read_results, read_scored
from experiments.tables import load_dataset, read_attributes


@pytest.fixture(scope="module")
def sparse_group_tables(faces, tmp_path_factory):
    """Two tables in which 90% of the training groups are blank, and the others are opposite."""
    files, _, values = read_attributes(faces, ["Smiling", "Male"])
    tables = []
    for flipped in (False, True):
        rows = ["file,Smiling,Male,split"]
        for i, (file, (y, a)) in enumerate(zip(files, values.tolist(), strict=True)):
            split = (i >= 300) + (i >= 450)
            group = a if split else "" if i % 10 else a != flipped
            rows.append(f"{file},{y},{group},{split}")
        path = tmp_path_factory.mktemp("blank") / "table.csv"
        path.write_text("\n".join(rows))
        tables.append(dict(data=str(path), images=str(faces), protected="Male"))
    return tables


@pytest.mark.parametrize("method", ["jtt", "dfr"])
def test_training_groups_are_never_read(toy_models, run, sparse_group_tables, method):
    directories = [run(**table, method=method) for table in sparse_group_tables]
    assert read_results(directories[0])["dataset"]["left_out"]["unknown_group"] == 270
    first, second = (tadet.load(directory).state_dict() for directory in directories)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_jtt_weights_the_first_models_errors_by_lambda_plus_one(faces):
    dataset = load_dataset(faces, "Smiling", "Male", 8)
    y, a = dataset.train.y, dataset.train.a
    always_yes = tadet.ViT(8, 4, 6, 1, 2, 4)
    always_yes.head[2].bias.data.fill_(9)
    method = jtt.JTT(always_yes, y, a, upweight=3.0)
    method.consult(always_yes, dataset)
    logits, rows = torch.randn(len(y), 1), torch.randperm(len(y))
    loss = method(tadet.Outputs(logits, logits), tadet.Batch(y[rows], a[rows], rows)).total()
    weights = torch.where(y[rows] == 0, 4, 1)
    torch.testing.assert_close(
        loss, (weights * tadet.bce(logits[:, 0], y[rows])).sum() / weights.sum()
    )


def test_jtt_trains_from_scratch_after_a_short_baseline(toy_models, run):
    directory = run(method="jtt", upweight=0.0, baseline_epochs=1, select="weighted-ap")
    assert read_results(directory)["baseline"] == run(epochs=1).name
    torch.testing.assert_close(tadet.load(directory).state_dict(), tadet.load(run()).state_dict())


@pytest.mark.parametrize(("upweight", "expects_warning"), [(0.0, False), (50.0, True)])
def test_jtt_warns_if_errors_have_most_of_the_weight(toy_models, run, upweight, expects_warning):
    findings = read_results(run(method="jtt", upweight=upweight, epochs=1))["findings"]
    assert ("warning" in findings) == expects_warning


@pytest.mark.parametrize(
    ("error_count", "upweight"), [(0, 2), (20, 2), (25, 2), (40, 0.5), (70, 0)]
)
def test_default_upweight_gives_errors_at_most_half_of_the_weight(error_count, upweight):
    assert jtt.compute_default_upweight(torch.arange(100) < error_count) == pytest.approx(upweight)


def test_jtt_example_weights_match_hand_computed_values():
    weights = jtt.compute_example_weights(torch.tensor([True, False, False, False]), upweight=4)
    assert weights.tolist() == [2.5, 0.5, 0.5, 0.5]


def test_dfr_changes_only_the_last_layer_and_validates_on_held_out_rows(
    toy_models, run, monkeypatch
):
    recorded = []
    split = dfr.split_stratified_halves

    def record_halves(cells):
        recorded.append(split(cells))
        return recorded[-1]

    monkeypatch.setattr(dfr, "split_stratified_halves", record_halves)
    directory = run(method="dfr")
    before, after = (tadet.load(path).state_dict() for path in (run(), directory))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"head.2.weight", "head.2.bias"}
    files = read_scored(run(), "validation").files
    ((fit_rows, _),) = recorded
    assert read_scored(directory, "validation").files == sorted(
        set(files) - {files[row] for row in fit_rows}
    )


def test_balanced_sample_undersamples_to_the_smallest_cell():
    cells = torch.tensor([0] * 9 + [1] * 2 + [3] * 5)
    rows = dfr.sample_balanced_rows(cells)
    assert cells[rows].tolist() == [0, 0, 1, 1, 3, 3] and len(rows.unique()) == 6


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_matches_scikit_learn(classes):
    sklearn = pytest.importorskip("sklearn.linear_model")
    torch.manual_seed(0)
    y = torch.randint(classes, (200,))
    x = (torch.randn(200, 3) + y[:, None] + 5) * torch.tensor([1, 10, 0.1])
    standardized = ((x - x.mean(dim=0)) / x.std(dim=0)).numpy()
    reference = sklearn.LogisticRegression(alpha=0.05 * 200, tol=1e-8).fit(standardized, y.numpy())
    actual = tadet.probabilities(
        linear_models.fit_logistic_regression(x, y, classes, l2_penalty=0.05).score(x)
    )
    assert actual.numpy() == pytest.approx(reference.predict_proba(standardized), abs=1e-3)
