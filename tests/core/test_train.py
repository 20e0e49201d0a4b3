"""The training loop, and `python train.py`."""

import dataclasses
import json
import math
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_run, needs_sigkill

import data
import metrics
import tadet
import train

CUSTOM_METHOD = """
import tadet

class Custom(tadet.Method):
    defaults = {"gamma": 0.5, "squared": False}

    def forward(self, out, batch):
        size = out.features.square() if self.settings.squared else out.features.abs()
        return self.loss(out, batch, size=self.settings.gamma * size.mean())
"""


@pytest.fixture
def run_training(build_argv, capsys):
    """A function that runs the command and returns its run directory. `output` has its text."""

    def run(**overrides):
        assert train.main(build_argv(**overrides)) == 0
        run.output = capsys.readouterr()
        return Path(run.output.out.rpartition("Saved in ")[2].strip())

    return run


@pytest.fixture
def get_error(capsys):
    """A function that runs a command which must fail, and returns its error message."""

    def run(flags):
        capsys.readouterr()
        assert train.main(flags) == 1
        output = capsys.readouterr()
        assert output.out == ""
        return output.err.splitlines()[-1]

    return run


@pytest.fixture
def interrupt_training(build_argv, tmp_path, monkeypatch):
    """A function that interrupts an mmd run after its first checkpoint. Returns its directory."""
    save_checkpoint = train.save_checkpoint

    def run(**overrides):
        checkpoint_paths = []

        def save_and_interrupt(path, *arguments):
            save_checkpoint(path, *arguments)
            if path.parent.name.startswith("mmd"):
                checkpoint_paths.append(path)
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(train, "save_checkpoint", save_and_interrupt)
            assert train.main(build_argv(method="mmd", **overrides)) == 130
        return checkpoint_paths[0].parent

    return run


@pytest.fixture(scope="module")
def other_faces(tmp_path_factory):
    return data.draw_faces(tmp_path_factory.mktemp("other_faces"), count=600, seed=1)


def read_results(directory):
    return json.loads((directory / "results.json").read_text(), parse_constant=pytest.fail)


def write_method(directory, source=CUSTOM_METHOD):
    """Write `source` to a file in `directory`, and return its value for --method."""
    (directory / "custom.py").write_text(source)
    return f"{directory}/custom.py:Custom"


def save_untrained_model(path, task="Smiling", **options):
    model = tadet.ViT(**train.MODEL_CONFIGS["vit"]["tiny"], **options)
    model.task = task
    tadet.save(model, path)
    return path


# ---- The training loop ----
@pytest.fixture(scope="module")
def split(faces):
    return data.load_dataset(faces, "Smiling", "High_Cheekbones", 32).train


@pytest.fixture
def model():
    return tadet.ViT(**train.MODEL_CONFIGS["vit"]["tiny"])


def fit_with_scores(model, method, split, directory, scores, collapsed_epochs=()):
    """Fit one single-step epoch for each validation score. Return `position` after each epoch."""
    stage = train.Stage(len(scores), 1e-3, len(split), 0.0, "constant", "random", 0, "off")
    positions = []

    def validate(history):
        positions.append(model.position.clone())
        return {
            "validation": {"weighted_average_precision": scores[len(history)]},
            "collapsed": len(history) + 1 in collapsed_epochs,
        }

    train.fit(model, method, split, stage, directory / "checkpoint.pt", validate)
    return positions


@pytest.mark.parametrize(
    ("rule", "collapsed_epochs", "expected_epoch"),
    [("weighted-ap", [], 2), ("last", [], 4), ("weighted-ap", [2], 3), ("last", [3, 4], 2)],
)
def test_fit_restores_the_selected_epoch(
    model, split, tmp_path, rule, collapsed_epochs, expected_epoch
):
    method = tadet.Baseline(model, split.y, split.a, select=rule)
    scores = [0.5, 0.9, 0.9, 0.7]
    positions = fit_with_scores(model, method, split, tmp_path, scores, collapsed_epochs)
    matches = [epoch for epoch, value in enumerate(positions, 1) if value.equal(model.position)]
    assert matches == [expected_epoch]


