"""The sentences that state a verdict, in the terminal, the JSON and the page.

No sentence claims more than its interval shows. None calls a model fair, because a test can only
bound a gap. `verdicts` makes every decision, and this module only puts it into words.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import stats, verdicts
from ..console import format_percent, format_truncated_list
from ..run_storage import RunRecord
from ..stats import Direction, ModelEvaluation
from ..torchless import Array, metrics
from ..verdicts import (
    BALANCED_ACCURACY,
    EQUALIZED_ODDS,
    WORST_GROUP_ACCURACY,
    Conclusion,
    ConstraintResult,
    ConstraintType,
    Defect,
    Evaluation,
    GapStatus,
    Outcome,
    RateStatistic,
    Verdict,
)

CONCLUSIONS = {
    Conclusion.DEFECTIVE_MODEL: "the constraint is not met, as the model is not shown to be useful",
    Conclusion.FAIL: "the constraint is not met, even allowing for noise",
    Conclusion.INSUFFICIENT_DATA: "the constraint is not met, as there is too little to judge by",
    Conclusion.PASS: "the constraint is met, even allowing for noise",
    Conclusion.INCONCLUSIVE_MET: (
        "cannot tell. The observed values meet the constraint, but the true ones may not"
    ),
    Conclusion.INCONCLUSIVE_STRICT: "cannot tell, so the strict constraint is not met",
    Conclusion.INCONCLUSIVE_NOT_MET: (
        "cannot tell. An observed value misses the constraint, so it is not met"
    ),
}
DEFECTS = {  # Each follows "the model".
    Defect.DIVERGED: "comes from a training run that diverged",
    Defect.COLLAPSED_CLASS: "almost never recognizes {classes}",
    Defect.SINGLE_CLASS: "is tested on one class alone",
    Defect.CHANCE_LEVEL: "is not significantly better than chance",
}
STATISTIC_KEYS = {  # The JSON's `figure`, for each type of constraint.
    ConstraintType.MAXIMUM: "{}",
    ConstraintType.MINIMUM: "{}",
    ConstraintType.GROUP_GAP: "{}_gap",
    ConstraintType.GROUP_MINIMUM: "least_group_{}",
    ConstraintType.GROUP_MAXIMUM: "largest_group_{}",
    ConstraintType.POOLED_MINIMUM: "positive_{}",
    ConstraintType.MAX_INCREASE: "{}_change",
    ConstraintType.MAX_DECREASE: "{}_change",
}
DISPARITY = "works better for some groups than for others"


# ---- Phrases ----
def quote(text: str) -> str:
    """Return `text` in typographic quotation marks."""
    return f"“{text}”"


def strip_bin_edges(names: metrics.Names) -> metrics.Names:
    """Return `names` with "age" for "age:40,60", since each bin's name has its own edges."""
    pattern = r":[-\d.,]+(?=\+|$)"
    task = re.sub(pattern, "", names.task)
    return names._replace(task=task, protected=re.sub(pattern, "", names.protected))


def describe_scope(evaluation: Evaluation) -> str:
    """Return "by sex", or with several tasks "for Edema by sex"."""
    scope = f"by {evaluation.names.protected}"
    return f"for {evaluation.names.task} {scope}" if evaluation.is_multitask else scope


def format_model_title(label: str) -> str:
    """Return the subject of a sentence about the model with this `label` on a page."""
    return "The model" if label == "Model" else f"The {quote(label)} model"


def format_interval(estimate: metrics.Estimate, sign: str = "") -> str:
    """Return text such as "4.7 to 14.2"."""
    return f"{format_percent(estimate.low, sign)} to {format_percent(estimate.high, sign)}"


def format_estimate(estimate: metrics.Estimate, unit: str = "%") -> str:
    """Return text such as "9.5% (95% CI 4.7 to 14.2)"."""
    return f"{format_percent(estimate.value)}{unit} (95% CI {format_interval(estimate)})"


def describe_defect(model: ModelEvaluation) -> str:
    """Return the predicate of a sentence about the defect that `model` has."""
    defect = verdicts.find_defect(model)
    assert defect
    classes = []
    for k in model.collapsed_classes:
        counts = stats.format_correct_counts(model, k)
        classes.append(f"{quote(stats.format_class_name(model.names, k))} ({counts})")
    return DEFECTS[defect].format(classes=format_truncated_list(classes, limit=2))


