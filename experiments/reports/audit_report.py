"""Render the verdict of an audit as terminal text, as JSON, and as the context of a page."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from .. import console, stats
from ..verdicts import Evaluation, Verdict
from . import rates, sentences, text
from .context import ModelSource, ReportContext, ReportKind

SPLIT_CAVEAT = (
    "An audit reads only predictions, so it cannot tell how the data were split. If the model was "
    "trained on these {unit}, or on others of the same people, the metrics are optimistic."
)
UNKNOWN_GROUP = "an unknown group"
RECALL_COLUMNS = ["protected", "group", "class", "rows", "people", "recall", "low", "high", "kind"]


class ScoreDefect(Enum):
    """Why numbers are not used as class scores. Each value completes the subject "they"."""

    MISSING_CLASS = "omit a class"
    NOT_FINITE = "are missing or infinite in some rows"
    HARD_DECISIONS = "are hard decisions"
    INCONSISTENT = "do not reproduce the predictions, and may be a confidence or of another class"


class JoinSummary(NamedTuple):
    """The join of `table` to `main_table`. `key_names` has the key of each, or none by position."""

    table: str
    main_table: str
    key_names: list[str]
    match_count: int
    unmatched_count: int
    main_unmatched_count: int


@dataclass(kw_only=True)
class AuditProvenance:
    """Where the samples and model outputs of an audit come from. No field names a person."""

    data_name: str
    sources: list[ModelSource] = field(default_factory=list)  # One for each model.
    unit: str = "rows"
    files: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    joins: list[JoinSummary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    score_notes: list[str] = field(default_factory=list)
    score_origins: dict[str, str] = field(default_factory=dict)  # The last model's, by task.
    thresholds: dict[str, list[float | None]] = field(
        default_factory=dict
    )  # Each model's, by task.
    excluded_counts: dict[Evaluation, dict[str, int]] = field(default_factory=dict)  # By reason.
    person_column: str = ""
    weight_column: str = ""
    warnings: list[str] = field(default_factory=list)
    is_synthetic: bool = False
    infers_group: bool = False


# ---- Sentences ----
def describe_join(join: JoinSummary) -> str:
    """Return a note on the key of `join`, and on its unmatched rows."""
    table, main_table = join.table, join.main_table
    if not join.key_names:
        return f"{table} and {main_table} are paired by position."
    key, main_key = join.key_names
    note = f"Joined {join.match_count:,} rows: {key} of {table} to {main_key} of {main_table}."
    if join.unmatched_count or join.main_unmatched_count:
        note += f" Unmatched rows: {join.unmatched_count:,} of {table},"
        note += f" and {join.main_unmatched_count:,} of {main_table}."
    return note


def describe_score_error(message: str) -> str:
    """Return a note on scores that were not requested, and could not be read."""
    return f"No metric uses the scores, which were not requested. {message}"


def describe_score_defect(defect: ScoreDefect, origin: str, source: ModelSource) -> str:
    """Return a note on why the numbers in the columns `origin` of `source` are not used."""
    return f"No metric uses the numbers in {origin} of {source.location}: they {defect.value}."


def _serialize_threshold(threshold: float | None) -> dict[str, Any] | None:
    """Return a `threshold` with the record of its selection, if it has one."""
    if threshold is None:
        return None
    return {"value": float(threshold), **getattr(threshold, "selection", {})}


def _describe_threshold(subject: str, record: dict[str, Any]) -> str:
    """Return the sentences on a selected threshold, from `_serialize_threshold`."""
    goal = "the largest Youden index"
    if record["target"]:
        goal = f"a {record['rule']} of at least {100 * record['target']:g}"
    rates = [console.format_percent(record[name]) for name in ("sensitivity", "specificity")]
    return (
        f"The threshold for {subject} is {record['value']}, selected for {goal}. On its "
        f"{record['rows']:,} validation rows ({record['positives']:,} positive), the sensitivity "
        f"is {rates[0]} and the specificity {rates[1]}."
    )


def _list_method_notes(provenance: AuditProvenance) -> list[str]:
    """Return the notes on how the tables were read, the selected thresholds and the weights."""
    notes = list(provenance.notes)
    for task, thresholds in provenance.thresholds.items():
        for source, record in zip(
            provenance.sources, map(_serialize_threshold, thresholds), strict=True
        ):
            subject = task if len(thresholds) == 1 else f"{task} in {source.location}"
            if record and "rule" in record:
                notes.append(_describe_threshold(subject, record))
    if provenance.weight_column:
        notes.append(f"Every metric is weighted by {provenance.weight_column}. Counts are not.")
    return notes


def _describe_rows(evaluation: Evaluation, provenance: AuditProvenance) -> list[str]:
    """Return sentences on the evaluated and the excluded rows of `evaluation`."""
    model = evaluation.last
    size = f"{len(model.predictions.y):,} {evaluation.unit}"
    if model.person_count is not None:
        size += f" of {model.person_count:,} people (by {provenance.person_column})"
    notes = [f"{evaluation.names.task} by {evaluation.names.protected}, on {size}."]
    counts = dict(provenance.excluded_counts[evaluation])
    del counts[UNKNOWN_GROUP]  # These are excluded only from the gaps, and have their own note.
    reasons = [f"{count:,} with {reason}" for reason, count in counts.items() if count]
    if reasons:
        notes.append(f"Rows left out: {'; '.join(reasons)}.")
    return notes


# ---- Terminal text ----
def _list_rate_notes(evaluation: Evaluation, provenance: AuditProvenance) -> list[str]:
    """Return the notes on the rate tables of `evaluation`."""
    notes = []
    if len(evaluation.models) > 1:
        notes.append(f"These rates are the {list(evaluation.models)[-1]} model's.")
    if evaluation.last.scale == "probability":
        origin = provenance.score_origins[evaluation.names.task]
        notes.append(f"The scores in {origin} are read as probabilities.")
    return notes


def _format_tasks(verdict: Verdict, provenance: AuditProvenance) -> list[str]:
    """Return one table of rates for all tasks, and each task's rows and warnings."""
    notes = ["Rates are in percent, with 95% intervals. --verbose shows every rate and metric."]
    if len(provenance.sources) > 1:
        notes.append("These rates are the second model's.")
    for evaluation in verdict.evaluations:
        notes.append(" ".join(_describe_rows(evaluation, provenance)))
        warnings = stats.list_warnings(evaluation.last, evaluation.unit, hint="")
        notes += [f"Warning: {warning}" for warning in warnings]
    return [text.format_task_table(verdict), console.wrap_sentences(notes)]