@pytest.mark.parametrize(("options", "multiplier"), [({}, 10), ({"adversary_speed": 3}, 3)])
def test_step_scales_the_adversary_learning_rate_and_clears_gradients(
    model, split, tmp_path, options, multiplier
):
    method = tadet.Tadet(model, split.y, split.a, **options)
    weights = [model.embedding.weight, next(method.parameters())]
    initial_weights = [weight.clone() for weight in weights]
    fit_with_scores(model, method, split, tmp_path, [0.5])
    # Adam's first step changes each weight by the learning rate.
    changes = [(w - w0).abs().max().item() for w, w0 in zip(weights, initial_weights, strict=True)]
    assert changes == pytest.approx([1e-3, multiplier * 1e-3], rel=0.01)
    assert all(weight.grad is None for weight in weights)


def test_cosine_schedule_warms_up_and_decays():
    stage = train.Stage(1, 2.0, 1, 0.0, "cosine", "random", 0, "off")
    learning_rates = [stage.get_learning_rate(progress) for progress in (0.05, 0.1, 0.55, 1)]
    assert learning_rates == pytest.approx([1, 2, 1, 0])


def test_paper_preset_has_the_papers_model_and_schedule():
    config = train.parse_arguments(["--task=y", "--protected=a", "--preset=paper"])
    assert (config.epochs, config.batch_size, config.lr, config.weight_decay) == (50, 32, 1e-4, 0)
    with torch.device("meta"):
        assert tadet.ViT(**train.MODEL_CONFIGS["vit"]["paper"]).shape == tadet.ViT().shape


@pytest.mark.parametrize(
    ("ba", "earlier_ba", "starting_ba", "cell_size", "expected"),
    [
        (0.69, 0.5, 0.9, 1000, True),  # Half of the margin over chance is 0.2.
        (0.71, 0.5, 0.9, 1000, False),
        (0.69, 0.9, 0.0, 1000, True),
        (0.50, 0.64, 0.0, 1000, False),  # An epoch under 0.65 is not a reference.
        (0.69, 0.5, 0.9, 4, False),  # Two standard errors are 0.25.
    ],
)
def test_collapse_thresholds(ba, earlier_ba, starting_ba, cell_size, expected):
    validation = {"balanced_accuracy": ba, "cell_counts": [cell_size] * 4}
    history = [{"validation": {"balanced_accuracy": earlier_ba}}]
    assert train.has_collapsed(validation, history, starting_ba, class_count=2) == expected


def mock_validation(monkeypatch, *ba_ap_pairs):
    """Override BA and weighted AP in the first calls of `metrics.evaluate_predictions`."""
    evaluate_predictions = metrics.evaluate_predictions
    overrides = (
        {"balanced_accuracy": ba, "weighted_average_precision": ap, "cell_counts": [1000] * 4}
        for ba, ap in ba_ap_pairs
    )
    monkeypatch.setattr(
        metrics,
        "evaluate_predictions",
        lambda predictions: evaluate_predictions(predictions) | next(overrides, {}),
    )


@pytest.mark.parametrize("rule", ["weighted-ap", "last"])
def test_run_never_selects_a_collapsed_epoch(run_training, monkeypatch, rule):
    mock_validation(monkeypatch, (0.9, 0.7), (0.9, 0.8), (0.5, 0.99))
    results = read_results(run_training(epochs=3, select=rule))
    assert results["selected_epoch"] == 2
    assert [record.get("collapsed") for record in results["history"]] == [None, None, True]
    assert re.search(r"^baseline 3/3 .*collapsed", run_training.output.err, re.M)
    assert re.search(r"Warning.*epoch 3", run_training.output.out)


def test_run_fails_if_every_epoch_collapses(build_argv, get_error, tmp_path, monkeypatch):
    init = save_untrained_model(tmp_path / "model.pt")
    mock_validation(monkeypatch, (0.9, 0.9), (0.5, 0.9), (0.5, 0.9))  # The first is for --init.
    assert "collapsed" in get_error(build_argv(method="mmd", init=init, epochs=None))
    assert not list(tmp_path.glob("runs/*/*/results.json"))


def test_run_reports_a_baseline_whose_loss_stopped_being_finite(run_training, monkeypatch):
    def forward(self, out, batch):
        factor = math.nan if batch.progress > 2 / 3 else 1.0
        return self.loss(out, batch, penalty=factor * torch.ones(()))

    monkeypatch.setattr(tadet.Baseline, "forward", forward)
    run_training(method="finetune", epochs=3, finetune_epochs=1)
    assert re.search(r"baseline.*finite in epoch 3", "".join(run_training.output))


