"""Small tables for the audit tests, and helpers that transform them."""

# Melanoma is detected in 2 of 2 women and 1 of 2 men, and nv in 1 of 2 women and 2 of 2 men.
SKIN_CSV = """file,dx,sex,age,guess,risk
a.jpg,mel,female,70,mel,0.9
b.jpg,mel,female,30,mel,0.8
c.jpg,mel,male,70,mel,0.7
d.jpg,mel,male,30,nv,0.2
e.jpg,nv,female,70,mel,0.6
f.jpg,nv,female,30,nv,0.1
g.jpg,nv,male,70,nv,0.3
h.jpg,nv,male,30,nv,0.4
"""
SKIN_RECALL = [[1, 0.5], [0.5, 1]]
BCC_ROWS = "i.jpg,bcc,female,70,nv,0.1\nj.jpg,bcc,male,30,mel,0.9\n"
SKIN_FLAGS = "--task dx --protected sex --prediction guess"
MELANOMA_FLAGS = "--task dx=mel --protected sex"
RUN_CSV = """file,y,a,score,prediction
p.jpg,0,0,-1.5,0
q.jpg,0,1,0.5,1
r.jpg,1,0,2.5,1
s.jpg,1,1,1.5,1
"""


def format_csv(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [[header], *rows])


def reverse_rows(text):
    header, *rows = text.splitlines(keepends=True)
    return "".join([header, *reversed(rows)])


def select_columns(text, columns):
    """Return the comma-separated `columns` of the CSV `text`. `new=old` renames a column."""
    header, *rows = (line.split(",") for line in text.splitlines())
    indices = [header.index(column.rpartition("=")[2]) for column in columns.split(",")]
    names = ",".join(column.partition("=")[0] for column in columns.split(","))
    return format_csv(names, ([row[index] for index in indices] for row in rows))


def append_column(text, name, values):
    lines = zip(text.splitlines(), [name, *values], strict=True)
    return "".join(f"{line},{value}\n" for line, value in lines)


def make_cell_rows(correct_counts, cell_size):
    """Return (y, a, prediction) rows for the cells (0, 0), (0, 1), (1, 0) and (1, 1)."""
    rows = []
    for cell, correct_count in enumerate(correct_counts):
        y, a = divmod(cell, 2)
        rows += [(y, a, y if index < correct_count else 1 - y) for index in range(cell_size)]
    return rows
