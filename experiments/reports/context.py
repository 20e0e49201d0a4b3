"""The input of the HTML report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from ..run_storage import Record
from ..verdicts import Verdict


class ReportKind(StrEnum):
    """What a report evaluates. `output_files` reads it from the page's metadata."""

    AUDIT = auto()
    RUN = auto()


class ModelSource(NamedTuple):
    """A model's method or file name, where its predictions are, and any divergence message."""

    name: str
    location: str
    divergence: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReportContext:
    """A verdict and its provenance.

    Attributes:
        kind: Whether the models are runs, or tables of predictions.
        verdict: The verdict on the last model.
        sources: One for each model of every evaluation. The first is the reference.
        data_name: The name of the dataset.
        commands: The commands that produced the predictions, after `redact_command`.
        is_synthetic: Whether the dataset is synthetic.
        infers_group: Whether the last model infers the group in order to correct for it.
        comparison_note: A sentence on what the reference model is.
        command_note: A sentence on the origin of `commands`.
        training_hint: The flags that help a model that almost never predicts a class.
        warnings: Warnings from reading the data. The page omits their examples.
        data_notes: Paragraphs on the split and the excluded rows.
        split_counts: The cell sizes (classes, groups) of each split.
        frontier: The candidates of `tadet debias`, as its results.json stores them.
    """

    kind: ReportKind
    verdict: Verdict
    sources: Sequence[ModelSource]
    data_name: str
    commands: Sequence[str]
    is_synthetic: bool = False
    infers_group: bool = False
    comparison_note: str = ""
    command_note: str = ""
    training_hint: str = ""
    warnings: Sequence[str] = ()
    data_notes: Sequence[str] = ()
    split_counts: Mapping[str, list[list[int]]] = field(default_factory=dict)
    frontier: Record | None = None

    @property
    def has_groups(self) -> bool:
        """Whether any row has a known group for any attribute."""
        return any(evaluation.has_groups for evaluation in self.verdict.evaluations)

    @property
    def unit(self) -> str:
        """The plural noun for the samples, such as "images"."""
        return self.verdict.evaluations[0].unit

    @property
    def model_labels(self) -> list[str]:
        """The short name of each model on the page."""
        if len(self.sources) == 1:
            return ["Model"]
        if len(self.sources) == 2:
            return ["Before", "After"]
        return ["Before", *(f"After {number}" for number in range(1, len(self.sources)))]