# ---- The log ----
def test_log_has_the_hyperparameters_loss_terms_and_selected_epoch(run_training):
    directory = run_training(method="tadet", beta=0.5)
    log = run_training.output.err
    heading = " ".join(log.partition("baseline 1/2")[0].split())
    for entry in [
        "width=64 (paper preset: 512)",
        "epochs=2 (paper preset: 50)",
        "epochs=2 (paper preset: 10)",
        "lr=0.001 (paper preset: 0.0001)",
        "lr=0.0001,",
        "alpha=1.0 (paper preset: 3.0)",
        "beta=0.5 (paper preset: 1.0)",
        "queries=standardised (paper preset: raw)",
        "reversal=constant,",
    ]:
        assert entry in heading

    for stage_directory in (directory.with_name("baseline-seed0-1"), directory):
        results = read_results(stage_directory)
        name = results["method"]
        scores = []
        for record in results["history"]:
            (line,) = re.findall(rf"^{name} {record['epoch']}/2 .*", log, re.M)
            for term, value in record["loss"].items():
                assert f"{term} {value:.3f}" in line
            scores.append(record["validation"]["weighted_average_precision"])
            assert f"weighted-ap {100 * scores[-1]:.1f}" in line
        expected_epoch = scores.index(max(scores)) + 1
        assert results["selected_epoch"] == expected_epoch
        assert re.search(rf"^{name}: selected epoch {expected_epoch} ", log, re.M)
    assert list(results["history"][0]["loss"]) == ["task", "adversary", "query"]


def test_log_marks_class_rebalancing_and_shows_the_worst_group_metric(build_argv, capsys, tmp_path):
    train.main(build_argv(task="Wavy_Hair", protected="Wearing_Lipstick", select="worst-group"))
    log = capsys.readouterr().err
    assert "balance=equal-class (paper preset: none)" in log
    assert re.search(r"^baseline 1/2 .*worst-group \d", log, re.M)


@pytest.mark.parametrize("name", tadet.METHODS)
def test_log_marks_nothing_in_the_paper_preset(name):
    config = train.parse_arguments(["--task=y", "--protected=a", "--preset=paper"])
    method_class = tadet.METHODS[name]
    stage = train.build_stage(config, method_class.fresh)
    text = train.describe_stage(name, method_class, stage, method_class.collect_defaults())
    assert "paper" not in text


def test_log_never_wraps_a_line_inside_a_hyperparameter():
    for padding in range(50, 90):
        values = {"padding": "x" * padding, "adversary": "class-specific"}
        text = train.format_hyperparameters("tadet", values, {"adversary": "global"})
        assert "adversary=class-specific (paper preset: global)" in text


# ---- A run ----
def test_printed_metrics_and_saved_files_agree(run_training, faces):
    directory = run_training(method="tadet", task="smiling", protected="high cheekbones")
    results = read_results(directory)
    assert directory.parts[-2:] == ("Smiling-High_Cheekbones", "tadet-seed0-1")
    assert results["dataset"]["synthetic"]
    assert "synthetic" in run_training.output.out
    assert results["config"]["alpha"] == 1
    for stage_results in (results, read_results(directory.with_name(results["baseline"]))):
        eo = stage_results["test"]["equalized_odds"]
        pattern = rf"^{stage_results['method']} +{100 * eo:.1f} \["
        assert re.search(pattern, run_training.output.out, re.M)

    path = directory / "predictions.csv"
    rows = np.genfromtxt(path, None, delimiter=",", names=True, encoding=None)
    files, y, a, score, prediction = (rows[name] for name in rows.dtype.names)
    assert metrics.equalized_odds(y, prediction, a) == results["test"]["equalized_odds"]
    images = torch.stack([data.load_image(faces / "img_align_celeba" / name, 32) for name in files])
    assert tadet.load(directory).predict(images).numpy() == pytest.approx(score, abs=1e-5)


def test_repeated_command_and_init_reproduce_a_run_in_a_new_directory(run_training):
    first = run_training(method="mmd")
    second = run_training(method="mmd")
    hint = f"--init {os.path.relpath(second.with_name('baseline-seed0-2'))}"
    assert hint in run_training.output.err
    baseline = first.with_name("baseline-seed0-1")
    third = run_training(method="mmd", init=baseline, epochs=None)
    assert re.search(r"^baseline +\d", run_training.output.out, re.M)
    assert (second.name, third.name) == ("mmd-seed0-2", "mmd-seed0-3")
    assert_same_run(second, first)
    assert_same_run(third, first)
    assert read_results(third)["baseline"] == baseline.name
    assert not first.with_name("baseline-seed0-3").exists()


