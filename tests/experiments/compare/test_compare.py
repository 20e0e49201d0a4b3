"""`tadet compare`: its plan, its selection of loss weights, and its tables."""

import csv
import itertools
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import numpy as np
import pytest
from PIL import Image
from support import slow

import metrics
import train
from experiments import cli, stats
from experiments.commands.compare import build_comparison, main, parse_arguments
from experiments.compare import tables, workload
from experiments.compare.paper_tables import PAPER_TABLES
from experiments.compare.plan import MethodEntry, plan_setting
from experiments.compare.results import (
    MethodResult,
    RunGroup,
    SettingResult,
    compute_threshold_curve,
    estimate_changes,
)
from experiments.compare.sweep import list_remaining_jobs, select_candidate_index
from experiments.filesystem import format_json, write_atomically
from experiments.run_storage import RUN_FILES
from experiments.runs import read_results, read_scored


def read_records(directory, file_name="table.csv"):
    with open(directory / file_name, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_records_by_method(directory):
    return {record["method"]: record for record in read_records(directory)}


def update_results(directory, **changes):
    """Overwrite keys of a run's results.json. A dictionary is merged."""
    results = read_results(directory)
    for key, value in changes.items():
        results[key] = results[key] | value if isinstance(value, dict) else value
    (directory / "results.json").write_text(format_json(results))


def write_predictions(directory, predictions):
    write_atomically(directory / "predictions.csv", stats.save_predictions, predictions)


def write_synthetic_run(directory, correct_count, person=None):
    """Write a run with four cells of 100 images, whose first `correct_count` are correct."""
    y, a = np.divmod(np.arange(400) % 4, 2)
    prediction = np.where(np.arange(400) // 4 < correct_count, y, 1 - y)
    files = [f"{row:03}.jpg" for row in range(400)]
    predictions = metrics.Predictions(y, a, prediction, prediction - 0.5, files, person)
    summary = stats.summarize(predictions)
    results = dict(format=1, method="mmd", history=[], selected_epoch=0, findings={}, baseline=None)
    results |= dict(test=summary, validation=summary)
    results["dataset"] = dict(name="data", synthetic=True, fingerprint="0")
    results["config"] = dict(task="y", protected="a", select="last")
    directory.mkdir()
    for file_name in RUN_FILES:
        (directory / file_name).touch()
    write_predictions(directory, predictions)
    (directory / "results.json").write_text(format_json(results))
    return directory


def write_single_method_outputs(run_directory, output_directory, label, title="title"):
    runs = RunGroup([run_directory])
    setting = SettingResult(title, runs.records[0].names, [MethodResult(label, runs)])
    tables.write_outputs([setting], output_directory)


# ---- Planning ----
def test_shared_flag_reaches_the_controls(toy_models, build_argv, tmp_path, capsys):
    methods = ["mmd", "domain-independent", "odds --select worst-group"]
    flags = ["--balance=equal-cell", "--seeds=0", "--factors=1"]
    assert main([*build_argv(), "--methods", *methods, *flags]) == 0
    records = read_records_by_method(tmp_path / "runs/comparison")
    control_labels = [records[method]["control"] for method in methods]
    expected_controls = ("finetune", "baseline", "finetune")
    assert control_labels == [f"{name} --balance equal-cell" for name in expected_controls]
    for label in control_labels:
        config = read_results(records[label]["folders"])["config"]
        assert (config["balance"], config["select"]) == ("equal-cell", "weighted-ap")
    assert "odds --select worst-group: worst-group" in " ".join(capsys.readouterr().out.split())


def test_method_flag_reaches_only_the_methods_that_have_it(build_argv, capsys):
    argv = [*build_argv(), "--alpha=2", "--seeds=0", "--factors=1", "--pending", "--methods", "mmd"]
    assert main([*argv, "dann"]) == 0
    (command,) = [line for line in capsys.readouterr().out.splitlines() if "--alpha=2" in line]
    assert "dann" in command
    assert main(argv) == 1
    assert "--alpha" in capsys.readouterr().err


def test_distinct_controls_have_distinct_labels(run_settings):
    overrides = [{}, {"finetune_lr": 0.01}, {"epochs": 1}]
    flags = run_settings | {"method": "mmd"}
    entries = [MethodEntry("mmd", flags | override, {}) for override in overrides]
    plans = plan_setting(entries, shared_settings={}, factors=[1])
    assert [plan.label for plan in plans[:-3]] == [
        "baseline",
        "baseline --epochs 1",
        "finetune",
        "finetune --finetune-lr 0.01",
        "finetune --epochs 1",
    ]


def test_control_drops_unknown_groups_if_its_method_does(toy_models, build_argv, many, tmp_path):
    flags = ["--methods", "domain-independent", "mmd", "--seeds=0", "--factors=1"]
    assert main([*build_argv(**many), *flags]) == 0
    controls = [record["control"] for record in read_records(tmp_path / "runs/comparison")[-2:]]
    assert controls == ["baseline --unknown-groups drop", "finetune"]


def test_cpu_preset_is_logged_once(build_argv, capsys):
    assert main([*build_argv(preset=None), "--methods", "mmd", "odds", "--pending"]) == 0
    assert capsys.readouterr().err.count("--preset small") == 1


def test_method_entry_overrides_the_grids(build_argv, capsys):
    methods = ["mmd", "laftr --alphas 0.3 2", "tadet --betas 5 --balance batches"]
    flags = ["--alphas", "7", "--betas", "8", "--seeds=0", "--pending"]
    assert main([*build_argv(), "--methods", *methods, *flags]) == 0
    commands = capsys.readouterr().out.splitlines()[2:]
    values = [re.findall(r"--(?:alpha|beta|balance)=(\S+)", command) for command in commands]
    assert values == [["8.0"], ["0.3"], ["2.0"], ["batches", "7.0", "5.0"]]


def test_plugin_path_keeps_its_backslash(build_argv, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins\\custom.py").write_text("import tadet\nclass Custom(tadet.Method): pass\n")
    assert main([*build_argv(), "--pending", "--methods", "plugins\\custom.py:Custom"]) == 0
    assert "plugins\\custom.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "dann", "tadet", "--arch=cnn"], "CNN"),
        (["--methods=mdd"], "mmd"),
        (["--betas=-1"], "--beta"),
        (["--seeds=-1"], "--seeds"),
    ],
)
def test_invalid_comparison_is_rejected_before_any_run(
    build_argv, tmp_path, capsys, flags, message
):
    assert main([*build_argv(), *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def get_ablation_settings(config):
    query_loss = config["query_loss"] if config.get("beta") else None
    return config["adversary_input"], config["adversary"], query_loss


ABLATION_ROWS = [
    *itertools.product(
        ["features", "queries", "class-query"], ["global", "class-specific"], [None]
    ),
    ("class-query", "class-specific", "global"),
    ("class-query", "class-specific", "class-specific"),
]


@pytest.mark.parametrize(
    ("number", "row_count", "get_settings", "expected_last_rows"),
    [
        (
            1,
            8 + 2 * 10,
            itemgetter("method"),
            ["dann", "laftr", "domain-independent", "tadet", "tadet"],
        ),
        (2, 10, get_ablation_settings, ABLATION_ROWS),
        (
            3,
            3 * 2,
            itemgetter("protected", "arch"),
            [("Wearing_Lipstick", "cnn"), ("Wearing_Lipstick", "vit")],
        ),
        (4, 2 * 4, itemgetter("arch", "adversary"), [("cnn", "global"), ("cnn", "class-specific")]),
    ],
)
def test_each_paper_table_is_one_command(
    toy_models, build_argv, tmp_path, number, row_count, get_settings, expected_last_rows
):
    argv = build_argv(task=None, protected=None, epochs=1, finetune_epochs=1, batch_size=150)
    assert main([*argv, f"--table={number}", "--seeds=0", "--alphas=1", "--betas=1"]) == 0
    records = read_records(tmp_path / f"runs/table{number}")
    assert len(records) == len(list(tmp_path.glob("runs/*/*/results.json"))) == row_count
    last_records = records[-len(expected_last_rows) :]
    configs = [read_results(record["folders"])["config"] for record in last_records]
    assert list(map(get_settings, configs)) == expected_last_rows


def list_pending_commands(argv, capsys):
    assert main([*argv, "--seeds=0", "--pending"]) == 0
    return capsys.readouterr().out.splitlines()


def test_table_1_separates_the_papers_loss_from_the_variant(build_argv, capsys):
    argv = [*build_argv(task="Wavy_Hair", protected="Male"), "--table=1", "--factors=1"]
    *commands, variant = list_pending_commands(argv, capsys)
    assert "--method=tadet" in variant
    assert "--queries" not in variant
    assert "--balance" not in variant
    assert "--queries=raw" in commands[-1]
    assert all("--balance=none" in command for command in commands[-5:])

    paper_commands = list_pending_commands([*argv, "--queries=raw", "--balance=none"], capsys)
    assert sum("--method=tadet" in command for command in paper_commands) == 1


def test_variant_has_its_own_baseline_and_control(build_argv):
    argv = [*build_argv(task="Wavy_Hair", protected="Male"), "--table=1"]
    (plans,) = build_comparison(*parse_arguments(argv)).settings
    assert [plan.label for plan in plans[:4]] == [
        "baseline",
        "baseline --balance equal-class",
        "finetune --balance none",
        "finetune --balance equal-class",
    ]


def test_table_2_shares_its_dann_and_tadet_runs_with_table_1(build_argv, capsys):
    table_1 = list_pending_commands([*build_argv(), "--table=1"], capsys)
    table_2 = list_pending_commands([*build_argv(), "--table=2"], capsys)
    shared_methods = re.findall(r"--method=(\S+)", " ".join(set(table_1) & set(table_2)))
    assert sorted(shared_methods) == ["baseline", "dann", "dann", "finetune", *["tadet"] * 4]


def test_default_sweep_never_exceeds_a_default_weight(build_argv, capsys):
    commands = list_pending_commands([*build_argv(), "--methods=mmd"], capsys)
    assert re.findall(r"--beta=(\S+)", " ".join(commands)) == ["0.03", "0.1"]


@pytest.mark.parametrize("number", PAPER_TABLES)
def test_published_values_are_those_of_the_paper(number, shared):
    text = re.sub("</?u>", "", (shared / "tadet-paper.txt").read_text("utf-8"))
    table = PAPER_TABLES[number]
    for row in table.rows:
        assert len(row.values) == len(table.settings)
        assert "\t".join(f"{value:.2f}" for value in itertools.chain(*row.values)) in text


def test_workload_is_logged_before_the_first_run(toy_models, build_argv, capsys, monkeypatch):
    monkeypatch.setattr(workload, "measure_image_seconds", lambda job: 1.0)
    argv = [*build_argv(epochs=2, finetune_epochs=1), "--methods=mmd", "--sweep-first-seed"]
    comparison = build_comparison(*parse_arguments([*argv, "--seeds", "0", "1"]))
    dataset = comparison.settings[0][0].first_job.dataset
    # Two baselines, two controls, two candidates, and the selected one's second seed.
    run_count, epoch_count = 7, 2 * 2 + 5
    seconds = epoch_count * (len(dataset.train) + len(dataset.validation) / 3)
    seconds += run_count * (len(dataset.validation) + len(dataset.test)) / 3
    assert workload.estimate_seconds(list_remaining_jobs(comparison)) == pytest.approx(seconds)

    assert main([*argv, "--seeds", "0", "1"]) == 0
    stderr = capsys.readouterr().err
    assert stderr.index("7 runs, 9 epochs") < stderr.index("--method=baseline")
    assert list_remaining_jobs(comparison) == []


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(119, "under 2 minutes"), (7_199, "120 minutes"), (9_000, "3 hours"), (172_800, "2 days")],
)
def test_duration_has_a_readable_unit(seconds, expected):
    assert workload.format_duration(seconds).endswith(expected)


# ---- Running and selecting ----
@pytest.mark.parametrize(
    ("ba", "index"),
    [([0.80, 0.78, 0.77], 1), ([0.80, 0.779, 0.77], 0), ([0.70, 0.75, 0.60], 1), ([0.9] * 3, 2)],
)
def test_selection_is_the_lowest_eo_within_two_points_or_else_the_highest_ba(ba, index):
    assert select_candidate_index([0.3, 0.2, 0.1], ba, baseline_ba=0.80) == index


def test_only_validation_metrics_select_and_every_candidate_is_reported(
    toy_models, build_argv, run, tmp_path, capsys
):
    def build_metrics(eo, ba):
        return {"equalized_odds": eo, "balanced_accuracy": ba}

    # The first is best on test, the third loses too much BA, and the fourth has diverged.
    validation_by_beta = {1: (0.3, 0.8), 2: (0.2, 0.79), 3: (0.1, 0.7), 4: (0.0, 0.8)}
    directories = {beta: run(method="mmd", beta=float(beta)) for beta in validation_by_beta}
    for beta, validation in validation_by_beta.items():
        test = build_metrics(beta / 10, 1 - beta / 100)
        update_results(directories[beta], validation=build_metrics(*validation), test=test)
    update_results(directories[4], diverged="mmd diverged.")
    run(method="finetune")
    update_results(run(), validation=build_metrics(0.5, 0.8))
    assert main([*build_argv(), "--methods=mmd", "--betas", *"1234", "--seeds=0"]) == 0

    assert read_records(tmp_path / "runs/comparison")[-1]["weights"] == "beta=2"
    stdout = capsys.readouterr().out
    assert re.findall(r"^mmd +beta=(\d) +(\S+) +(\S+) *([a-z]*)$", stdout, re.MULTILINE) == [
        ("1", "30.0", "80.0", ""),
        ("2", "20.0", "79.0", "chosen"),
        ("3", "10.0", "70.0", ""),
        ("4", "0.0", "80.0", "diverged"),
    ]
    assert f"mmd: {directories[2].name}" in stdout
    records = read_records(tmp_path / "runs/comparison", "sweep.csv")[-4:]
    for record, (beta, (validation_eo, _)) in zip(records, validation_by_beta.items(), strict=True):
        assert (record["weights"], record["chosen"]) == (f"beta={beta}", str(beta == 2))
        assert record["folders"] == str(directories[beta])
        assert float(record["validation_equalized_odds"]) == validation_eo
        assert float(record["test_equalized_odds"]) == beta / 10


def test_sweep_first_seed_trains_other_seeds_at_one_weight(toy_models, build_argv, tmp_path):
    assert main([*build_argv(), "--methods=mmd", "--seeds", "0", "1", "--sweep-first-seed"]) == 0
    assert [len(list(tmp_path.glob(f"runs/*/mmd-seed{seed}-*"))) for seed in (0, 1)] == [2, 1]


def test_diverged_run_is_marked_and_not_retried(toy_models, build_argv, tmp_path, capsys):
    methods = ["mmd --betas 1e18 --finetune-lr 1e15", "reweight"]
    argv = [*build_argv(), "--methods", *methods, "--seeds=0"]
    assert main(argv) == 0
    records = read_records_by_method(tmp_path / "runs/comparison")
    diverged = records["mmd --finetune-lr 1e15"]
    assert (diverged["diverged_runs"], diverged["equalized_odds"]) == ("1", "")
    assert records["reweight"]["equalized_odds_change"] != ""
    assert "1e15 (diverged)" in capsys.readouterr().out
    assert main([*argv, "--pending"]) == 0
    assert capsys.readouterr().out == ""


def test_pending_commands_train_a_plugin_method(
    toy_models, build_argv, tmp_path, capsys, monkeypatch
):
    source = "import tadet\nclass Custom(tadet.Method): defaults = dict(gamma=0.5, squared=False)"
    (tmp_path / "custom.py").write_text(source)
    plugin = f"{tmp_path / 'custom.py'}:Custom"
    methods = [plugin, f"{plugin} --squared true", "reweight"]
    argv = [*build_argv(), "--methods", *methods, "--gamma=2", "--seeds=0"]
    assert main([*argv, "--pending"]) == 0
    commands = capsys.readouterr().out.splitlines()
    assert ["--gamma=2.0" in command for command in commands] == [False, False, True, True, False]
    for command in commands:
        assert cli.main(shlex.split(command)[3:]) == 0
    monkeypatch.setattr(train, "fit", None)  # Any further training would fail.
    assert main(argv) == 0
    assert f"{plugin} --squared true  " in capsys.readouterr().out


@slow
def test_two_processes_can_share_the_pending_commands(
    build_argv, start_command, tmp_path, capsys, monkeypatch
):
    output_directory = tmp_path / "it's $HOME; runs"
    argv = [*build_argv(out=output_directory), "--methods=mmd", "--betas", "1", "2", "--seeds=0"]
    assert main([*argv, "--pending"]) == 0
    commands = capsys.readouterr().out.splitlines()
    assert len(commands) == 4
    assert "--method=baseline" in commands[0]
    assert not output_directory.exists()

    def run_in_subprocess(command):
        expansion = subprocess.check_output(f"printf '%s\\n' {command}", shell=True, text=True)
        words = expansion.splitlines()
        status, _, stderr = start_command("experiments.cli.main", words[3:])()
        assert (words[:3], status) == (["python", "-m", "experiments"], 0)
        return stderr

    with ThreadPoolExecutor(2) as pool:
        logs = "".join(pool.map(run_in_subprocess, commands))
    assert logs.count("baseline 1/2  ") == 1
    monkeypatch.setattr(train, "fit", None)
    assert main([*argv, "--pending"]) == 0
    assert capsys.readouterr().out == ""
    assert main(argv) == 0
    assert len(read_records(output_directory / "comparison")) == 3


# ---- Results ----
def test_table_has_the_metrics_of_its_runs(build_argv, run, tmp_path, capsys, monkeypatch):
    flags = ["--methods", "mmd", "domain-independent", "--betas", "0.1", "5", "--seeds", "0", "1"]
    argv = [*build_argv(), *flags]
    assert main(argv) == 0
    records = read_records_by_method(tmp_path / "runs/comparison")
    assert {method: record["control"] for method, record in records.items()} == {
        "baseline": "",
        "finetune": "baseline",
        "mmd": "finetune",
        "domain-independent": "baseline",
    }

    monkeypatch.setattr(train, "fit", None)
    record = records["mmd"]
    beta = float(record["weights"].removeprefix("beta="))
    directories = [run(method="mmd", beta=beta, seed=seed) for seed in (0, 1)]
    assert record["folders"].split() == list(map(str, directories))
    results = list(map(read_results, directories))
    control_results = [read_results(run(method="finetune", seed=seed)) for seed in (0, 1)]
    assert float(record["equalized_odds_sd"]) > 0
    for metric in metrics.HEADINGS:
        values = np.array([result["test"][metric] for result in results])
        control_values = np.array([result["test"][metric] for result in control_results])
        expected = [values.mean(), values.std(ddof=1), (values - control_values).mean()]
        actual = [float(record[metric + suffix]) for suffix in ("", "_sd", "_change")]
        assert actual == pytest.approx(expected)
    total_seconds = sum(epoch["seconds"] for result in results for epoch in result["history"])
    assert float(record["seconds"]) == pytest.approx(total_seconds / 2)

    first_stdout = capsys.readouterr().out
    assert main(argv) == 0
    assert capsys.readouterr().out == first_stdout
    with Image.open(tmp_path / "runs/comparison/Smiling-High_Cheekbones.png") as plot:
        assert plot.size == (1600, 900)


def test_row_order_of_predictions_does_not_affect_the_table(build_argv, run, capsys):
    argv = [*build_argv(), "--methods=resample", "--seeds=0"]
    assert main(argv) == 0
    first_stdout = capsys.readouterr().out
    path = run(method="finetune") / "predictions.csv"
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, *sorted(rows, key=lambda row: row.split(",")[3]), ""]))
    assert main(argv) == 0
    assert capsys.readouterr().out == first_stdout


