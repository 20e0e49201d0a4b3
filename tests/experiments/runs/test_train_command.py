"""Complete runs on tables other than CelebA's, and with the toolkit's methods."""

import csv
import dataclasses
from pathlib import Path

import pytest
import torch

import data
import tadet
import train
from experiments import catalogue, cli, stats
from experiments.commands.train import build_run_parser
from experiments.runs import read_results, read_scored, run_folder


def test_multiclass_run_stores_names_counts_and_a_score_for_each_class(run, many, faces):
    directory = run(**many, method="tadet")
    dataset_record = read_results(directory)["dataset"]
    assert dataset_record["classes"] == ["grave man", "grave woman", "smiling man", "smiling woman"]
    assert dataset_record["groups"] == ["north", "south", "west"]
    assert torch.tensor(dataset_record["counts"]["train"]).sum() == 270
    header = (directory / "predictions.csv").read_text().partition("\n")[0]
    assert header == "file,y,a,score_0,score_1,score_2,score_3,prediction"
    predictions = stats.read_predictions(directory / "predictions.csv")
    model = tadet.load(directory)
    scores = model.predict(data.load_image(faces / "img_align_celeba" / predictions.files[0], 32))
    assert scores[0].tolist() == pytest.approx(predictions.score[0], abs=1e-5)
    assert (
        predictions.prediction == predictions.score.argmax(axis=1)
    ).all() and model.class_names == dataset_record["classes"]


def test_rows_of_unknown_group_train_only_stages_that_ignore_groups(
    toy_models, run, many, monkeypatch
):
    row_counts = {}
    fit = train.fit

    def count_rows(model, method, split, stage, checkpoint, *args, **kwargs):
        row_counts[checkpoint.parent.name.partition("-seed")[0]] = len(split)
        return fit(model, method, split, stage, checkpoint, *args, **kwargs)

    monkeypatch.setattr(train, "fit", count_rows)
    for method in ("mmd", "finetune", "domain-independent", "jtt"):
        run(**many, method=method)
    assert row_counts == {
        "baseline": 300,
        "jtt": 300,
        "mmd": 270,
        "finetune": 270,
        "domain-independent": 270,
    }


@pytest.mark.parametrize("method", ["zhang", "beutel", "dbvae", "repair", "reductions"])
def test_binary_method_rejects_multiclass_data_before_training(
    build_argv, many, tmp_path, capsys, method
):
    assert cli.main(build_argv(**many, method=method)) == 1
    assert "needs two classes, not 4." in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_init_rejects_a_model_with_other_classes(toy_models, run, build_argv, many, capsys):
    assert cli.main(build_argv(init=run(**many), epochs=0)) == 1
    assert "grave man" in capsys.readouterr().err


@pytest.mark.parametrize(("batch_size", "expects_warning"), [(4, True), (64, False)])
def test_batch_too_small_for_the_cells_logs_a_warning(
    toy_models, run, many, caplog, batch_size, expects_warning
):
    run(**many, method="odds", batch_size=batch_size, epochs=1, finetune_epochs=1)
    assert ("of the 12 cells" in caplog.text) == expects_warning


@pytest.fixture
def relabel(many, tmp_path):
    """A function that returns the flags for that table, relabeled by `get_class(index, row)`."""

    def write(get_class):
        with open(many["data"], newline="") as file:
            rows = list(csv.DictReader(file))
        lines = [
            f"{row['file']},{get_class(index, row)},{row['site']},{row['split']}"
            for index, row in enumerate(rows)
        ]
        (tmp_path / "table.csv").write_text("\n".join(["file,kind,site,split", *lines]))
        return many | {"data": str(tmp_path / "table.csv")}

    return write


def test_renamed_classes_give_a_new_run_and_reject_the_old_model(
    toy_models, run, build_argv, relabel, capsys
):
    def name_classes(*names):
        return relabel(lambda i, row: names["smiling" in row["kind"]])

    first = run(**name_classes("cat", "dog"), method="mmd")
    second = run(**name_classes("dog", "fox"), method="mmd")
    assert tadet.load(second).class_names == ["dog", "fox"]
    assert run(**name_classes("cat", "dog"), method="mmd") == first
    assert tadet.load(first).class_names == ["cat", "dog"]
    assert cli.main(build_argv(**name_classes("dog", "fox"), init=first, epochs=0)) == 1
    assert "['cat', 'dog'], but the data has ['dog', 'fox']" in capsys.readouterr().err