def test_tadet_with_zero_coefficients_equals_finetune(run_training):
    control = tadet.load(run_training(method="finetune")).state_dict()
    actual = tadet.load(run_training(method="tadet", alpha=0, beta=0)).state_dict()
    torch.testing.assert_close(actual, control)
    assert not tadet.load(run_training(method="tadet")).position.equal(control["position"])


def test_identities_reach_the_predictions_and_the_intervals(run_training, faces, tmp_path):
    data_directory = shutil.copytree(faces, tmp_path / "faces")
    rows = [f"{i + 1:06}.jpg {i // 3}\n" for i in range(600)]
    (data_directory / "identity_CelebA.txt").write_text("".join(rows))
    directory = run_training(data=data_directory)
    header = (directory / "predictions.csv").read_text().splitlines()[0]
    assert header.endswith(",person")
    assert "people" in run_training.output.out


@pytest.mark.parametrize(
    ("loss", "cause"),
    [("float('nan') * out.score.mean()", "finite"), ("1e3 * out.score.mean()", "one class")],
)
def test_degenerate_model_writes_no_results(
    build_argv, get_error, tmp_path, monkeypatch, loss, cause
):
    monkeypatch.setattr(train, "has_collapsed", lambda *_: False)  # It could fail the run earlier.
    source = CUSTOM_METHOD.replace("self.settings.gamma * size.mean()", loss)
    assert cause in get_error(build_argv(method=write_method(tmp_path, source), finetune_lr=0.1))
    assert not list(tmp_path.glob("runs/*/Custom-*/results.json"))


# ---- A user's method ----
def test_custom_method_adds_its_flags(run_training, tmp_path):
    results = read_results(run_training(method=write_method(tmp_path), gamma=2, squared="false"))
    assert (results["config"]["gamma"], results["config"]["squared"]) == (2, False)
    assert results["history"][0]["loss"]["size"] > 0


def test_custom_method_that_needs_the_toolkit_is_rejected(build_argv, get_error, tmp_path):
    source = f"{CUSTOM_METHOD}\n    def prepare(self, model, split): pass"
    assert "tadet train" in get_error(build_argv(method=write_method(tmp_path, source)))


def test_custom_help_may_contain_a_percent_sign(tmp_path, capsys):
    source = f"{CUSTOM_METHOD}\n    rules = {{'gamma': dict(help='top 5% of rows')}}"
    with pytest.raises(SystemExit, match="0"):
        train.main([f"--method={write_method(tmp_path, source)}", "--help"])
    assert "top 5% of rows" in " ".join(capsys.readouterr().out.split())


def test_custom_method_is_reloaded_after_an_edit_of_equal_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for gamma in (0.5, 0.7):
        name = write_method(tmp_path, CUSTOM_METHOD.replace("0.5", str(gamma)))
        os.utime(tmp_path / "custom.py", (1e9, 1e9))
        assert train.find_method(name).defaults["gamma"] == gamma


# ---- --init ----
def test_init_rejects_a_debiased_run(run_training, build_argv, get_error):
    directory = run_training(method="mmd")
    for init in (directory, directory / "model.pt"):
        message = get_error(build_argv(method="tadet", init=init, epochs=None))
        assert "--init" in message
        assert "mmd" in message


def test_init_does_not_report_a_bare_model_file_as_the_baseline(run_training, tmp_path):
    init = shutil.copy(run_training(method="mmd") / "model.pt", tmp_path)
    results = read_results(run_training(method="finetune", init=init, epochs=None))
    assert results["baseline"] is None
    assert re.search(r"^init +\d", run_training.output.out, re.M)
    assert not re.search(r"^(change from )?baseline", run_training.output.out, re.M)


@pytest.mark.parametrize(
    ("model_options", "overrides", "cause"),
    [
        ({}, dict(arch="cnn"), "--arch"),
        (dict(task="Male"), {}, "--task"),
        (dict(classes=3), {}, "head"),
        (dict(outputs=2, scoring="sum"), {}, "head"),
        ({}, dict(method="domain-independent", epochs=1), "head"),
    ],
)
def test_init_rejects_a_mismatched_model(
    build_argv, get_error, tmp_path, model_options, overrides, cause
):
    init = save_untrained_model(tmp_path / "model.pt", **model_options)
    options = dict(method="mmd", init=init, epochs=None) | overrides
    assert cause in get_error(build_argv(**options)).replace(str(init), "")
    assert not (tmp_path / "runs").exists()


