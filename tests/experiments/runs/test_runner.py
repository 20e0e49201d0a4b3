"""The configuration, identity and stored files of a run."""

import csv
import dataclasses
import json
import math
import re
import shlex
import shutil

import pytest
import torch
from support import slow

import data
import metrics
import tadet
import train
from experiments import cli, stats
from experiments.commands.train import build_run_parser
from experiments.filesystem import write_atomically
from experiments.run_storage import RUN_FILES
from experiments.runs import Config, read_results, read_scored, run_folder
from experiments.runs.config import FLAG_CHOICES, MACHINE_FLAGS, MODEL_FLAGS, TRAINING_FLAGS
from experiments.runs.identity import format_command


def load_weights(directory):
    return tadet.load(directory / "model.pt").state_dict()


def test_command_prints_the_baseline_and_the_method(build_argv, tmp_path, capsys):
    assert cli.main(build_argv(method="tadet", task="smiling", protected="high cheekbones")) == 0
    output = capsys.readouterr()
    assert "DRAWN FACES" in output.out and "change from baseline" in output.out
    assert "images/s" in output.err and "images/s" not in output.out and "\r" not in output.err
    for method in ("baseline", "tadet"):
        (directory,) = tmp_path.glob(f"runs/Smiling-High_Cheekbones/{method}-seed0-*")
        eo = read_results(directory)["test"]["equalized_odds"]
        assert re.search(rf"^{method} +{100 * eo:.1f} \[", output.out, re.MULTILINE)


