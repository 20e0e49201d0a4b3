"""The further tables of docs/own-data.md."""

import polars as pl


def prepare(example):
    people = pl.read_csv("people.csv")
    groups = ["north" if row % 4 < 2 else "south" for row in range(len(people))]
    people.select("file", group=pl.Series(groups)).head(500).write_csv("groups.csv")
    pl.read_csv("metadata.csv").filter(split="test").drop("split").write_csv("other-hospital.csv")