def test_init_rejects_a_run_of_another_task_or_data_set(
    run_training, build_argv, get_error, other_faces
):
    options = dict(method="mmd", init=run_training(), epochs=None)
    assert "--task" in get_error(build_argv(**options, task="Male"))
    assert "other images" in get_error(build_argv(**options, data=other_faces))


def test_init_sets_the_architecture(build_argv, tmp_path):
    tadet.save(tadet.CNN(32, 2, [1]), tmp_path / "model.pt")
    assert train.parse_arguments(build_argv(method="mmd", init=tmp_path)).arch == "cnn"


# ---- --resume ----
@needs_sigkill
def test_repeatedly_killed_run_equals_an_uninterrupted_one(
    run_training, build_argv, start_command, tmp_path
):
    directory = tmp_path / "killed/Smiling-High_Cheekbones/groupdro-seed0-1"
    resume_flags = [f"--resume={directory}"]

    def kill_at_call(flags, target, call_number):
        fault_injection = (target, call_number, signal.SIGKILL)
        status, _, log = start_command(
            "train:main", flags, torch.get_num_threads(), fault_injection
        )()
        assert status == -signal.SIGKILL, log
        return log

    flags = build_argv(method="groupdro", out=tmp_path / "killed")
    assert f"--resume {directory}" in kill_at_call(flags, "train.Batch", 6)  # 4 steps an epoch.
    kill_at_call(resume_flags, "train.Batch", 4 + 6)
    kill_at_call(resume_flags, "os.replace", 1)  # While it writes a checkpoint.
    assert train.main(resume_flags) == 0
    assert_same_run(directory, run_training(method="groupdro"))


def test_resume_rejects_a_finished_run_other_flags_and_other_data(
    run_training, get_error, other_faces
):
    directory = run_training()
    flag = f"--resume={directory}"
    assert "finished" in get_error([flag]).replace(str(directory), "")
    (directory / "results.json").unlink()
    assert "takes only" in get_error([flag, "--lr=1"])
    assert "other data" in get_error([flag, f"--data={other_faces}"])


def test_resume_rejects_a_deleted_or_replaced_baseline(interrupt_training, run_training, get_error):
    directory = interrupt_training()
    baseline = directory.with_name("baseline-seed0-1")
    shutil.rmtree(baseline)
    assert baseline.name in get_error([f"--resume={directory}"])
    assert run_training(epochs=3) == baseline
    assert baseline.name in get_error([f"--resume={directory}"])
    (directory / "checkpoint.pt").unlink()
    assert baseline.name in get_error([f"--resume={directory}"])


def test_resume_rejects_replaced_baseline_weights(interrupt_training, get_error):
    directory = interrupt_training()
    save_untrained_model(directory.with_name("baseline-seed0-1") / "model.pt")
    assert "starting model" in get_error([f"--resume={directory}"])


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_resume_rejects_a_replaced_init_file(
    interrupt_training, run_training, get_error, tmp_path, has_checkpoint
):
    init = shutil.copy(run_training() / "model.pt", tmp_path)
    directory = interrupt_training(init=init, epochs=None)
    if not has_checkpoint:  # As after an interruption in the first epoch.
        (directory / "checkpoint.pt").unlink()
    shutil.copy(run_training(seed=1) / "model.pt", init)
    assert re.search("--init|starting model", get_error([f"--resume={directory}"]))


def test_resume_rejects_a_foreign_or_damaged_checkpoint(interrupt_training, get_error):
    directory = interrupt_training()
    checkpoint = directory / "checkpoint.pt"
    for content in [
        (interrupt_training(beta=0.2) / "checkpoint.pt").read_bytes(),
        (directory.with_name("baseline-seed0-1") / "model.pt").read_bytes(),
        checkpoint.read_bytes()[:5000],
    ]:
        checkpoint.write_bytes(content)
        assert "checkpoint.pt" in get_error([f"--resume={directory}"])


@pytest.mark.parametrize("content", [None, b"", b'{"task": "Smi', b"[]", b"{}", b"\xff\xfe\xfd"])
def test_resume_rejects_a_missing_or_damaged_flags_file(get_error, tmp_path, content):
    if content is not None:
        (tmp_path / "flags.json").write_bytes(content)
    assert "flags.json" in get_error([f"--resume={tmp_path}"])


