"""Fills in the label sheet of docs/slices.md, as its reader does between two commands."""

import polars as pl

from experiments.tables import read_attributes


def fill_sheet():
    _, _, labels = read_attributes("celeba", ["Male"])
    sheet = pl.read_csv("sheet.csv")
    rows = sheet["file"].str.extract(r"(\d+)\.jpg").cast(int)
    groups = ["man" if labels[row][0] > 0 else "woman" for row in rows]
    sheet.with_columns(group=pl.Series(groups)).write_csv("sheet.csv")


def prepare(example):
    run_command = example.run_command

    def run_and_fill_sheet(words):
        stdout = run_command(words)
        if "--label-sheet" in words:
            fill_sheet()
        return stdout

    example.run_command = run_and_fill_sheet
