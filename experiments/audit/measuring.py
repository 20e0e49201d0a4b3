"""`Audit`, the result of an audit, and the evaluation that produces it."""

import html
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import stats
from ..console import format_truncated_list
from ..filesystem import format_json
from ..output_files import RATE_PLOT, RATE_TABLE, Output, check_outputs
from ..reports import audit_report, html_report, outputs, rates
from ..reports.audit_report import AuditProvenance
from ..reports.context import ModelSource
from ..tabular.encoding import EncodedColumn
from ..tabular.expressions import check_groups_mix_classes
from ..tabular.grouping import has_repeats
from ..tabular.sample_table import SampleTable
from ..tabular.values import MISSING, parse_value
from ..torchless import metrics
from ..verdicts import Budget, Evaluation, Verdict, evaluate_constraints
from .scores import ModelOutputs, find_score_defect

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TaskData(NamedTuple):
    """The samples of one task, and the outputs of each model on them."""

    samples: SampleTable
    models: Sequence[ModelOutputs]


class Audit:
    """The result of `tadet.audit`. Print it, or leave it as the value of a notebook cell.

    Attributes:
        met: Whether every budget is met for every task and attribute, or None with no budget.
    """

    def __init__(self, verdict: Verdict, provenance: AuditProvenance) -> None:
        self.verdict = verdict
        self.provenance = provenance
        self.met = verdict.met

    def __bool__(self) -> bool:
        """Return False if a budget is not met, so that `assert tadet.audit(...)` fails."""
        return self.met is not False

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, verbose: bool = False) -> str:
        """Return what `tadet audit` prints.

        Args:
            verbose: Add the definitions, the leakage table, and every rate of several tasks.
        """
        return audit_report.format_audit(self.verdict, self.provenance, verbose)

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its style from the notebook."""
        style = "width: 100%; height: 45em; border: 0"
        page = html.escape(self.to_html())
        return f'<iframe title="Fairness audit" style="{style}" srcdoc="{page}"></iframe>'

    def to_dict(self) -> dict[str, Any]:
        """Return what --json writes.

        Returns:
            The results for the first task and attribute, with those for any others under `others`.
        """
        record = audit_report.serialize_audit(self.verdict, self.provenance)
        return json.loads(format_json(record))

    def to_frame(self, every_rate: bool = False) -> Any:
        """Return the recall of each class, by group and overall, as a pandas DataFrame.

        Args:
            every_rate: Return the table of all rates that --table writes instead.
        """
        import pandas  # type: ignore[import-untyped]

        if every_rate:
            return pandas.DataFrame(rates.build_rate_records(self.verdict.evaluations))
        return pandas.DataFrame(audit_report.build_recall_records(self.verdict))

    def to_html(self) -> str:
        """Return the page that --html writes."""
        context = audit_report.build_audit_context(self.verdict, self.provenance)
        return html_report.render_report(context)

    def write_table(self, path: Path | str) -> None:
        """Write each group's rates, as --table does.

        Args:
            path: The output file, which ends in .csv or .tex.

        Raises:
            ValueError: `path` is an existing file other than an earlier table of rates.
        """
        check_outputs([Output("write_table", Path(path), RATE_TABLE)])
        outputs.write_rate_table(self.verdict, Path(path))

    def plot(self, kind: str = "forest") -> Figure:
        """Return a plot by group as a matplotlib Figure, which can be edited and saved.

        Args:
            kind: "forest", "roc", "calibration" or "confusion".

        Raises:
            ValueError: `kind` is unknown, or needs scores or probabilities that the audit lacks.
        """
        return outputs.plot_verdict(self.verdict, kind)

    def write_figure(self, path: Path | str, kind: str = "forest") -> None:
        """Write a plot by group, as --figure does.

        Args:
            path: The output file, which ends in .svg, .png or .pdf.
            kind: The plot, as in `plot`.

        Raises:
            ValueError: As in `plot`, or `path` is an existing file other than an earlier plot.
        """
        check_outputs([Output("write_figure", Path(path), RATE_PLOT)])
        outputs.write_figure(self.verdict, Path(path), kind)


def _drop_invalid_scores(
    model: ModelOutputs, samples: SampleTable, source: ModelSource
) -> tuple[ModelOutputs, list[str]]:
    """Return `model` without any scores that are not class scores, and notes on those."""
    if model.scores is None:
        error = model.score_error
        return model, [audit_report.describe_score_error(error)] if error else []
    prediction = np.where(samples.target.codes >= 0, model.prediction, MISSING)
    groupings = [attribute.codes for attribute in samples.attributes]
    defect = find_score_defect(prediction, model.scores, len(samples.target.categories), groupings)
    if defect is None:
        return model, []
    note = audit_report.describe_score_defect(defect, model.scores.origin, source)
    return ModelOutputs(model.prediction), [note]


def _find_reference_groups(
    attributes: Sequence[EncodedColumn], references: Sequence[str]
) -> dict[str, int]:
    """Return the reference group of each attribute that a GROUP or ATTRIBUTE=GROUP names."""
    groups = [(a.name, g, group) for a in attributes for g, group in enumerate(a.categories)]
    indices: dict[str, int] = {}
    for text in references:
        name = next((a.name for a in attributes if text.startswith(f"{a.name}=")), None)
        value = text.removeprefix(f"{name}=")
        candidates = [group for group in groups if name in (None, group[0])]
        matches = [group for group in groups if group[2] == text]
        for normalize in (str, parse_value):  # An exact match has priority over M for m, 1 for yes.
            matches = matches or [c for c in candidates if normalize(c[2]) == normalize(value)]
        if len(matches) != 1:
            choices = format_truncated_list([f"{a}={g}" for a, _, g in matches or groups], limit=20)
            problem = "is ambiguous" if matches else "is not a group"
            raise ValueError(f"The reference {text!r} {problem}. Pass one of: {choices}.")
        name, index, _ = matches[0]
        if indices.setdefault(name, index) != index:
            raise ValueError(f"{name} has two reference groups. Pass one for each attribute.")
    return indices


def _evaluate_attribute(
    task: TaskData, attribute: EncodedColumn, provenance: AuditProvenance, **options: Any
) -> Evaluation:
    """Evaluate one model, or compare two, on the labeled samples. `options` go to `Evaluation`."""
    samples, models = task
    target = samples.target
    is_labeled = target.codes >= 0
    is_used = is_labeled if samples.weights is None else is_labeled & (samples.weights > 0)
    if not (is_used & (attribute.codes >= 0)).any():
        raise ValueError(f"No row has both a known {target.name} and a known {attribute.name}.")
    check_groups_mix_classes(target, attribute)
    person_ids = samples.person_ids if has_repeats(samples.person_ids) else None
    weights = None
    if samples.weights is not None and np.ptp(samples.weights[is_used]):  # Equal ones do nothing.
        weights = samples.weights / samples.weights[is_used].mean()
    titles = ["model"] if len(models) == 1 else ["first", "second"]
    predictions = {}
    scales: dict[str, stats.ScoreScale] = {}
    for title, model in zip(titles, models, strict=True):
        p = metrics.Predictions(target.codes, attribute.codes, model.prediction, model.score)
        predictions[title] = stats.select_rows(
            p._replace(person=person_ids, weight=weights), is_used
        )
        scales[title] = model.scores.scale if model.scores else "unknown"
    sources = zip(titles, provenance.sources, strict=True)
    evaluation = Evaluation(
        metrics.Names(target.name, attribute.name, target.categories, attribute.categories),
        predictions,
        positive_index=target.positive_index,
        unit=provenance.unit,
        diverged=[title for title, source in sources if source.divergence],
        scales=scales,
        **options,
    )
    counts = samples.excluded_counts | {"an unknown class": int((~is_labeled).sum())}
    if samples.weights is not None:
        counts["a weight of 0"] = int((is_labeled & ~is_used).sum())
    provenance.excluded_counts[evaluation] = counts | {
        audit_report.UNKNOWN_GROUP: int((is_used & (attribute.codes < 0)).sum()),
        "no prediction": int(evaluation.missing_prediction_counts.sum()),
    }
    return evaluation


def run_audit(
    tasks: Sequence[TaskData],
    provenance: AuditProvenance,
    budget: Budget,
    references: Sequence[str] = (),
) -> Audit:
    """Evaluate one or two models on each of the `tasks` by each attribute, and check `budget`."""
    provenance.person_column = tasks[0].samples.person_column
    evaluations = []
    for samples, models in tasks:
        name = samples.target.name
        if name in provenance.thresholds:
            raise ValueError(f"The task {name} is given twice. Pass each task once.")
        provenance.thresholds[name] = [model.threshold for model in models]
        valid_models = []
        for model, source in zip(models, provenance.sources, strict=True):
            valid_model, notes = _drop_invalid_scores(model, samples, source)
            valid_models.append(valid_model)
            provenance.score_notes += notes
        scores = valid_models[-1].scores
        provenance.score_origins[name] = scores.origin if scores else ""
        reference_indices = _find_reference_groups(samples.attributes, references)
        for attribute in samples.attributes:
            evaluation = _evaluate_attribute(
                TaskData(samples, valid_models),
                attribute,
                provenance,
                reference_index=reference_indices.get(attribute.name),
                is_multitask=len(tasks) > 1,
            )
            evaluations.append(evaluation)
    return Audit(evaluate_constraints(evaluations, budget), provenance)