def test_help_lists_the_main_flags_first_and_encodes_in_cp1252(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--help"])
    output = capsys.readouterr().out.encode("cp1252").decode("cp1252")
    flags = re.findall(r"^  (--[\w-]+)", output, re.MULTILINE)
    assert flags[:5] == ["--task", "--protected", "--data", "--preset", "--method"]
    assert "--reversal" in flags


@pytest.mark.parametrize("flag", ["--protected=Male", "--seed=1 --seed=1", "--alpha=1 --alpha=2"])
def test_repeated_flag_is_rejected(build_argv, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        cli.main([*build_argv(), *flag.split()])
    assert f"error: {flag.partition('=')[0]} " in capsys.readouterr().err


def test_finished_control_is_in_the_table(build_argv, capsys):
    cli.main(build_argv(method="finetune"))
    cli.main(build_argv(method="tadet"))
    assert "change from finetune" in capsys.readouterr().out


def test_run_files_are_consistent_with_each_other(run, faces):
    directory = run(method="tadet", alpha=0.5)
    results = json.loads((directory / "results.json").read_text(), parse_constant=pytest.fail)
    assert (results["format"], results["method"]) == (1, "tadet")
    assert results["dataset"]["synthetic"]
    assert results["config"]["alpha"] == 0.5 and results["config"]["version"] == tadet.__version__
    assert (directory / "predictions.csv").read_text().startswith("file,y,a,score,prediction\n")
    predictions = stats.read_predictions(directory / "predictions.csv")
    assert stats.summarize(predictions) == results["test"]
    model = tadet.load(directory / "model.pt")
    assert (model.task, model.class_names) == ("Smiling", ["no", "yes"])
    images = [data.load_image(faces / "img_align_celeba" / name, 32) for name in predictions.files]
    assert model.predict(torch.stack(images)).tolist() == pytest.approx(predictions.score, abs=1e-5)
    assert (predictions.prediction == (predictions.score > 0)).all()


@pytest.mark.parametrize(("target", "accuracy"), [("a", 1), ("y", 0.5), ("not a", 0)])
def test_adversary_accuracy_is_the_mean_over_cells(toy_models, run, monkeypatch, target, accuracy):
    """Predicting y is correct for five faces in six, and for two cells in four."""

    def predict_group(method, out, batch):
        return 2.0 * {"a": batch.a, "y": batch.y, "not a": 1 - batch.a}[target] - 1

    monkeypatch.setattr(tadet.DANN, "predict_group", predict_group)
    history = read_results(run(method="dann"))["history"]
    assert history[0]["adversary_balanced_accuracy"] == pytest.approx(accuracy)


def test_baseline_is_shared_and_finished_run_is_not_retrained(toy_models, run, monkeypatch):
    trained = []
    fit = train.fit

    def record_method(model, method, *args, **kwargs):
        trained.append(type(method))
        return fit(model, method, *args, **kwargs)

    monkeypatch.setattr(train, "fit", record_method)
    run(method="tadet")
    run(method="finetune", finetune_epochs=1, finetune_lr=1e-4)
    run(method="tadet")
    assert trained == [tadet.Baseline, tadet.Tadet, tadet.Finetune]


def get_other_value(value, rules):
    """Return a value other than `value` that satisfies a setting's `rules`."""
    if "choices" in rules:
        return next(choice for choice in rules["choices"] if choice != value)
    return 1 if value is None else value + 1


@pytest.mark.parametrize("method", tadet.METHODS)
def test_every_setting_of_a_run_and_of_its_method_changes_the_directory(run_settings, method):
    config = Config.create(**run_settings, method=method)
    dataset = config.load_data()
    variants = [config]
    rules = config.recipe.collect_rules()
    for name, value in config.get_method_settings().items():
        variants.append(config.but(**{name: get_other_value(value, rules[name])}))
    unused = ["finetune_epochs", "finetune_lr"] if config.recipe.fresh else []
    for name, value in config.get_flags([*MODEL_FLAGS, *TRAINING_FLAGS]).items():
        if name not in ["method", "init", *unused]:
            flag_rules = {"choices": FLAG_CHOICES[name]} if name in FLAG_CHOICES else {}
            variants.append(
                dataclasses.replace(config, **{name: get_other_value(value, flag_rules)})
            )
    directories = {run_folder(variant, dataset) for variant in variants}
    directories.add(run_folder(config, dataclasses.replace(dataset, fingerprint="other")))
    assert len(directories) == len(variants) + 1


def test_machine_flags_and_value_spelling_keep_the_directory(run_settings):
    config = Config.create(**run_settings, method="tadet", alpha=2.0)
    dataset = config.load_data()
    machine_flags = dict(out="x", cache="y", compile="off", device="auto", task="SMILING")
    assert machine_flags.keys() >= set(MACHINE_FLAGS)
    equivalent = Config.create(**run_settings | machine_flags, method="tadet").but(alpha=2)
    assert run_folder(equivalent, dataset).name == run_folder(config, dataset).name


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        dict(lr=0.01),
        dict(lr=0.01, finetune_lr=1e-4),
        dict(method="mmd", beta=2.0, seed=3),
        dict(data=["a.csv", "b.csv"], where=["x=1", "z"], split_by="none", images="i", splits="s"),
    ],
)
def test_recorded_command_reproduces_the_config(run_settings, overrides):
    config = Config.create(**run_settings | overrides)
    _, _, _, *flags = shlex.split(format_command(config))
    assert Config.create(**vars(build_run_parser().parse_args(flags))) == config


def test_run_records_its_command_and_control_and_logs_reuse(toy_models, run, build_argv, capsys):
    directory = run(method="mmd")
    control = run(method="finetune")
    results = read_results(directory)
    assert results["control"] == control.name and "--method=mmd" in results["command"]
    assert read_results(run())["control"] is None
    assert cli.main(build_argv(method="mmd")) == 0
    assert f"mmd: reusing the finished run in {directory}" in capsys.readouterr().err


def test_flag_overrides_preset_which_overrides_method_default(run_settings):
    def get_coefficients(**overrides):
        settings = Config.create(**run_settings | overrides, method="tadet").get_method_settings()
        return settings["alpha"], settings["beta"]

    assert get_coefficients(preset="paper") == (3, 1)
    assert get_coefficients() == (1, 1)
    assert get_coefficients(beta=0.0) == (1, 0)