def name_model(evaluation: Evaluation) -> str:
    """Return "the model", or with several tasks "the model for Edema"."""
    return f"the model for {evaluation.names.task}" if evaluation.is_multitask else "the model"


def describe_defective_model(evaluation: Evaluation) -> str:
    """Return the clause that replaces any statement about the gap of a model with a defect."""
    defect = describe_defect(evaluation.last)
    return f"{name_model(evaluation)} cannot be called fair, whatever its gap: it {defect}"


# ---- One constraint ----
def describe_statistic(result: ConstraintResult) -> str:
    """Return the name of the statistic that `result` is about, as the subject of a sentence."""
    names = result.evaluation.names
    constraint = result.constraint
    if not isinstance(result.statistic, RateStatistic):
        subject = f"{metrics.HEADINGS[constraint.metric]} {describe_scope(result.evaluation)}"
        return f"The change in {subject}" if constraint.type.is_change else subject
    rate = f"{constraint.metric} of {stats.format_class_name(names, result.statistic.class_index)}"
    if constraint.type is ConstraintType.GROUP_GAP:
        return f"The gap by {names.protected} in the {rate}"
    if constraint.type is ConstraintType.POOLED_MINIMUM:
        return f"The {rate} over all groups"
    worst_group = stats.format_group_name(names, result.statistic.worst_group)
    return f"The {rate} in its worst group ({worst_group})"


def format_statistic_cell(result: ConstraintResult, index: Sequence[int]) -> str:
    """Return the name of the cell at `index` in the arrays of the statistic of `result`."""
    names = result.evaluation.names
    if not isinstance(result.statistic, RateStatistic):
        return stats.format_cell_name(names, *index)
    rate = result.statistic.rates.rate
    k = result.statistic.class_index
    parts = [rate.population.format(stats.format_class_name(names, k))]
    if rate.name in ("specificity", "fpr") and len(names.classes) == 2:
        parts = [stats.format_class_name(names, 1 - k)]
    if result.constraint.type is not ConstraintType.POOLED_MINIMUM:
        parts.append(stats.format_group_name(names, *index))
    return ", ".join(filter(None, parts))


def name_cell_counts(result: ConstraintResult, counts: Array) -> dict[str, int]:
    """Return the nonzero `counts` by the names of their cells, in descending order."""
    indices = sorted(map(tuple, np.argwhere(counts).tolist()), key=lambda index: -counts[index])
    return {format_statistic_cell(result, index): int(counts[index]) for index in indices}


def format_result_estimate(result: ConstraintResult) -> str:
    """Return the estimate of `result`, with signs if it is a change."""
    return result.estimate.format_percent("+" if result.constraint.type.is_change else "")


def describe_result(result: ConstraintResult) -> str:
    """Return the sentences that give the estimate, the limit and the outcome of `result`."""
    constraint = result.constraint
    sign = "+" if constraint.type.is_change and constraint.limit else ""
    bound = "at most" if constraint.type.is_upper_bound else "at least"
    outcome = str(result.outcome)
    if result.outcome is Outcome.INCONCLUSIVE and result.is_blocked:
        outcome += ", so not met"
    elif result.outcome is Outcome.INCONCLUSIVE:
        outcome += f", and the observed value {'meets' if result.is_value_allowed else 'misses'} it"
    return (
        f"{describe_statistic(result)} is {format_result_estimate(result)}. "
        f"The limit is {bound} {100 * constraint.limit:{sign}g}: {outcome}."
    )


def describe_large_cell_bound(result: ConstraintResult) -> str:
    """Return a space and the sentence on a failure that the large cells prove, or else ""."""
    if result.outcome is not Outcome.FAIL:
        return ""
    bound = f"at most {format_percent(result.best_case.high)}"
    if result.constraint.type.is_upper_bound:
        bound = f"at least {format_percent(result.best_case.low)}"
    return f" Whatever the rates there, the large cells show that it is {bound}."


