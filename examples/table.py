"""A classifier for the rows of a table: a CSV file in UTF-8, with the names of the columns in its first row.

python examples/table.py FILE.csv [--label COLUMN] [--delimiter ';']

A column of numbers is standardized, and any other column is taken for categories. An empty cell is a missing value.
"""

import argparse
import csv
import sys

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim

MISSING = ("", "?", "na", "n/a", "nan", "null")
MOST_CATEGORIES = 100


def read_columns(path, delimiter):
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = [[cell.strip() for cell in row] for row in csv.reader(file, delimiter=delimiter) if "".join(row).strip()]
    if len(rows) < 6 or len(set(rows[0])) < max(2, len(rows[0])) or any(len(row) != len(rows[0]) for row in rows):
        sys.exit(f"{path}: expected two or more named columns, and five or more rows as wide; see --delimiter")
    return {name: np.array(cells) for name, *cells in zip(*rows, strict=True)}


def number(cell):
    try:
        return float(cell)
    except ValueError:
        return np.nan


def encoded(name, cells, train):
    """The features that stand for one column. Only the rows in ``train`` shape them."""
    missing = np.isin(np.char.lower(cells), MISSING)
    values = np.array([number(cell) for cell in np.where(missing, "0", cells)])
    if len(words := cells[~np.isfinite(values)]):
        if 2 * len(words) < np.sum(~missing):
            sys.exit(f"{name}: has mostly numbers, but also {str(words[0])!r}; correct that cell, or empty it")
        categories, counts = np.unique(cells[train], return_counts=True)
        print(f"{name}: {len(categories)} categories, such as {str(categories[counts.argmax()])!r}")
        return cells[:, None] == categories[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]]
    print(f"{name}: numbers, {missing.sum()} missing")
    known = values[train][~missing[train]] if not missing[train].all() else np.zeros(1)
    return np.stack([np.where(missing, 0, (values - known.mean()) / (known.std() or 1)), missing], axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--label", help="the column to predict; by default the last")
    parser.add_argument("--delimiter", default=",")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()
    columns = read_columns(args.table, args.delimiter)
    if (label := args.label or [*columns][-1]) not in columns:
        sys.exit(f"{args.table}: has no column {label!r}, only {[*columns]}")
    classes, labels = np.unique(columns.pop(label), return_inverse=True)
    if not 2 <= len(classes) <= len(labels) / 2:
        sys.exit(f"{args.table}: {label!r} has {len(classes)} values in {len(labels)} rows; choose another --label")
    print(f"predicting {label}: {len(classes)} classes")
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    features = np.concatenate([encoded(name, cells, train) for name, cells in columns.items()], axis=1, dtype="float32")

    sg.seed(0)
    model = nn.Sequential(nn.Linear(64), F.relu, nn.Dropout(0.1), nn.Linear(64), F.relu, nn.Linear(len(classes)))
    x, t = sg.input("x", ("batch", features.shape[1])), sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    step = sg.compile([x, t], loss, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss))
    predict = sg.compile([x], F.argmax(model(x), axis=1))

    for epoch in range(args.epochs):
        for batch in data.batches(features[train], labels[train], size=min(32, len(train)), seed=epoch, drop_last=True):
            step(*batch)
    print(f"test accuracy {np.mean(predict(features[test]) == labels[test]):.4f} on {len(test)} rows")


if __name__ == "__main__":
    main()
