"""The two promises: what a release offered still works, and what it stored still opens.

Each directory under released/ was made by that release's own code, through released/make.py.
"""

import csv
import importlib.util
import inspect
import json
import pkgutil
import re
import shlex
import shutil
import sys
import typing
from annotationlib import Format
from pathlib import Path

import pytest
import torch
from support import ROOT

import tadet
import train
from experiments import catalogue, cli, predict, stats
from experiments.runs import names_in, read_results, read_scored
from experiments.tables import load_dataset

# The upgrade steps of CHANGELOG.md: for 0.2.0's programs, and for the defaults that have changed.
PROGRAMS = {
    "experiments.pretrained": "--pretrained",
    "experiments.debias": "debias",
    "experiments.adversarial_mask": "--method adversarial-mask",
    "experiments.dbvae": "--method dbvae",
    "experiments.reductions": "--method reductions",
    "experiments.repair": "--method repair",
}
FORMER_DEFAULTS = {
    "adversarial-mask": "--critic-norm batch --mask-loss reversal --alpha 5 --finetune-lr 0.0001",
    "repair": "--keep threshold",
    "jtt": "--upweight 2",
}
BEFORE_0_5 = {"tadet": "--queries raw"}  # In the small presets.
# What the docs once showed and is gone, each with the words that CHANGELOG.md has for it.
REMOVED = {
    "metrics:bootstrap": "`metrics.bootstrap`",
    "tadet:Method.outputs": "`Method.outputs`",
    "tadet:Method.version": "`Method.version`",
    "tadet:Method.steady": "`Method.steady`",
    "debias --learn": "`--learn`",
    "debias --lr": "`--lr`",
    "debias --batch-size": "`--batch-size`",
    "debias --compile": "`--compile`",
}
# What has moved, by its new home. The changelog names each.
MOVED = {
    "train": (
        "experiments.runs",
        "Config run run_folder finished read_results read_scored names_in",
    ),
    "data": ("experiments.tables", "load_dataset read_attributes Dataset Split"),
    "metrics": (
        "experiments.stats",
        """auc calibration_error model_leakage dataset_leakage bias_amplification
        read_predictions summarize report change_over_seeds""",
    ),
    "tadet": ("experiments.methods", "Method"),
}


def get_current_name(name):
    """Where a documented name is today."""
    module, _, member = name.partition(":")
    new_module, names = MOVED.get(module, ("", ""))
    return f"{new_module}:{member}" if member.partition(".")[0] in names.split() else name


def parse_flags(words):
    """Flags and their values as a dictionary."""
    return dict(re.findall(r"(--[\w-]+)(?: ([^-]\S*))?", words))


class Release:
    """What make.py recorded in one folder."""

    def __init__(self, path):
        self.path = path
        self.is_before_0_4 = path.name in ("0.2.0", "0.3.0")
        self.documented = {"names": {}, "flags": {}}  # Release 0.2.0 had no reference pages.
        if (path / "documented.json").exists():
            self.documented = json.loads((path / "documented.json").read_text())
        commands = json.loads((path / "commands.json").read_text())
        self.columns = commands["columns"]
        self.finished = commands["finished"]
        self.interrupted = commands["interrupted"]
        self.folders = {
            command: Path(directory) for command, directory in commands["folders"].items()
        }
        self.debiased = commands.get("debiased", {})  # Release 0.2.0 had no such command.
        self.of_features = commands.get("of_features")  # These two are from 0.5.0 on.
        self.core_interrupted = commands.get("core_interrupted")
        self.refitted = commands.get("refitted")  # From 0.6.0 on.

    def flags(self, command, more=""):
        """The flags of today's `tadet` that mean what this command meant."""
        program, _, words = command.partition(" ")
        if "backbone" in words:
            pytest.importorskip("safetensors")
        flags = parse_flags(f"{self.columns} {PROGRAMS.get(program, '')} {words} {more}")
        if self.is_before_0_4:
            former_value = FORMER_DEFAULTS.get(flags.get("--method"), "")
            flags = parse_flags(f"--preset paper {former_value}") | flags
        if self.path.name < "0.5" and flags.get("--preset") in ("small", "tiny"):
            flags = parse_flags(BEFORE_0_5.get(flags.get("--method"), "")) | flags
        return shlex.split(" ".join(f"{flag} {value}" for flag, value in flags.items()))

    def models(self):
        folders = [self.folders[command].as_posix() for command in self.finished]
        return [*folders, *self.debiased.values()]