def list_blocking_reasons(result: ConstraintResult) -> list[str]:
    """Return a sentence for each reason why `result` is blocked."""
    reasons = []
    if result.defect:
        defect = describe_defect(result.evaluation.last)
        reasons.append(f"A small gap does not count, as {name_model(result.evaluation)} {defect}.")
    if math.isnan(result.estimate.value):
        reasons.append("An undefined metric meets no constraint.")
    if result.has_small_cells:
        cells = []
        for index in np.argwhere(result.person_deficits).tolist():
            person_count = result.statistic.effective_counts[*index]
            cells.append(f"{quote(format_statistic_cell(result, index))} ({person_count})")
        listing = format_truncated_list(cells)
        size = f"{stats.MIN_CELL_PEOPLE} {stats.describe_sample_unit(result.evaluation.last)}"
        reason = f"A cell of fewer than {size} is too small to judge: "
        reasons.append(f"{reason}{listing}.{describe_large_cell_bound(result)}")
    if result.worst_case:
        consequence = f"be {format_result_estimate(result.worst_case)}"
        if result.worst_case.is_satisfied:
            consequence = "not be shown to be useful"
        reasons.append(
            f"If the labeled rows with no prediction counted as errors, it would {consequence}. "
            "Predict them, or remove them from the labels."
        )
    return reasons


def list_sample_size_notes(result: ConstraintResult) -> list[str]:
    """Return what would decide an inconclusive `result`, unless the model has a defect."""
    if result.outcome is not Outcome.INCONCLUSIVE or result.defect:
        return []
    if result.additional_people is None:
        note = "No number of people would decide it, as the observed value lies at the limit."
        return [] if result.is_blocked else [note]
    total = result.additional_people.sum()
    if result.has_small_cells:
        return [f"To be judged at all, it needs {total:,} more in the small cells."]
    counts = name_cell_counts(result, result.additional_people)
    cells = [f"{count:,} to {quote(cell)}" for cell, count in counts.items()]
    return [
        f"About {total:,} more people would decide it four times in five, if the rates held. "
        f"Add {format_truncated_list(cells, limit=8)}."
    ]


# ---- The verdict ----
def describe_gaps(evaluations: Sequence[Evaluation]) -> str:
    """Return the clause on the most severe status of the attributes' gaps."""
    statuses = {e: verdicts.classify_gap(e, len(evaluations)) for e in evaluations}

    def select(*selected: GapStatus) -> list[Evaluation]:
        return [evaluation for evaluation, status in statuses.items() if status in selected]

    if matches := select(GapStatus.DEFECTIVE_MODEL):
        return describe_defective_model(matches[0])
    if matches := select(GapStatus.SIGNIFICANT):
        return f"the model {DISPARITY}, {' and '.join(map(describe_scope, matches))}"
    if matches := select(GapStatus.NO_GROUPS, GapStatus.EMPTY_CELL):
        protected = matches[0].names.protected
        if statuses[matches[0]] is GapStatus.NO_GROUPS:
            return f"no gap is measured, as no tested row has a known {protected}"
        return f"not all groups of {protected} can be compared: a cell is empty"
    if matches := select(GapStatus.SMALL_CELLS):
        protected = matches[0].names.protected
        return f"the groups of {protected} may differ, but some cells are too small to tell"
    upper_bound = format_percent(max(e.last.estimates[EQUALIZED_ODDS].high for e in evaluations))
    tests = "pairs of a task and an attribute" if evaluations[0].is_multitask else "attributes"
    correction = "" if len(evaluations) == 1 else f" over {len(evaluations)} {tests}"
    return f"no gap in recall is significant{correction}, but EO may be as large as {upper_bound}"


def format_headline(verdict: Verdict) -> str:
    """Return the sentence that begins with "Verdict:"."""
    if verdict.conclusion is None:
        return f"Verdict: {describe_gaps(verdict.evaluations)}."
    return f"Verdict: {CONCLUSIONS[verdict.conclusion]}."