def format_audit(verdict: Verdict, provenance: AuditProvenance, verbose: bool) -> str:
    """Return the text that `tadet audit` prints: the verdict, the rates, and then the rest."""
    blocks = [text.format_verdict(verdict)]
    is_summary = len(verdict.tasks) > 1 and not verbose
    if is_summary:
        blocks += _format_tasks(verdict, provenance)
    count = len(verdict.evaluations)
    for index, evaluation in enumerate([] if is_summary else verdict.evaluations):
        blocks.append(console.wrap_sentences(_describe_rows(evaluation, provenance)))
        if tables := text.format_rate_tables(evaluation, verdict.budget):
            blocks += [*tables, console.wrap_sentences(_list_rate_notes(evaluation, provenance))]
        blocks.append(
            text.format_metrics(evaluation, verbose and index == 0, attribute_count=count)
        )
        blocks.append(text.format_leakage(evaluation) if verbose else "")
    models = zip(verdict.evaluations[0].models, provenance.sources, strict=True)
    locations = [f"{title}: {source.location}" for title, source in models]
    notes = [*locations, *_list_method_notes(provenance), *provenance.score_notes]
    blocks.append(console.wrap_sentences(notes))
    return "\n\n".join(filter(None, blocks))


# ---- JSON and data frames ----
def _serialize_evidence(
    evaluation: Evaluation, model: stats.ModelEvaluation, threshold: float | None
) -> dict[str, Any]:
    """Return the intervals, rates and warnings of one model."""
    return {
        "intervals": model.estimates,
        "recall_intervals": model.recall_estimates,
        "rates": [block.to_dict() for block in rates.list_class_rates(evaluation, model)],
        "noise_floor": model.noise_floor,
        "warnings": stats.list_warnings(model, evaluation.unit, hint=""),
        "score_scale": model.scale,
        "threshold": _serialize_threshold(threshold),
        "leakage": text.measure_amplification(model),
    }