RELEASES = {path.name: Release(path) for path in sorted(ROOT.glob("tests/released/[0-9]*"))}
every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def parametrize_releases(name, get_values):
    """Run a test on every release, for each of the values that `values_of` finds in it."""
    cases = []
    for version, release in RELEASES.items():
        for value in get_values(release):
            cases.append(pytest.param(release, value, id=f"{version} {value}"))
    return pytest.mark.parametrize(("release", name), cases)


@pytest.fixture
def release_copy(release, tmp_path, monkeypatch):
    """Work in a copy of what the release left, in its precision."""
    monkeypatch.chdir(shutil.copytree(release.path, tmp_path / "released"))
    monkeypatch.setattr(train, "select_dtype", lambda device: torch.float32)
    monkeypatch.setattr(sys, "argv", ["tadet"])


def load_run_dataset(settings, size):
    columns = (settings["task"], settings["protected"])
    return load_dataset(settings["data"], *columns, size, images=settings.get("images"))


@pytest.mark.skipif("dev" in tadet.__version__, reason="this version is not a release")
def test_this_release_has_stored_its_files():
    hint = f"Run: python tests/released/make.py . tests/released/{tadet.__version__}"
    assert tadet.__version__ in RELEASES, hint


def assert_accepts_former_calls(function, former_value, name):
    """Every call that suited the former parameters suits the function."""
    positional, _, keyword_only = former_value.partition("*")
    names = [word.rstrip("=") for word in positional.split()]
    signature = inspect.signature(
        getattr(function, "fget", function), annotation_format=Format.STRING
    )
    assert list(signature.parameters)[: len(names)] == names, name
    signature.bind_partial(**{word.rstrip("="): None for word in keyword_only.split()})
    required = [word for word in f"{positional} {keyword_only}".split() if not word.endswith("=")]
    signature.bind(**dict.fromkeys(required))


@every_release
def test_every_documented_name_exists_with_its_parameters(release):
    for name, former_value in release.documented["names"].items():
        if name in REMOVED or name.endswith(".arch"):  # `Model` only declares its `arch`.
            continue
        if "FairClassifier" in name and not importlib.util.find_spec("sklearn"):
            continue
        name = get_current_name(name) if release.path.name < "0.5" else name
        owner, _, member = name.rpartition(".")
        if former_value is None and ":" in owner:
            owner_class = pkgutil.resolve_name(owner)
            assert hasattr(owner_class, member) or member in typing.get_type_hints(owner_class), (
                name
            )
        elif former_value is None:
            assert inspect.isclass(pkgutil.resolve_name(name))
        else:
            assert_accepts_former_calls(pkgutil.resolve_name(name), former_value, name)