def list_conflict_notes(evaluation: Evaluation, results: Sequence[ConstraintResult]) -> list[str]:
    """Return a note if the unmet `results` constrain gaps that cannot all be closed."""
    prevalence_gap = verdicts.find_prevalence_conflict(evaluation, results)
    if prevalence_gap is None:
        return []
    return [
        f"A class's prevalence differs by {format_percent(prevalence_gap)} points between groups, "
        f"{describe_scope(evaluation)}. Then no useful model has equal error rates, equal "
        "precision and equal selection at once, so choose the gap that matters."
    ]


def list_missing_prediction_notes(evaluation: Evaluation) -> list[str]:
    """Return a note that counts each group's labeled rows with no prediction, if there are any."""
    counts = evaluation.missing_prediction_counts
    if not counts.any():
        return []
    names = evaluation.names._replace(groups=[*evaluation.names.groups, "unknown"])
    order = sorted(np.flatnonzero(counts).tolist(), key=lambda g: -counts[g])
    groups = [f"{counts[g]:,} in {stats.format_group_name(names, g)}" for g in order]
    task = f" of {names.task}" if evaluation.is_multitask else ""
    return [f"Labeled rows with no prediction{task}: {counts.sum():,} ({'; '.join(groups)})."]


def list_verdict_sentences(verdict: Verdict) -> list[str]:
    """Return the headline, and then each result with its reasons or its sample size."""
    sentences = [format_headline(verdict)]
    if verdict.evaluations[0].models_agree:
        sentences.append("The two models agree on every row.")
    for evaluation, results in zip(verdict.evaluations, verdict.results, strict=True):
        for result in results:
            sentence = describe_result(result)
            if sentence not in sentences:  # A pooled rate is the same for every attribute.
                sentences.append(sentence)
                sentences += [s for s in list_blocking_reasons(result) if s not in sentences]
                sentences += list_sample_size_notes(result)
        sentences += list_missing_prediction_notes(evaluation)
        sentences += list_conflict_notes(evaluation, results)
    return sentences


def serialize_result(result: ConstraintResult) -> dict[str, Any]:
    """Return one entry of the JSON's `budgets`."""
    constraint = result.constraint
    counts = result.additional_people
    return {
        "figure": STATISTIC_KEYS[constraint.type].format(constraint.metric),
        "estimate": list(result.estimate),
        "allowed": [float(bound) for bound in constraint.allowed_range],
        "met": result.met,
        "verdict": result.outcome.value,
        "reasons": list_blocking_reasons(result),
        "more_people": None if counts is None else name_cell_counts(result, counts),
    }


def serialize_verdict(verdict: Verdict) -> dict[str, Any]:
    """Return the JSON's `verdict`."""
    attributes = []
    for evaluation, results in zip(verdict.evaluations, verdict.results, strict=True):
        attributes.append(
            {
                "task": evaluation.names.task,
                "protected": evaluation.names.protected,
                "met": verdicts.are_all_met(results),
                "budgets": [serialize_result(result) for result in results],
                "unpredicted": evaluation.missing_prediction_counts[:-1].tolist(),
            }
        )
    return {
        "met": verdict.met,
        "status": verdict.exit_status,
        "strict": verdict.budget.strict,
        "sentences": list_verdict_sentences(verdict),
        "attributes": attributes,
    }


# ---- The page ----
def describe_disparity(model: ModelEvaluation, attribute_count: int) -> str:
    """Return the predicate of a sentence about a `model` whose gap is significant."""
    if verdicts.has_significant_gap(model, attribute_count) and not model.has_small_cells:
        return DISPARITY
    names = strip_bin_edges(model.names)
    indices = verdicts.find_disparate_classes(model, attribute_count)
    classes = [quote(stats.format_class_name(names, k)) for k in indices]
    return f"{DISPARITY} on {format_truncated_list(classes, limit=2) or 'its large cells'}"


def describe_gap(evaluation: Evaluation, attribute_count: int) -> str:
    """Return the clause on the last model's gap."""
    model = evaluation.last
    gap = model.estimates[EQUALIZED_ODDS]
    if verdicts.classify_gap(evaluation, attribute_count) is GapStatus.SIGNIFICANT:
        estimate = format_estimate(gap, " percentage points")
        disparity = describe_disparity(model, attribute_count)
        return f"the model {disparity}: the average gap is {estimate}"
    size = f"{format_percent(gap.value)} percentage points"
    if gap.low > 0:
        cause = "some cells are small" if model.has_small_cells else "several gaps are tested"
        return f"the model’s gap between groups, {size}, may be noise, as {cause}"
    return (
        f"the model’s gap in error rates between groups, {size}, is not significant: "
        f"there may be none, or one as large as {format_percent(gap.high)}"
    )


