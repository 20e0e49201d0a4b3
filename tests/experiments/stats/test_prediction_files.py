"""Reading and pairing CSV files of predictions."""

import pytest

import metrics
from experiments import stats

VALID_CSV = "file,y,a,score,prediction\np,0,0,-1.5,0\nq,0,1,0.5,1\nr,1,0,2.5,1\ns,1,1,1.5,1\n"


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file, and reads its predictions."""

    def read(content, **options):
        path = tmp_path / "predictions.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return stats.read_predictions(path, **options)

    return read


def list_labels(p):
    return [p.y.tolist(), p.a.tolist(), p.prediction.tolist()]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        "My model;;\n\n" + VALID_CSV.replace(",", ";").replace(".", ",") + ";;;;\n",
        VALID_CSV.replace(",", "\t").replace("y\ta", "Y_true\tGroup"),
        VALID_CSV.replace(",0\n", ",FALSE\n").replace(",1\n", ",1.0\n"),
    ],
)
def test_spreadsheet_dialects_give_the_same_predictions(read_content, content):
    p = read_content(content)
    assert list_labels(p) == [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1]]
    assert p.score.tolist() == [-1.5, 0.5, 2.5, 1.5] and p.files == list("pqrs")


def test_two_files_are_aligned_by_file_name(read_content):
    reference = read_content(VALID_CSV)
    content = "file,y,a,prediction\ns,1,1,1\nr,1,0,1\n./q,0,1,0\np,0,0,0\n"
    aligned = stats.align_predictions(read_content(content), reference)
    assert aligned.prediction.tolist() == [0, 0, 1, 1]
    for replacement, message in [("t,1", "same images"), ("r,0", "y or a")]:
        with pytest.raises(ValueError, match=message):
            stats.align_predictions(read_content(content.replace("r,1", replacement)), reference)


def test_scores_without_predictions_need_a_threshold(read_content):
    content = "y,a,score\n0,0,0.1\n0,1,0.4\n1,0,0.6\n1,1,0.9\n"
    assert read_content(content, threshold=0.5).prediction.tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="threshold"):
        read_content(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.replace("2.5,1", "2.5,0.7"), "line 4.*prediction.*'0.7'"),
        (VALID_CSV.replace("0.5", "nan"), "line 3.*score"),
        (VALID_CSV.replace(",1.5,1", ""), "line 5"),
        (VALID_CSV.replace("p,0", "p,-1").replace("q,0", "q,-1"), "line 2.*'-1'"),
        (VALID_CSV.replace("score", "label"), "two columns"),
        (VALID_CSV.encode("utf-16"), "UTF-8"),
        ("", "header"),
    ],
)
def test_error_names_the_invalid_line_or_column(read_content, content, message):
    with pytest.raises(ValueError, match=message):
        read_content(content)


def test_file_with_many_classes_is_rejected_wherever_it_is_truncated(read_content):
    header = ",".join(["file,y,a", *(f"score_{k}" for k in range(12)), "prediction"])
    scores = ",".join(map(str, range(12)))
    content = f"{header}\np,2,1,{scores},0\nq,11,0,{scores},11\n"
    p = read_content(content)
    assert list_labels(p) == [[2, 11], [1, 0], [0, 11]]
    assert p.score.tolist() == [list(range(12))] * 2
    for removed_count in range(1, 30):
        with pytest.raises(ValueError, match=r"truncated|line 3"):
            read_content(content[:-removed_count])


@pytest.mark.parametrize(
    ("row", "column"), [("4,4,5", "y"), ("1,3,1", "a"), ("2,2,3", "prediction")]
)
def test_labels_that_skip_a_number_are_rejected(read_content, row, column):
    with pytest.raises(ValueError, match=rf"line 10: column '?{column}\b"):
        read_content("y,a,prediction\n" + "0,0,0\n0,1,1\n1,0,1\n1,1,1\n" * 2 + row)


def test_names_set_the_number_of_classes_and_groups(read_content):
    content = "y,a,prediction\n0,3,1\n2,0,2\n"
    p = read_content(content, names=metrics.Names("dx", "site", "abc", "wxyz"))
    assert list_labels(p) == [[0, 2], [3, 0], [1, 2]]
    with pytest.raises(ValueError, match=r"line 2.*'3'"):
        read_content(content, names=metrics.Names("dx", "site", "abc", "xyz"))


def test_person_ids_are_factorized_and_each_blank_is_a_distinct_person(read_content):
    content = "y,a,prediction,patient_id\n0,0,0,MRN-7\n0,1,1,\n1,0,1,MRN-7\n1,1,1,\n"
    assert read_content(content).person.tolist() == [0, 1, 0, 2]
