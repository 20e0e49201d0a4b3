"""Reads the batches `(inputs, y, a)` or `(inputs, y, a, person)` of a user's loader."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..console import format_truncated_list, track_progress
from ..tabular import array_likes
from ..tabular.encoding import get_observed_values
from .forward_pass import unwrap_model

BATCH_FORMAT = "(inputs, y, a) or (inputs, y, a, person)"
UNKNOWN_GROUP = -1


@dataclass
class LoaderLabels:
    """The labels of a loader's rows, as Python values, in the order in which it yielded them.

    Attributes:
        y: The class of each row.
        groups: For each protected attribute, the group of each row, or None if it is unknown.
        person: The person of each row, or None if the batches have none.
    """

    y: list[Any] = field(default_factory=list)
    groups: dict[str, list[Any]] = field(default_factory=dict)
    person: list[Any] | None = None

    def read_batches(self, loader: Iterable[Any]) -> Iterator[tuple[Any, int]]:
        """Yield the inputs and the row count of each batch, and record its labels.

        There is one pass, so `loader` may shuffle, or be a generator.

        Raises:
            ValueError: If `loader` is empty, or a batch has the wrong form.
        """
        if not isinstance(loader, Iterable):
            type_name = type(loader).__name__
            raise ValueError(f"loader must be an iterable of batches, not a {type_name}.")
        batches = track_progress(loader, "Running the model", unit="batch", show_by_default=True)
        for index, batch in enumerate(batches):
            try:
                row_count = self._append_batch(batch)
            except ValueError as error:
                raise ValueError(f"Batch {index} of loader is invalid: {error}") from None
            yield batch[0], row_count
        if not self.y:
            raise ValueError(
                "loader yielded no batches. If it is an iterator, it may be exhausted."
            )
        self.groups = {name: _mark_unknown_groups(values) for name, values in self.groups.items()}

    def select_rows(self, indices: Sequence[int]) -> LoaderLabels:
        """Return the labels of the rows at `indices`."""
        return LoaderLabels(
            y=[self.y[index] for index in indices],
            groups={name: [a[index] for index in indices] for name, a in self.groups.items()},
            person=None if self.person is None else [self.person[index] for index in indices],
        )

    def _append_batch(self, batch: Any) -> int:
        """Record the labels of `batch`, and return its number of rows."""
        if not isinstance(batch, tuple | list):
            raise ValueError(f"it is a {type(batch).__name__}, but must be {BATCH_FORMAT}.")
        if len(batch) not in (3, 4):
            raise ValueError(f"it has {len(batch)} elements, but must be {BATCH_FORMAT}.")
        _, y_column, a_columns, *person_columns = batch
        _, y = array_likes.to_single_column("y", y_column, "y")
        if isinstance(a_columns, tuple | list) and any(map(_is_column, a_columns)):
            # The default collate function transposes tuples, and another may not.
            raise ValueError("a is a nested list. Pass several protected attributes as a dict.")
        groups = array_likes.to_named_columns("a", a_columns, "group")
        has_same_fields = groups.keys() == self.groups.keys()
        if self.y and not (has_same_fields and bool(person_columns) == bool(self.person)):
            raise ValueError("its protected attributes or its length differ from those of batch 0.")
        for name, values in groups.items():
            array_likes.check_length("a", values, "y", len(y))
            self.groups.setdefault(name, []).extend(values)
        if person_columns:
            _, person = array_likes.to_single_column("person", person_columns[0], "person")
            array_likes.check_length("person", person, "y", len(y))
            self.person = self.person or []
            self.person += person
        self.y += y
        return len(y)


def _is_column(value: Any) -> bool:
    """Return whether `value` has several elements, unlike one row's group."""
    return isinstance(value, tuple | list) or (isinstance(value, Tensor) and value.ndim > 0)


def _mark_unknown_groups(values: list[Any]) -> list[Any]:
    """Replace −1 with None, unless the groups are coded as −1 and 1."""
    if set(get_observed_values(values)) == {-1, 1}:
        return values
    return [None if _is_unknown_group(value) else value for value in values]


def _is_unknown_group(value: Any) -> bool:
    """Return whether `value` is missing or −1."""
    return array_likes.is_missing(value) or value == UNKNOWN_GROUP


def find_classes(model: nn.Module, logit_count: int, y: list[Any], classes: Any) -> list[Any]:
    """Return the value of `y` that each class index of `model` stands for.

    Args:
        model: The model, whose label names are used if `y` has strings and `classes` is None.
        logit_count: The model's number of outputs. One output stands for two classes.
        y: The labels.
        classes: The user's list of those values, or None.

    Raises:
        ValueError: If a label is not one of the model's classes.
    """
    class_count = max(logit_count, 2)
    observed = get_observed_values(y)
    if classes is not None:
        values = array_likes.to_list("classes", classes)
        if not len(set(values)) == len(values) == class_count:
            raise ValueError(
                f"classes has {len(set(values))} distinct values in {len(values)} entries, but "
                f"the model has {class_count} classes."
            )
    else:
        names = _get_label_names(unwrap_model(model))
        has_names = len(set(names)) == class_count and any(isinstance(v, str) for v in observed)
        values = names if has_names else list(range(class_count))
    unexpected = [value for value in observed if value not in values]
    if unexpected:
        raise ValueError(
            f"y contains {format_truncated_list(list(map(repr, unexpected)))}, but the model's "
            f"classes are {format_truncated_list(list(map(repr, values)))}. "
            "Pass classes=[...], with the value of y for each class in the order of the logits."
        )
    return values


def _get_label_names(model: nn.Module) -> list[Any]:
    """Return the class names that a transformers, timm or TADeT model stores, or []."""
    names = (
        getattr(getattr(model, "config", None), "id2label", None)
        or (getattr(model, "pretrained_cfg", None) or {}).get("label_names")
        or getattr(model, "class_names", None)
        or []
    )
    if isinstance(names, Mapping):
        return [names[key] for key in sorted(names, key=int)]
    return list(names)
