"""The HTML report claims no more than its intervals allow, and renders in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from cells import FAIR_RECALL, UNFAIR_RECALL, make_names, make_predictions
from support import ROOT

import metrics
from experiments.commands import report as report_command
from experiments.reports.context import ModelSource, ReportContext, ReportKind
from experiments.reports.html_report import render_report
from experiments.reports.page import load_report_context, write_report
from experiments.reports.sentences import format_page_headline, list_verdict_sentences
from experiments.run_storage import read_results
from experiments.verdicts import Budget, Evaluation, evaluate_constraints

STORED_DIRECTORY = ROOT / "tests/released/0.2.0/stored/Smiling-Male"
RELEASED_RUNS = sorted(p.parent for p in ROOT.glob("tests/released/*/stored/*/*/results.json"))
TADET_RUN = "tadet-seed0-5b5e2f6971"
BASELINE_RUN = "baseline-seed0-cf3363549b"


def evaluate_models(*models, names=None, unit="images", is_diverged=False):
    predictions = {f"m{index}": p for index, p in enumerate(models)}
    diverged = list(predictions)[-1:] if is_diverged else []
    return Evaluation(names or make_names(models[-1]), predictions, unit=unit, diverged=diverged)


def build_context(*evaluations, budget=None, **fields):
    return ReportContext(
        kind=ReportKind.RUN,
        verdict=evaluate_constraints(evaluations, budget or Budget()),
        sources=[ModelSource("m", "m.csv")] * len(evaluations[0].models),
        data_name="data",
        commands=["tadet"],
        **fields,
    )


def render_models(*models, **fields):
    return render_report(build_context(evaluate_models(*models), **fields))


def format_headline(*models):
    return format_page_headline(build_context(evaluate_models(*models)).verdict, False)


def extract_text(markup):
    text = re.sub(r"<(style|title)\b.*?</\1>|<[^>]*>", "", markup, flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def get_header(page):
    return re.search("<header>.*</header>", page, re.DOTALL)[0]


def get_section(page, section_id):
    return re.search(f'<section id="{section_id}">.*?</section>', page, re.DOTALL)[0]


def get_first_rate_column(page):
    tables = re.findall(r">Sensitivity</th>.*?</table>", get_section(page, "rates"), re.DOTALL)
    return list(map(float, re.findall(r"</th><td><b>([\d.]+)", "".join(tables))))


def make_frontier(candidate_metrics, selected_name):
    """Return a frontier whose candidates have the given (gap, balanced accuracy)."""
    candidates = []
    for name, (gap, accuracy) in candidate_metrics.items():
        candidate = dict(name=name, equalized_odds=gap, balanced_accuracy=accuracy)
        candidates.append(candidate | dict(worst_group_accuracy=0.5, chosen=name == selected_name))
    budget = dict(max_eo=0.01, min_recall=None)
    notes = ["Too few images."]
    return dict(budget=budget, met=False, measured_on="On 9.", notes=notes, candidates=candidates)


# ---- The verdict ----
def test_gap_is_significant_only_with_enough_samples():
    headline = format_headline(make_predictions(UNFAIR_RECALL))
    assert "On 4,000 images" in headline
    assert "better for some groups" in headline
    assert "20.0" in headline
    small_sample = make_predictions(UNFAIR_RECALL, sizes=10)
    upper_bound = evaluate_models(small_sample).last.estimates["equalized_odds"].high
    headline = format_headline(small_sample)
    assert "better for" not in headline
    assert f"as large as {100 * upper_bound:.1f}" in headline


def test_significant_gap_in_one_class_is_reported_despite_rare_classes():
    predictions = make_predictions([[0.9, 0.7], [0.5, 0.5], [0.5, 0.5]], sizes=[[1000], [4], [4]])
    assert evaluate_models(predictions).last.estimates["equalized_odds"].low == 0
    assert "than for others on “kind: a”" in format_headline(predictions)


@pytest.mark.parametrize(
    ("before", "after", "expected", "unexpected"),
    [
        (UNFAIR_RECALL, FAIR_RECALL, "falls from 20.0 to 0.0", "better"),
        (FAIR_RECALL, UNFAIR_RECALL, "rises from 0.0 to 20.0", "may"),
        (FAIR_RECALL, UNFAIR_RECALL, "accuracy falls", "not significant"),
        (UNFAIR_RECALL, [[0.7, 0.7], [0.7, 0.7]], "and accuracy falls", "better"),
        (UNFAIR_RECALL, [[0.9, 0.8], [0.9, 0.8]], "the new model works better for some", "may"),
        (UNFAIR_RECALL, [[0.9, 0.701], [0.9, 0.7]], "not significant", "falls"),
        ([[1, 1], [0, 0]], UNFAIR_RECALL, "the model works better for some", "rises"),
    ],
)
def test_change_is_described_by_its_interval(before, after, expected, unexpected):
    headline = format_headline(make_predictions(before), make_predictions(after))
    assert expected in headline
    assert unexpected not in headline


@pytest.mark.parametrize(
    ("recall", "is_diverged", "cause"),
    [
        ([[1, 1], [0.01, 0.01]], False, "“kind: b” (20 of 2,000)"),
        ([[0.5, 0.5], [0.5, 0.5]], False, "better than"),
        (FAIR_RECALL, True, "diverged"),
    ],
)
def test_defective_model_without_gap_is_not_called_fair(recall, is_diverged, cause):
    models = map(make_predictions, [UNFAIR_RECALL, recall])
    evaluation = evaluate_models(*models, is_diverged=is_diverged)
    headline = format_page_headline(build_context(evaluation).verdict, False)
    assert "cannot be called fair" in headline
    assert cause in headline
    page = render_report(build_context(evaluation, budget=Budget(max_eo=0.1)))
    text = extract_text(get_header(page))
    assert text.startswith("Verdict: the constraint is not met")
    assert cause in text


def test_undefined_gap_is_reported_and_meets_no_budget():
    predictions = make_predictions(FAIR_RECALL, sizes=[[100, 100], [100, 0]])
    text = extract_text(render_models(predictions, predictions, budget=Budget(max_eo=0.5)))
    assert "cannot be compared" in text
    assert "meets no constraint" in text
    assert not re.search(r"\bnan\b", text)


@pytest.mark.parametrize("limit", [0.3, 0.21, 0.1])
def test_header_has_verdict_and_limit(limit):
    context = build_context(
        evaluate_models(make_predictions(UNFAIR_RECALL)), budget=Budget(max_eo=limit)
    )
    page = render_report(context)
    headline, *details = list_verdict_sentences(context.verdict)
    assert extract_text(get_header(page)).startswith(headline)
    assert f">at most {100 * limit:g}</text>" in get_header(page)
    assert all(sentence in extract_text(page) for sentence in details)


def test_gap_by_second_attribute_is_reported():
    fair = make_predictions(FAIR_RECALL)
    by_sex = evaluate_models(fair, names=make_names(fair, "sex"))
    page = render_report(build_context(by_sex, evaluate_models(make_predictions(UNFAIR_RECALL))))
    assert "than for others, by site.</h1>" in page
    assert re.findall("<h3>(.*?)</h3>", get_section(page, "rates")) == ["By “sex”", "By “site”"]
    assert get_first_rate_column(page) == [90, 90, 90, 0] * 2 + [90, 70, 80, 20] * 2


def test_intervals_and_small_cells_count_people():
    independent = make_predictions(UNFAIR_RECALL, 200)
    p = independent._replace(person=np.arange(800) // 10)
    page = render_models(p)
    _, low, high = metrics.intervals(p.y, p.prediction, p.a, person=p.person)["balanced_accuracy"]
    assert f"80.0 {100 * low:.1f} to {100 * high:.1f}" in extract_text(page)
    assert "On 800 images of 80 people" in page
    assert "400 images of 40 people" in page
    assert "too few" in get_section(page, "rates")
    assert "too few" not in get_section(render_models(independent), "rates")


def test_report_on_rows_mentions_no_images_or_training_flags():
    models = make_predictions(UNFAIR_RECALL, 20), make_predictions([[1, 1], [0, 0]], 20)
    context = build_context(evaluate_models(*models, unit="rows"), budget=Budget(max_eo=0.1))
    text = extract_text(render_report(context))
    assert "On 80 rows" in text
    assert not re.search("image|photo|--balance|infers", text)


def test_warnings_are_redacted():
    page = render_models(
        make_predictions(FAIR_RECALL), warnings=["3 people are odd, such as MRN-7."]
    )
    assert "3 people are odd." in page
    assert "MRN" not in page


# ---- The plots ----
def test_each_cell_has_its_rate_before_and_after():
    sizes = [[100, 200], [20, 400]]
    before = make_predictions([[0.9, 0.8], [0.7, 0.6]], sizes)
    after = make_predictions([[0.95, 0.85], [0.75, 0.65]], sizes)
    page = render_models(before, after)
    expected = [[90, 80, 83.3, 10], [70, 60, 60.5, 10], [95, 85, 88.3, 10], [75, 65, 65.5, 10]]
    assert get_first_rate_column(page) == np.ravel(expected).tolist()
    plotted = re.findall(r">(\d+\.\d\*?)</text>", get_header(page))
    assert plotted[:6] == ["90.0", "95.0", "80.0", "85.0", "83.3", "88.3"]
    assert plotted[6:] == ["70.0*", "75.0*", "60.0", "65.0", "60.5", "65.5"]


def test_inline_plots_have_unique_ids_and_accessible_names():
    page = render_models(make_predictions(FAIR_RECALL), make_predictions(FAIR_RECALL))
    ids = re.findall(r' id="(.*?)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:url\(|href=")#([\w-]+)', page)) <= set(ids)
    assert page.count("<svg") == page.count('role="img" aria-label=') == 3


# ---- Run directories ----
@pytest.fixture
def stored_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY, tmp_path / "stored")


@pytest.fixture
def tadet_run(stored_directory):
    return stored_directory / TADET_RUN


def update_results(run_directory, **changes):
    results = read_results(run_directory) | changes
    (run_directory / "results.json").write_text(json.dumps(results))


def test_reference_is_control_or_else_baseline(run, many, toy_models):
    settings = dict(many, epochs=1, finetune_epochs=1)
    run_directory = run(**settings, method="mmd", balance="equal-cell")
    run(**settings, method="finetune", unknown_groups="drop")  # Without --balance, not a control.
    context = load_report_context([run_directory])
    assert context.sources[0].location == read_results(run_directory)["baseline"]
    assert "No control was found" in context.comparison_note

    control = run(**settings, method="finetune", balance="equal-cell")
    assert load_report_context([run_directory]).sources[0].location == control.name
    assert report_command.main([str(run_directory)]) == 0
    text = extract_text((run_directory / "report.html").read_text("utf-8"))
    dataset = read_results(run_directory)["dataset"]
    for expected in ("That is its control", dataset["split_note"], *dataset["warnings"]):
        assert expected in text


@pytest.mark.parametrize("run_directory", RELEASED_RUNS, ids=lambda path: path.name)
def test_report_on_released_run_has_its_stored_metrics(run_directory, tmp_path):
    results = read_results(run_directory)
    page = write_report([run_directory], tmp_path / "page.html").read_text("utf-8")
    assert f"On {sum(results['test']['cell_counts'])} " in page
    assert f" {100 * results['test']['balanced_accuracy']:.1f}%" in get_section(page, "findings")
    is_core_run = (run_directory / "flags.json").exists()
    lacks_split_note = "0.2.0" in run_directory.parts or is_core_run
    assert ("did not record how its data were split" in page) == lacks_split_note
    assert ("infers the group" in page) == (results["method"] == "debias")


def test_run_without_stored_person_ids_has_warning(tadet_run):
    assert load_report_context([tadet_run]).warnings == []
    update_results(tadet_run, config=read_results(tadet_run)["config"] | {"split_by": "id"})
    assert "may be too narrow" in load_report_context([tadet_run]).warnings[0]


def test_stored_command_is_redacted_by_person_column(tadet_run):
    results = read_results(tadet_run)
    update_results(
        tadet_run,
        command="tadet --where MRN=7001 --where site=north",
        config=results["config"] | {"where": ["MRN=7001", "site=north"]},
        dataset=results["dataset"] | {"people": "mrn"},
    )
    assert load_report_context([tadet_run]).commands == ["tadet --where MRN=... --where site=north"]


def test_plugin_named_in_results_is_not_executed(tadet_run, tmp_path):
    (tmp_path / "plugin.py").write_text("raise AssertionError")
    method = f"{tmp_path / 'plugin.py'}:Plugin"
    config = read_results(tadet_run)["config"] | {"method": method}
    update_results(tadet_run, method=method, config=config)
    sources = load_report_context([tadet_run]).sources
    assert [source.name for source in sources] == ["baseline", method]


def test_first_run_is_reference_and_other_data_are_rejected(stored_directory, capsys):
    runs = [stored_directory / name for name in (TADET_RUN, "odds-seed0-86329d8fe1", BASELINE_RUN)]
    context = load_report_context(runs)
    assert context.model_labels == ["Before", "After 1", "After 2"]
    assert [source.name for source in context.sources] == ["tadet", "odds", "baseline"]
    update_results(runs[1], dataset=read_results(runs[1])["dataset"] | {"fingerprint": "other"})
    assert report_command.main(list(map(str, runs))) == 1
    assert runs[1].name in capsys.readouterr().err
    assert not list(stored_directory.glob("*/*.html"))


@pytest.mark.parametrize("create_link", [None, os.symlink, os.link])
def test_page_never_replaces_file_of_run(tadet_run, capsys, create_link):
    path = target = tadet_run / "predictions.csv"
    expected = target.read_bytes()
    if create_link:
        path = tadet_run.with_name("page.html")
        create_link(target, path)
    assert report_command.main([str(tadet_run), "--html", str(path)]) == 1
    assert "--html" in capsys.readouterr().err
    assert target.read_bytes() == expected


def test_debias_report_has_budget_frontier_and_command(tadet_run):
    candidates = {"fairest": (0.02, 0.8), "dominated": (0.1, 0.7), "most accurate": (0.2, 0.9)}
    command = "tadet debias --max-eo 1"
    frontier = make_frontier(candidates, "fairest")
    update_results(
        tadet_run, frontier=frontier, method="debias", command=command, diverged="It diverged."
    )
    page = write_report([tadet_run], tadet_run / "page.html").read_text("utf-8")
    text = extract_text(page)
    expected = ["at most 1", "did not satisfy the constraint", "On 9.", "Too few images.", command]
    expected += ["that diverged", "It diverged.", "fairest (selected)", "most accurate"]
    assert [fragment for fragment in expected if fragment not in text] == []
    assert "rebuilt" not in text
    assert "dominated" not in text
    assert get_section(page, "frontier").count("<use") == 3


def test_debias_run_is_evaluated_by_each_attribute(tadet_run):
    attributes = []
    for protected, recall in [("sex", FAIR_RECALL), ("site", UNFAIR_RECALL)]:
        files = {title: f"{title}-{protected}.csv" for title in ("plain", "debias")}
        for file, p in zip(
            files.values(), map(make_predictions, [UNFAIR_RECALL, recall]), strict=True
        ):
            rows = np.stack(p[:3], axis=1)
            np.savetxt(tadet_run / file, rows, "%d", ",", header="y,a,prediction", comments="")
        attributes.append(dict(protected=protected, groups=["v", "w"], models=files))
    frontier = make_frontier({"only": (0.02, 0.8)}, "only")
    frontier["budget"] = dict(max_eo=0.21, strict=True)
    fields = dict(method="debias", baseline=None, unit="rows")
    update_results(tadet_run, attributes=attributes, frontier=frontier, **fields)
    context = load_report_context([tadet_run])
    assert [result.met for result in context.verdict.all_results] == [True, False]
    text = extract_text(render_report(context))
    assert "it infers the group" in text
    assert "On 4,000 synthetic rows, the gap" in text
    assert "falls from 20.0 to 0.0" in text


# ---- In a browser ----
PHONE_FRAME = """<meta charset="utf-8">
<iframe style="width: 360px; border: 0" srcdoc="{page}"></iframe>
<script>
onload = () => {{
  const page = frames[0].document;
  const select = (selector) => [...page.querySelectorAll(selector)];
  const overflows = (element) => {{
    const box = element.getBoundingClientRect();
    return box.left < 0 || box.right > page.documentElement.clientWidth;
  }};
  document.body.textContent = JSON.stringify({{
    overflowing: select("main *:not(.wide *)").filter(overflows).map((e) => e.outerHTML),
    externalCount: select("script, img, link, [src], [href]:not([href^='#'])").length,
    requestCount: frames[0].performance.getEntriesByType("resource").length,
    minPlotWidth: Math.min(...select(".forest svg").map((e) => e.clientWidth)),
    text: page.body.innerText,
  }});
}};
</script>"""


def measure_on_phone(page, directory):
    """Open `page` in headless Chromium, and return the measurements of `PHONE_FRAME`."""
    frame_path = directory / "frame.html"
    frame_path.write_text(PHONE_FRAME.format(page=html.escape(page)), "utf-8")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-sync", "--disable-background-networking", "--disable-component-update"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root without it.
    command += ["--dump-dom", f"--user-data-dir={directory / 'profile'}", frame_path.as_uri()]
    output = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    return json.loads(extract_text(output.decode()))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_page_fits_phone_requests_nothing_and_shows_names_as_text(tmp_path):
    labels = ["<script>document.write(1)</script>", "=1+1", '"><img src=x>', "&amp;", "W" * 60]
    names = metrics.Names("</title><img src=y>", "<b>", [*labels, "f", "g"], labels)
    recalls = np.random.default_rng(0).uniform(0.3, 1, (2, 7, 5))
    sizes = np.arange(35).reshape(7, 5) * 4
    evaluation = evaluate_models(*(make_predictions(r, sizes) for r in recalls), names=names)
    context = build_context(
        evaluation,
        evaluation,
        budget=Budget(max_eo=0.1),
        warnings=labels,
        frontier=make_frontier({labels[0]: (0.3, 0.8), labels[4]: (0.1, 0.7)}, labels[0]),
        split_counts=dict.fromkeys(["train", "validation", "test"], (sizes * 1000).tolist()),
    )
    measured = measure_on_phone(render_report(context), tmp_path)
    assert measured["overflowing"] == []
    assert measured["externalCount"] == measured["requestCount"] == 0
    assert measured["minPlotWidth"] > 280
    assert measured["text"].startswith("Verdict: the constraint is not met")
    for label in labels:
        assert f"for “</title><img src=y>: {label}”" in measured["text"]
        assert f"\n{label}" in measured["text"]