def test_runs_with_different_baselines_have_different_directories(run_settings, many):
    config = catalogue.create(**run_settings | many, method="mmd")
    dataset = config.load_data()
    dropping_config = dataclasses.replace(config, unknown_groups="drop")
    assert run_folder(config, dataset) != run_folder(dropping_config, dataset)


def test_run_whose_test_split_lacks_the_last_class_is_readable(toy_models, build_argv, relabel):
    table = relabel(lambda i, row: "abc"[i // 3 % (2 if row["split"] == "2" else 3)])
    assert cli.main(build_argv(**table)) == 0


@pytest.mark.parametrize(
    ("period", "flags", "balances"),
    [
        (7, {}, ["equal-class"] * 3),
        (7, {"balance": "none"}, ["none"] * 3),
        (7, {"method": "reweight"}, ["equal-cell", "equal-class", "equal-class"]),
        (7, {"method": "dbvae"}, ["none", "equal-class", "equal-class"]),
        (4, {"preset": "paper"}, ["none"] * 3),  # That is exactly half of the uniform class size.
        (3, {}, ["equal-class"] * 3),
        (2, {}, ["none"] * 3),
    ],
)
def test_rare_class_is_weighted_in_the_run_its_control_and_its_baseline(
    run_settings, relabel, period, flags, balances
):
    table = relabel(lambda i, row: int(i // 3 % period == 0))
    config = catalogue.create(**run_settings | table | {"method": "mmd"} | flags)
    config = config.with_dataset(catalogue.create(**run_settings | table).load_data())
    stages = [config, config.control(), config.baseline()]
    assert [stage.get_method_settings()["balance"] for stage in stages] == balances


def test_paper_preset_on_celeba_keeps_the_unweighted_loss(run_settings):
    config = catalogue.create(**run_settings)
    dataset = config.load_data()
    dataset.train.y[10:] = 0
    assert config.with_dataset(dataset).has_rare_class
    config = dataclasses.replace(config, preset="paper")
    assert not config.with_dataset(dataset).has_rare_class
    assert config.with_dataset(dataclasses.replace(dataset, celeba=False)).has_rare_class


def test_splits_csv_reproduces_the_split_in_another_run(toy_models, run, many, tmp_path):
    lines = [line.rpartition(",")[0] for line in Path(many["data"]).read_text().splitlines()]
    (tmp_path / "unsplit.csv").write_text("\n".join(lines))
    table = many | {"data": str(tmp_path / "unsplit.csv")}
    first = run(**table)
    other = run(**table | {"task": "kind=grave man,grave woman"}, splits=str(first / "splits.csv"))
    assert read_scored(other).files == read_scored(first).files


def test_validation_images_that_fit_the_head_count_as_training_images(
    toy_models, run, run_settings
):
    dataset = catalogue.create(**run_settings).load_data()
    directory = run(method="dfr")
    consumed_count = len(dataset.validation) - len(read_scored(directory, "validation").y)
    assert (
        consumed_count > 0
        and len(tadet.load(directory).trained_on) == len(dataset.train) + consumed_count
    )


def test_pretrained_flag_is_rejected_without_pretrained(build_argv, capsys):
    assert cli.main(build_argv(learn=2)) == 1 and "--pretrained" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [dict(method="groupdro", balance="equal-cell"), dict(method="mmd", alpha=2)]
)
def test_flag_that_the_method_ignores_is_rejected(build_argv, capsys, flags):
    assert cli.main(build_argv(**flags)) == 1 and f"--{list(flags)[1]}" in capsys.readouterr().err


def test_long_task_name_gives_a_valid_directory(run, faces, tmp_path, toy_models):
    kinds = ["benign", "ü" * 150, "long " * 40 + "name"]
    rows = [f"{i + 1:06}.jpg,{kinds[i % 3]},{i // 3 % 2}" for i in range(120)]
    (tmp_path / "t.csv").write_text("\n".join(["file,kind,site", *rows]), "utf-8")
    columns = dict(task=f"kind={kinds[1]},{kinds[2]}", protected="site")
    assert run(data=str(tmp_path / "t.csv"), images=str(faces), epochs=1, **columns).is_dir()


def test_both_commands_accept_every_choice_of_every_method():
    parsers = [train.build_parser(), build_run_parser()]
    for method_class in tadet.METHODS.values():
        for name in method_class.collect_defaults():
            for choice in method_class.collect_rules().get(name, {}).get("choices", ()):
                flag = f"--{name.replace('_', '-')}={choice}"
                assert [vars(parser.parse_args([flag]))[name] for parser in parsers] == [choice] * 2