@parametrize_releases("command", lambda release: release.documented["flags"])
def test_every_documented_flag_exists(release, command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tadet"])
    methods = [f"--method={name}" for name in catalogue.METHODS] if command == "train" else []
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help", *methods])
    current_flags = re.findall(r"--[\w-]+", capsys.readouterr().out)
    flags = release.documented["flags"][command].split()
    assert [
        flag for flag in flags if flag not in current_flags and f"{command} {flag}" not in REMOVED
    ] == []


def test_changelog_lists_every_removed_name():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    moved = [f"`{name}`" for _, names in MOVED.values() for name in names.split()]
    assert [words for words in [*REMOVED.values(), *moved] if words not in changelog] == []


@parametrize_releases("directory", lambda release: release.models())
def test_an_old_model_gives_its_old_scores(release, release_copy, directory):
    model = tadet.load(directory)
    results = read_results(directory)
    dataset = load_run_dataset(results["config"], model.image_size)
    torch.manual_seed(0)  # A mixture draws its members as its run did.
    train.predict(model, dataset.validation, 16)
    stored = read_scored(Path(directory))
    tolerance = (
        0.02 if results["method"] == "debias" else 1e-3
    )  # It scores features cached in float16.
    assert train.predict(model, dataset.test, 16).score == pytest.approx(
        stored.score, abs=tolerance
    )
    summary = stats.summarize(stored, names_in(results))
    if results["method"] == "debias" and release.path.name >= "0.5":  # Its scores' are the risk's.
        with open(f"{directory}/predictions.csv") as file:
            risk = {row["file"]: float(row["risk"]) for row in csv.DictReader(file)}
        risk_predictions = stored._replace(score=[risk[name] for name in stored.files])
        summary = stats.summarize(risk_predictions, names_in(results), "probability")
    actual = json.loads(
        json.dumps(summary),
        parse_constant=lambda _: None,  # NaN is stored as null.
        parse_float=lambda text: pytest.approx(float(text), abs=1e-6),  # A stored risk is rounded.
    )
    assert {key: actual[key] for key in results["test"]} == results["test"]


@every_release
def test_an_interrupted_run_continues_to_the_old_result(release, release_copy, capsys):
    directory = release.folders[release.interrupted]
    assert cli.main(release.flags(release.interrupted, f"--resume {directory}")) == 0
    assert "after epoch 1" in capsys.readouterr().err
    actual = read_scored(directory)
    assert actual.score == pytest.approx(
        stats.read_predictions("uninterrupted.csv").score, abs=1e-5
    )


@parametrize_releases("directory", lambda release: filter(None, [release.core_interrupted]))
def test_train_py_resumes_a_released_run_to_the_stored_result(release, release_copy, directory):
    assert train.main(["--resume", directory]) == 0
    expected = stats.read_predictions("core-uninterrupted.csv").score
    assert read_scored(Path(directory)).score == pytest.approx(expected, abs=1e-5)


@parametrize_releases("directory", lambda release: filter(None, [release.of_features]))
def test_an_old_model_of_features_gives_its_old_scores(release, release_copy, directory):
    predictions = predict.predict(directory, "numbers.csv")
    probabilities = {answer.file: answer.probabilities["yes"] for answer in predictions}
    stored = read_scored(Path(directory))
    expected = torch.tensor(stored.score).sigmoid().tolist()
    assert [probabilities[name] for name in stored.files] == pytest.approx(expected, abs=1e-4)


@parametrize_releases("directory", lambda release: filter(None, [release.refitted]))
def test_an_old_refitted_checkpoint_gives_its_old_predictions(
    release, release_copy, directory, capsys
):
    pytest.importorskip("transformers")
    assert cli.main(["predict", directory, "faces/img_align_celeba.zip"]) == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    probabilities = {Path(row["file"]).name: float(row["probability_yes"]) for row in rows}
    stored = read_scored(Path(directory))
    expected = torch.tensor(stored.score).sigmoid().tolist()
    assert [probabilities[name] for name in stored.files] == pytest.approx(expected, abs=1e-3)
    assert cli.main(["report", directory, "--html=report.html"]) == 0


# L-BFGS, which `reductions` fits by, magnifies the last bit in which two processors differ.
@parametrize_releases(
    "command",
    lambda release: [command for command in release.finished if "reductions" not in command],
)
def test_training_again_gives_the_old_weights(release, release_copy, command):
    assert cli.main(release.flags(command, "--out again")) == 0
    old = release.folders[command]
    (directory,) = Path("again").glob(f"*/{old.name.rpartition('-')[0]}-*")
    actual, expected = (tadet.load(path).state_dict() for path in (directory, old))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