def test_balanced_batches_need_a_batch_size_divisible_by_four(run_settings):
    config = Config.create(**run_settings | {"batch_size": 30}, method="tadet", balance="batches")
    with pytest.raises(ValueError, match="multiple of 4"):
        config.load_data()


def test_invalid_choice_from_python_lists_the_valid_choices(run_settings):
    with pytest.raises(ValueError, match="--balance must be one of none, equal-class"):
        Config.create(**run_settings, balance="even")


@pytest.mark.parametrize(("device", "preset"), [("cpu", "small"), ("cuda", "paper")])
def test_default_preset_for_real_images_is_paper_only_on_a_gpu(monkeypatch, caplog, device, preset):
    caplog.set_level("INFO", "tadet")
    monkeypatch.setattr(train, "select_device", lambda _: torch.device(device))
    assert Config.create(task="y", protected="a", data="somewhere").preset == preset
    assert ("--preset small" in caplog.text) == (device == "cpu")


def test_data_precedence_is_flag_then_variable_then_directory(tmp_path, monkeypatch):
    def resolve_data(**flags):
        config = Config.create(task="y", protected="a", device="cpu", **flags)
        return config.data_config.paths, config.preset

    monkeypatch.chdir(tmp_path)
    assert resolve_data() == ((), "tiny")
    (tmp_path / "celeba").mkdir()
    assert resolve_data() == (("celeba",), "small")
    monkeypatch.setenv("CELEBA_DIR", "variable")
    assert resolve_data() == (("variable",), "small")
    assert resolve_data(data="flag") == (("flag",), "small")


def test_init_with_zero_epochs_only_scores(run):
    trained = run()
    scored = run(init=str(trained / "model.pt"), epochs=0, preset="paper")
    torch.testing.assert_close(load_weights(scored), load_weights(trained), rtol=0, atol=0)
    results = read_results(scored)
    assert results["history"] == [] and results["test"] == read_results(trained)["test"]
    assert tadet.load(scored).trained_on == tadet.load(trained).trained_on


def test_model_records_exactly_its_training_images(toy_models, run, run_settings):
    dataset = Config.create(**run_settings).load_data()
    assert tadet.load(run(method="mmd")).trained_on == sorted(dataset.train.checksums.tolist())


@pytest.mark.parametrize("method", ["domain-independent", "domain-discriminative"])
def test_init_is_never_reported_as_a_method_that_trains_from_scratch(
    toy_models, run, build_argv, capsys, method
):
    assert cli.main(build_argv(method=method, init=run() / "model.pt", epochs=None)) == 1
    output = capsys.readouterr()
    assert output.out == "" and "would train nothing" in output.err


def test_control_has_the_runs_balance(toy_models, build_argv, capsys):
    cli.main(build_argv(method="finetune"))
    cli.main(build_argv(method="mmd", balance="equal-cell"))
    output = capsys.readouterr().out.partition("Saved in")[2]
    assert "change from finetune" not in output
    assert "--method finetune --balance equal-cell adds that control" in output