def describe_gap_change(evaluation: Evaluation, attribute_count: int) -> str:
    """Return the clause on the change in the gap from the first model to the last."""
    change = evaluation.changes[-1]
    before = evaluation.first.estimates[EQUALIZED_ODDS]
    after = evaluation.last.estimates[EQUALIZED_ODDS]
    values = f"{format_percent(before.value)} to {format_percent(after.value)} percentage points"
    match stats.classify_change(change[EQUALIZED_ODDS]):
        case Direction.LOWER:
            clause = f"the gap in error rates between groups falls from {values}"
        case Direction.HIGHER:
            clause = f"the gap in error rates between groups rises from {values}"
        case _:
            clause = f"the change in the gap between groups, from {values}, is not significant"
    if stats.classify_change(change[BALANCED_ACCURACY]) is Direction.LOWER:
        clause += ", and accuracy falls"
    if verdicts.classify_gap(evaluation, attribute_count) is GapStatus.SIGNIFICANT:
        return f"{clause}; the new model {describe_disparity(evaluation.last, attribute_count)}"
    upper_bound = format_percent(after.high)
    return f"{clause}; the new model may have no gap, or one as large as {upper_bound}"


def summarize_gap(evaluation: Evaluation, attribute_count: int, synthetic: bool) -> str:
    """Return the sentence on the sample size and the gap, whatever the constraints."""
    model = evaluation.last
    is_comparison = len(evaluation.models) > 1 and not evaluation.models_agree
    if verdicts.find_defect(model):
        clause = describe_defective_model(evaluation)
    elif math.isnan(model.estimates[EQUALIZED_ODDS].value):
        clause = "the groups cannot be compared: that needs two classes, each seen in two groups"
    elif is_comparison and not verdicts.find_defect(evaluation.first):
        clause = describe_gap_change(evaluation, attribute_count)
    else:
        clause = describe_gap(evaluation, attribute_count)
    unit = f"synthetic {evaluation.unit}" if synthetic else evaluation.unit
    people = f" of {model.person_count:,} people" if model.bootstrap.cells.is_clustered else ""
    return f"On {len(model.predictions.y):,} {unit}{people}, {clause}."


def format_page_headline(verdict: Verdict, synthetic: bool) -> str:
    """Return the verdict; or with one attribute and no constraint, the gap with its numbers."""
    first, *others = verdict.evaluations
    if verdict.met is None and not others and first.has_groups:
        return summarize_gap(first, 1, synthetic)
    return format_headline(verdict)


def describe_deciding_result(verdict: Verdict) -> str:
    """Return the sentences on the most severe result, or "" if there is no constraint."""
    if not verdict.all_results:
        return ""
    severity_order = [Outcome.FAIL, Outcome.INCONCLUSIVE, Outcome.PASS]
    result = min(verdict.all_results, key=lambda r: (r.met, severity_order.index(r.outcome)))
    return " ".join([describe_result(result), *list_blocking_reasons(result)[:1]])


def label_balanced_accuracy(heading: str, evaluation: Evaluation, attribute_count: int) -> str:
    """Return `heading`, with its attribute if there are several, since each has its own BA."""
    protected = strip_bin_edges(evaluation.names).protected
    return f"{heading} by {protected}" if attribute_count > 1 else heading


def describe_accuracy(evaluation: Evaluation, attribute_count: int) -> str:
    """Return the sentences on the last model's BA, and on its change."""
    estimate = format_estimate(evaluation.last.estimates[BALANCED_ACCURACY])
    subject = label_balanced_accuracy("The model’s accuracy", evaluation, attribute_count)
    sentence = f"{subject} is {estimate}, with classes and groups weighted equally."
    if evaluation.change is None:
        return sentence
    change = evaluation.change[BALANCED_ACCURACY]
    direction = stats.classify_change(change)
    if direction is Direction.NOT_SIGNIFICANT:
        return f"{sentence} The change from before is not significant."
    size = format_percent(abs(change.value))
    return f"{sentence} That is {size} points {direction} than before."