def test_change_interval_includes_the_t_interval_over_seeds(tmp_path):
    controls = RunGroup([write_synthetic_run(tmp_path / f"control{i}", 70) for i in range(3)])
    runs = RunGroup([write_synthetic_run(tmp_path / f"run{n}", n) for n in (60, 80, 100)])
    value, low, high = estimate_changes(runs, controls)["balanced_accuracy"]
    margin = 4.3027 * 0.2 / 3**0.5  # The changes are −0.1, 0.1 and 0.3: 2 degrees of freedom.
    assert value == pytest.approx(0.1)
    assert [low, high] == pytest.approx([0.1 - margin, 0.1 + margin], abs=0.005)


def test_change_interval_resamples_people(tmp_path):
    person_ids = np.arange(400) // 40 * 4 + np.arange(400) % 4  # Ten equal predictions each.
    widths = []
    for name, person in {"rows": None, "people": person_ids}.items():
        before = RunGroup([write_synthetic_run(tmp_path / f"{name}-before", 50, person)])
        after = RunGroup([write_synthetic_run(tmp_path / f"{name}-after", 80, person)])
        _, low, high = estimate_changes(after, before)["balanced_accuracy"]
        widths.append(high - low)
    assert widths[1] / widths[0] == pytest.approx(10**0.5, rel=0.2)


