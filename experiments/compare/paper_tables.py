"""The settings, the methods and the published values of the paper's four tables."""

from typing import NamedTuple

from ..reports.tables import ReportTable
from ..torchless import metrics

type Setting = tuple[str, str]  # The task and the protected attribute.
type PublishedValues = tuple[float, float, float, float]  # EO, ΔBA, BA and accuracy, in percent.

SMILING = ("Smiling", "High_Cheekbones")
MALE = ("Wavy_Hair", "Male")
LIPSTICK = ("Wavy_Hair", "Wearing_Lipstick")
ABLATION = "tadet --adversary-input {} --adversary {} --beta 0"

# A reduced preset changes these defaults. The paper's tables restore them, unless they are passed.
PAPER_SETTINGS = {"balance": "none", "queries": "raw"}
VARIANT_LABEL = "tadet, our variant"

# The published values in the settings SMILING, MALE and LIPSTICK.
TRANSFORMER_VALUES = [
    (15.89, 9.18, 87.00, 92.21),
    (19.76, 12.10, 72.79, 78.18),
    (19.72, 9.86, 74.33, 78.81),
]
CNN_VALUES = [
    (14.66, 2.69, 88.15, 93.06),
    (16.71, 8.08, 77.99, 82.20),
    (15.64, 6.41, 78.75, 82.20),
]
MMD_VALUES = [
    (14.83, 3.26, 87.65, 92.61),
    (20.86, 12.26, 72.90, 78.51),
    (17.88, 7.82, 76.00, 79.98),
]
DANN_VALUES = [
    (15.13, 3.58, 87.67, 92.72),
    (19.74, 9.36, 74.70, 79.65),
    (18.63, 7.67, 75.21, 79.31),
]
LAFTR_VALUES = [
    (16.13, 4.95, 87.42, 92.78),
    (19.03, 9.24, 74.75, 79.55),
    (18.17, 6.50, 76.11, 79.55),
]
INDEPENDENT_VALUES = [
    (13.12, 8.59, 86.61, 90.89),
    (14.99, 11.01, 69.71, 74.09),
    (13.29, 9.03, 70.61, 73.80),
]
TADET_VALUES = [
    (14.77, 2.42, 87.73, 92.68),
    (18.58, 8.63, 75.10, 79.73),
    (17.31, 7.08, 76.11, 79.91),
]


class PaperRow(NamedTuple):
    """A row of a table: its label, its --methods entry, and its values in each setting."""

    label: str
    method: str
    values: list[PublishedValues]


class PaperTable(NamedTuple):
    """A table's settings and rows. `has_variant` adds TADeT at a reduced preset's defaults."""

    settings: list[Setting]
    rows: list[PaperRow]
    has_variant: bool = False


MAIN_ROWS = [
    PaperRow("baseline", "baseline", TRANSFORMER_VALUES),
    PaperRow("mmd", "mmd", MMD_VALUES),
    PaperRow("dann", "dann", DANN_VALUES),
    PaperRow("laftr", "laftr", LAFTR_VALUES),
    PaperRow("domain-independent", "domain-independent", INDEPENDENT_VALUES),
    PaperRow("tadet", "tadet", TADET_VALUES),
]
ABLATION_ROWS = [
    PaperRow("1 baseline", "baseline", TRANSFORMER_VALUES[:1]),
    PaperRow("2 features, global", "dann", DANN_VALUES[:1]),
    PaperRow(
        "3 features, by class", "dann --adversary class-specific", [(14.64, 3.46, 88.01, 92.90)]
    ),
    PaperRow(
        "4 queries, global", ABLATION.format("queries", "global"), [(15.35, 3.54, 87.71, 92.84)]
    ),
    PaperRow(
        "5 queries, by class",
        ABLATION.format("queries", "class-specific"),
        [(14.93, 3.89, 87.59, 92.57)],
    ),
    PaperRow(
        "6 class query, global",
        ABLATION.format("class-query", "global"),
        [(16.17, 2.24, 87.24, 92.67)],
    ),
    PaperRow(
        "7 class query, by class",
        ABLATION.format("class-query", "class-specific"),
        [(14.34, 2.98, 87.90, 92.69)],
    ),
    PaperRow(
        "8 row 7 + global query loss", "tadet --query-loss global", [(15.10, 2.40, 87.48, 92.55)]
    ),
    PaperRow("9 TADeT", "tadet", TADET_VALUES[:1]),
]
ARCHITECTURE_ROWS = [
    PaperRow("CNN", "baseline --arch cnn", CNN_VALUES),
    PaperRow("Transformer", "baseline", TRANSFORMER_VALUES),
]
CNN_ROWS = [
    PaperRow("CNN", "baseline --arch cnn", [CNN_VALUES[1], CNN_VALUES[0]]),
    PaperRow("DANN", "dann --arch cnn", [(14.75, 7.39, 77.36, 81.12), (15.04, 1.85, 87.97, 93.03)]),
    PaperRow(
        "DANN, class-specific",
        "dann --arch cnn --adversary class-specific",
        [(14.57, 7.06, 77.21, 80.89), (14.51, 3.37, 88.40, 93.24)],
    ),
]
PAPER_TABLES = {
    1: PaperTable([SMILING, MALE, LIPSTICK], MAIN_ROWS, has_variant=True),
    2: PaperTable([SMILING], ABLATION_ROWS),
    3: PaperTable([SMILING, MALE, LIPSTICK], ARCHITECTURE_ROWS),
    4: PaperTable([MALE, SMILING], CNN_ROWS),
}


def format_published_values(number: int) -> str:
    """Return the paper's table `number` as text."""
    table = PAPER_TABLES[number]
    rows = []
    for index, setting in enumerate(table.settings):
        for row in table.rows:
            values = [f"{value:.2f}" for value in row.values[index]]
            rows.append([f"{' / '.join(setting)}: {row.label}", *values])
    text = ReportTable(["Method", *metrics.HEADINGS.values()], rows).to_text()
    return f"The paper's Table {number}, from its own model on all of CelebA\n{text}"