def describe_worst_cell(model: ModelEvaluation, subject: str) -> str:
    """Return the sentence, beginning with `subject`, on the cell with the lowest recall."""
    k, g = model.worst_cell
    cell = quote(stats.format_cell_name(strip_bin_edges(model.names), k, g))
    counts = stats.format_correct_counts(model, (k, g))
    recall = format_estimate(model.recall_estimates[k][g])
    sentence = f"{subject} does worst on {cell}, with {counts} correct, or {recall}."
    if model.effective_counts[k, g] < stats.MIN_CELL_PEOPLE:
        sentence += " That cell has too few people for a reliable estimate."
    return sentence


def describe_largest_gap(model: ModelEvaluation) -> str:
    """Return the sentences on the largest gap in any class, which EO can hide; or "" if it is 0."""
    names = strip_bin_edges(model.names)
    recall = model.reliable_recall
    gaps = metrics.compute_gap(recall)  # (K,)
    if not (gaps > 0).any():
        return ""
    k = int(np.nanargmax(gaps))
    extremes = []
    for g in (int(np.nanargmax(recall[k])), int(np.nanargmin(recall[k]))):
        estimate = format_estimate(model.recall_estimates[k][g])
        extremes.append(f"{estimate} for {quote(stats.format_group_name(names, g))}")
    sentence = f"Its largest measured gap is in {quote(stats.format_class_name(names, k))}"
    if model.effective_counts.min() < stats.MIN_CELL_PEOPLE:
        sentence += ", excluding small cells"
    return f"{sentence}. There its recall is {extremes[0]}, and {extremes[1]}."


def list_findings(evaluation: Evaluation, verdict: Verdict, synthetic: bool) -> list[str]:
    """Return the page's sentences on one attribute, other than its headline."""
    gap = evaluation.last.estimates[EQUALIZED_ODDS]
    change = evaluation.change
    sentences = []
    summary = summarize_gap(evaluation, len(verdict.evaluations), synthetic)
    if summary != format_page_headline(verdict, synthetic):
        sentences.append(summary)
    if change and verdicts.find_defect(evaluation.first):
        defect = describe_defect(evaluation.first)
        sentences.append(f"The earlier model is no reference for the gap: it {defect}.")
    elif change and not math.isnan(gap.value):
        estimate = format_estimate(gap, " points")
        interval = format_interval(change[EQUALIZED_ODDS], "+")
        sentences.append(f"The gap is now {estimate}. The 95% CI of the change is {interval}.")
    if not math.isnan(evaluation.last.estimates[BALANCED_ACCURACY].value):
        sentences.append(describe_accuracy(evaluation, len(verdict.evaluations)))
    sentences.append(describe_worst_cell(evaluation.last, "It"))
    if change and stats.classify_change(change[WORST_GROUP_ACCURACY]) is Direction.LOWER:
        sentences.append("That is significantly below the earlier model’s lowest recall.")
    return sentences + stats.list_class_limit_notes(evaluation.last)


def list_evaluation_warnings(evaluation: Evaluation, labels: Sequence[str], hint: str) -> list[str]:
    """Return the warnings about each model, which has one of the `labels`, and about the cells."""
    names = strip_bin_edges(evaluation.names)
    warnings = []
    for label, model in zip(labels, evaluation.models.values(), strict=True):
        warnings += stats.list_model_warnings(model, format_model_title(label), hint, names)
    return warnings + stats.list_cell_warnings(evaluation.last, evaluation.unit, names)


def describe_selection_rules(runs: Mapping[str, RunRecord]) -> str | None:
    """Return a note on the rule that selected each run's epoch, if the rules differ."""
    rules = {name: run.config["select"] for name, run in runs.items() if run.history}
    if len(set(rules.values())) < 2:
        return None
    listing = "; ".join(f"{name}: {rule}" for name, rule in rules.items())
    return f"Different rules selected the epochs ({listing}). --select sets one for all."