def test_threshold_curve_passes_through_hand_computed_points(tmp_path):
    directory = write_synthetic_run(tmp_path / "run", correct_count=100)
    p = read_scored(directory)
    write_predictions(directory, p._replace(score=2 * p.y + p.a))
    points = dict.fromkeys(map(tuple, compute_threshold_curve(RunGroup([directory])).tolist()))
    assert list(points) == [(0.75, 0.5), (1, 0), (0.5, 0)]


@pytest.mark.parametrize("constant_class", [None, 0, 1])
def test_constant_model_is_marked(tmp_path, constant_class):
    directory = write_synthetic_run(tmp_path / "run", correct_count=100)
    is_constant = constant_class is not None
    if is_constant:
        p = read_scored(directory)
        p = p._replace(prediction=np.full_like(p.y, constant_class))
        write_predictions(directory, p)
        update_results(directory, test=stats.summarize(p))
    write_single_method_outputs(directory, tmp_path, "custom")
    markdown = (tmp_path / "table.md").read_text("utf-8")
    assert ("| custom (constant) |" in markdown) == ("(constant): " in markdown) == is_constant
    assert read_records(tmp_path)[0]["constant_runs"] == str(int(is_constant))


def test_user_text_is_escaped_in_every_format(tmp_path):
    directory = write_synthetic_run(tmp_path / "run", correct_count=80)
    write_single_method_outputs(directory, tmp_path, "=a|b_c & 5%", title=r"\input $\x$")
    assert r"| =a\|b\_c & 5% |" in (tmp_path / "table.md").read_text("utf-8")
    latex = (tmp_path / "table.tex").read_text("utf-8")
    assert r"=a$|$b\_c \& 5\% &" in latex
    assert r"\input" not in latex
    assert read_records(tmp_path)[0]["method"] == "'=a|b_c & 5%"
