"""Fixtures for the toolkit's tests."""

import pytest

from experiments import catalogue, runs
from experiments.debias import candidates
from experiments.tables import read_attributes


@pytest.fixture
def run(run_settings):
    """A function that trains the run of `run_settings` with overrides; it returns the path."""

    def train_run(**overrides):
        config = catalogue.create(**run_settings | overrides)
        return runs.run(config, config.load_data())

    return train_run


@pytest.fixture(scope="session")
def many(faces, tmp_path_factory):
    """Flags for a table of `faces` with four classes and three groups, a tenth of them unknown."""
    files, _, values = read_attributes(faces, ["Smiling", "Male"])
    rows = ["file,kind,site,split"]
    for index, (file, (smiling, male)) in enumerate(zip(files, values.tolist(), strict=True)):
        kind = f"{('grave', 'smiling')[smiling]} {('woman', 'man')[male]}"
        site = ("north", "south", "west")[index % 3] if index % 10 else "unknown"
        rows.append(f"{file},{kind},{site},{(index >= 300) + (index >= 450)}")
    table = tmp_path_factory.mktemp("many") / "table.csv"
    table.write_text("\n".join(rows))
    return dict(data=str(table), images=str(faces), task="kind", protected="site")


@pytest.fixture(scope="module")
def shorten_frontier():
    """Fit fewer candidates on fewer folds, to save time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "GAP_WEIGHTS", (0, 30))
        patch.setattr(candidates, "FOLD_COUNT", 2)
        yield