def test_different_selection_rules_are_reported(toy_models, build_argv, capsys):
    cli.main(build_argv(method="mmd"))
    assert "baseline: weighted-ap" not in capsys.readouterr().out
    cli.main(build_argv(method="odds"))
    assert "baseline: weighted-ap; odds: last" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "corrupt"),
    [
        ("predictions.csv", lambda text: text[: len(text) // 2]),
        ("predictions.csv", lambda text: "".join(text.splitlines(True)[:-1])),
        ("predictions.csv", lambda text: text[:-2] + str(1 - int(text[-2])) + "\n"),
        ("results.json", lambda text: text[:100]),
        ("results.json", lambda text: "[]"),
        ("results.json", lambda text: '{"format": 1}'),
        ("validation.csv", lambda text: text[: len(text) // 2]),
        ("model.pt", lambda text: text[: len(text) // 2]),
    ],
)
def test_corrupt_file_is_named_in_the_error(toy_models, run, build_argv, capsys, file, corrupt):
    path = run() / file
    path.write_bytes(corrupt(path.read_bytes().decode("latin-1")).encode("latin-1"))
    assert cli.main(build_argv()) == 1
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize("file", RUN_FILES)
def test_run_with_a_missing_file_is_never_rewritten(toy_models, run, file):
    directory = run()
    (directory / file).unlink()
    before = {name: (directory / name).stat().st_mtime_ns for name in set(RUN_FILES) - {file}}
    with pytest.raises(FileNotFoundError, match=file):
        run()
    assert before == {name: (directory / name).stat().st_mtime_ns for name in before}


def test_person_grouping_changes_the_run(toy_models, run, faces, tmp_path):
    directory = shutil.copytree(faces, tmp_path / "faces")
    rows = [f"{i + 1:06}.jpg {i // 3}\n" for i in range(600)]
    (directory / "identity_CelebA.txt").write_text("".join(rows))
    by_row = run(data=str(directory), split_by="none")
    by_person = run(data=str(directory))
    assert read_scored(by_row).person is None and len(set(read_scored(by_person).person)) == 60


def test_init_replaces_the_baseline_stage(run):
    from_file = run(method="tadet", init=str(run() / "model.pt"), epochs=0)
    torch.testing.assert_close(
        load_weights(from_file), load_weights(run(method="tadet")), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(task="Smilng"), "Smiling"),
        (dict(method="tadett"), ": tadet"),
        (dict(protected="smiling"), "different columns"),
        (dict(device="cuda:99"), "--device cuda:99"),
        (dict(device="gpu"), "--device gpu"),
        (dict(epochs=-1), "--epochs"),
        (dict(epochs=0), "--init"),
        (dict(lr=math.nan), "--lr"),
        (dict(lr=0), "--lr"),
        (dict(method="tadet", alpha=math.inf), "--alpha"),
        (dict(method="tadet", batch_size=2), "--batch-size"),
        (dict(data="nowhere"), "nowhere"),
        (dict(data=""), "--data is empty"),
        (dict(init="nothing.pt"), "nothing.pt"),
        (dict(method="tadet", finetune_epochs=0), "would train nothing"),
        (dict(method="tadet", layer=3), "--layer must be from 1 to 2"),
        (dict(method="tadet", unknown_groups="keep"), "cannot be keep"),
        (dict(method="nothing.py:Mine"), "nothing.py"),
    ],
)
def test_invalid_flag_is_a_one_line_error_before_training(
    build_argv, tmp_path, capsys, overrides, message
):
    assert cli.main(build_argv(**overrides)) == 1
    output = capsys.readouterr()
    assert output.out == "" and message in output.err and output.err.count("\n") == 1
    assert not (tmp_path / "runs").exists()


def test_non_finite_loss_writes_no_results(build_argv, tmp_path, capsys):
    assert cli.main(build_argv(lr=1e15)) == 1
    assert "stopped being finite" in capsys.readouterr().err
    assert not list(tmp_path.rglob("results.json"))


def test_file_names_are_escaped_for_spreadsheets(tmp_path):
    names = ["=1+1.jpg", "+a.jpg", "-b.jpg", "@c.jpg", 'd,"e.jpg']
    ones = torch.ones(5).int().numpy()
    path = tmp_path / "predictions.csv"
    write_atomically(
        path, stats.save_predictions, metrics.Predictions(ones, ones, ones, ones, names)
    )
    assert [row[0][0] for row in csv.reader(path.read_text().splitlines())] == [*"f....d"]
    assert stats.read_predictions(path).files == names


@slow
def test_real_subset_loads_and_trains(shared, run):
    directory = run(data=str(shared / "celeba"), method="tadet", epochs=1, finetune_epochs=1)
    results = read_results(directory)
    assert results["test"]["cell_counts"] == [1266, 225, 306, 1203]
    assert results["test"]["accuracy"] > 0.6 and not results["dataset"]["synthetic"]