@pytest.mark.parametrize(
    "overrides", [{"lr": -1}, {"colour": 1}, {"preset": "tinny"}, {"epochs": "2"}], ids=str
)
def test_resume_rejects_an_invalid_stored_flag(build_argv, get_error, tmp_path, overrides):
    flags = dataclasses.asdict(train.parse_arguments(build_argv())) | overrides
    (tmp_path / "flags.json").write_text(json.dumps(flags))
    assert "flags.json" in get_error([f"--resume={tmp_path}"])


# ---- Flags ----
def test_help_shows_the_effective_defaults_and_encodes_as_cp1252(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help"])
    output = capsys.readouterr().out.encode("cp1252").decode("cp1252")
    text = " ".join(output.split())
    assert "tadet: 3.0" in text
    assert "tadet in tiny: 1.0" in text
    assert "tadet train" in text


def test_literal_flags_match_the_settings_and_rules_of_the_builtin_methods():
    parser = train.build_parser()
    help_text = parser.format_help()
    expected_choices = {}
    for method_class in tadet.METHODS.values():
        for name, default in method_class.collect_defaults().items():
            rule = method_class.collect_rules()[name]
            expected_choices.setdefault(name, set()).update(rule.get("choices", ()))
            value = "1" if default is None else str(default)
            parsed = getattr(parser.parse_args([train.format_flag(name), value]), name)
            assert type(parsed) is rule.get("type", type(default)), name

    source = Path(train.__file__).read_text("utf-8")
    for name, choices in expected_choices.items():
        flag = train.format_flag(name)
        assert re.search(rf'add_argument\(\s*"{flag}"', source), flag
        match = re.search(rf"{flag} {{(.*?)}}", help_text)
        assert (set(match[1].split(",")) if match else set()) == choices, flag
    config_fields = {field.name for field in dataclasses.fields(train.RunConfig)}
    assert vars(parser.parse_args([])).keys() - config_fields == expected_choices.keys()


def test_data_precedence_is_flag_then_variable_then_directory(tmp_path, monkeypatch):
    def parse_data_and_preset(*flags):
        config = train.parse_arguments(["--task=y", "--protected=a", "--device=cpu", *flags])
        return config.data, config.preset

    monkeypatch.chdir(tmp_path)
    assert parse_data_and_preset() == (None, "tiny")
    (tmp_path / "celeba").mkdir()
    assert parse_data_and_preset() == ("celeba", "small")
    monkeypatch.setenv("CELEBA_DIR", "variable")
    assert parse_data_and_preset() == ("variable", "small")
    assert parse_data_and_preset("--data=flag") == ("flag", "small")
    monkeypatch.setattr(train, "select_device", lambda name: torch.device("cuda"))
    assert parse_data_and_preset() == ("variable", "paper")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (dict(task="Smilng"), "Smiling"),
        (dict(task=None), "--task"),
        (dict(method="tadett"), "--method"),
        (dict(method="missing.py:Custom"), "missing.py"),
        (dict(device="cuda:99"), "--device"),
        (dict(device="gpu"), "--device"),
        (dict(epochs=-1), "--epochs"),
        (dict(epochs=0), "--init"),
        (dict(lr=math.nan), "--lr"),
        (dict(lr=0), "--lr"),
        (dict(data="missing"), "missing"),
        (dict(data=""), "--data"),
        (dict(init="missing.pt"), "missing.pt"),
        (dict(method="mmd", alpha=1), "alpha"),
        (dict(method="groupdro", balance="equal-cell"), "balance"),
        (dict(method="tadet", alpha=math.inf), "--alpha"),
        (dict(method="tadet", batch_size=2), "--batch-size"),
        (dict(method="tadet", finetune_epochs=0), "--finetune-epochs"),
        (dict(method="tadet", layer=3), "--layer"),
        (dict(method="tadet", arch="cnn"), "--arch"),
    ],
)
def test_invalid_flag_is_rejected_before_training(
    build_argv, get_error, tmp_path, overrides, cause
):
    assert cause in get_error(build_argv(**overrides))
    assert not (tmp_path / "runs").exists()


def test_repeated_flag_is_rejected(build_argv, get_error):
    message = get_error([*build_argv(), "--protected", "Male"])
    assert "--protected" in message
    assert "twice" in message


@pytest.mark.parametrize("option", ["out", "cache"])
@pytest.mark.parametrize("subdirectory", ["", "nested"])
def test_dangling_link_is_rejected(build_argv, get_error, tmp_path, option, subdirectory):
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "missing")
    assert str(link) in get_error(build_argv(**{option: link / subdirectory}))
    assert not (tmp_path / "missing").exists()