def _serialize_join(join: JoinSummary) -> dict[str, Any]:
    """Return one element of the JSON's `joins`."""
    return {
        "tables": [join.table, join.main_table],
        "by": join.key_names,
        "joined": join.match_count,
        "unmatched": [join.unmatched_count, join.main_unmatched_count],
    }


def serialize_audit(verdict: Verdict, provenance: AuditProvenance) -> dict[str, Any]:
    """Return the content of --json: the first evaluation at the top level, the rest in `others`."""
    verdict_record = sentences.serialize_verdict(verdict)
    records = []
    for index, evaluation in enumerate(verdict.evaluations):
        models = evaluation.models.values()
        pairs = zip(models, provenance.thresholds[evaluation.names.task], strict=True)
        reference = evaluation.reference_index
        record = {
            "task": evaluation.names.task,
            "protected": evaluation.names.protected,
            "classes": evaluation.names.classes,
            "groups": evaluation.names.groups,
            "reference": None if reference is None else evaluation.names.groups[reference],
            "files": provenance.files,
            "left_out": provenance.excluded_counts[evaluation],
            "people": evaluation.last.person_count,
            "models": [model.summary for model in models],
            "evidence": [_serialize_evidence(evaluation, *pair) for pair in pairs],
            "change": evaluation.change,
            "budgets": verdict_record["attributes"][index]["budgets"],
        }
        records.append(record)
    return records[0] | {
        "others": records[1:],
        "joins": [_serialize_join(join) for join in provenance.joins],
        "weight": provenance.weight_column or None,
        "notes": [*_list_method_notes(provenance), *provenance.score_notes],
        "definitions": stats.DEFINITIONS,
        "verdict": verdict_record,
    }


def _list_recall_records(model: stats.ModelEvaluation, kind: rates.RowKind) -> list[dict[str, Any]]:
    """Return the names, the counts and the recall of each cell of `model`, group by group."""
    names = model.names
    recall = stats.RATES["recall"]
    estimates = [model.get_rates(recall, k).estimate_groups() for k in range(len(names.classes))]
    rows = []
    for g, k in np.ndindex(len(names.groups), len(names.classes)):
        labels = [names.protected, names.groups[g], names.classes[k]]
        rows.append(
            [*labels, model.sizes[k, g], model.person_counts[k, g], *estimates[k][g], kind.value]
        )
    return [dict(zip(RECALL_COLUMNS, row, strict=True)) for row in rows]


def build_recall_records(verdict: Verdict) -> list[dict[str, Any]]:
    """Return a record for each attribute, model, group and class, and for each class overall."""
    records = []
    for evaluation in verdict.evaluations:
        task = {"task": evaluation.names.task} if evaluation.is_multitask else {}
        for title, model in evaluation.models.items():
            cells = _list_recall_records(model, rates.RowKind.GROUP)
            cells += _list_recall_records(model.overall, rates.RowKind.OVERALL)
            records += [{**task, "model": title, **cell} for cell in cells]
    return records


# ---- HTML ----
def build_audit_context(verdict: Verdict, provenance: AuditProvenance) -> ReportContext:
    """Return the context from which the page of --html is rendered."""
    notes = [SPLIT_CAVEAT.format(unit=provenance.unit), *_list_method_notes(provenance)]
    for evaluation in verdict.evaluations:
        notes.append(" ".join(_describe_rows(evaluation, provenance)))
        notes += stats.list_unknown_group_notes(evaluation.last, evaluation.unit)
    return ReportContext(
        kind=ReportKind.AUDIT,
        verdict=verdict,
        sources=provenance.sources,
        data_name=provenance.data_name,
        commands=provenance.commands,
        is_synthetic=provenance.is_synthetic,
        infers_group=provenance.infers_group,
        warnings=list(dict.fromkeys(provenance.warnings)),
        data_notes=notes,
    )
