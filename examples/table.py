"""A classifier for the rows of a table: a CSV file in UTF-8, with the names of the columns in its first row.

python examples/table.py FILE.csv [--label COLUMN] [--delimiter ';'] [--decimal ,] [--categories COLUMN...]

It needs pandas. A column of numbers is standardized, and a column of words is taken for categories. An empty cell is a
missing value. A column that could be read in two ways is refused, with the option that settles it.
"""

import argparse
import sys

import numpy as np
import pandas as pd

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim

MISSING = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")
MOST_CATEGORIES = 100
MOST_RANGES = 20  # Cells such as "18-25" start with a digit and are categories, but there are few kinds of them.


def read_table(path, delimiter):
    """Every cell as text, so that pandas guesses nothing."""
    options = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True, "engine": "python"}
    try:
        rows = pd.read_csv(path, sep=delimiter, encoding="utf-8-sig", **options)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: expected a CSV file in UTF-8 that starts with the names; see --delimiter ({error})")
    rows = rows.apply(lambda cells: cells.str.strip())
    rows = rows.loc[(rows.fillna("") != "").any(axis=1), (rows.fillna("") != "").any(axis=0)]
    if len(rows) < 6 or rows.iloc[0].nunique() < max(2, rows.shape[1]) or rows.isna().any(axis=None):
        sys.exit(f"{path}: expected two or more named columns, and five or more rows as wide; see --delimiter")
    table = rows.iloc[1:].set_axis(rows.iloc[0], axis=1)
    return table.mask(table.apply(lambda cells: cells.str.lower().isin(MISSING)))


def numbers(cells, decimal):
    """NaN for a cell that is no number with this decimal mark. The other mark or a space may group thousands."""
    group = "[, '\xa0\u202f]" if decimal == "." else "[. '\xa0\u202f]"
    bare = cells.str.replace("\u2212", "-").str.replace(r"^(-?)[$€£¥]\s*|\s*[%$€£¥]$", r"\1", regex=True)
    is_number = bare.str.fullmatch(rf"[-+]?([1-9]\d{{0,2}}({group}\d{{3}})+|\d*)([{decimal}]\d*)?([eE][-+]?\d+)?")
    plain = bare.where(is_number).str.replace(group, "", regex=True).str.replace(decimal, ".")
    return pd.to_numeric(plain, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)


def as_numbers(name, cells, args):
    """The values of the cells that are not missing, or None if they are categories."""
    marks = args.decimal or ("." if args.delimiter == "," and not cells.str.contains(",").any() else ".,")
    readings = sorted((numbers(cells, mark) for mark in marks), key=lambda values: values.isna().sum())
    values, other = readings[0], readings[-1]
    way_out = f"or give --categories {name!r} or --ignore {name!r}"
    if values.notna().all():
        if other.notna().all() and len(unclear := cells[values != other]):
            sys.exit(f"{name}: {unclear.iloc[0]!r} may have thousands or decimals; give --decimal . or --decimal ,")
        return values
    odd = cells[values.isna()].iloc[0]
    if values.notna().any():
        sys.exit(
            f"{name}: has numbers such as {cells[values.notna()].iloc[0]!r}, but also {odd!r}; correct that, {way_out}"
        )
    if cells[cells.str.match(r"\W*\d")].nunique() > max(MOST_RANGES, cells.nunique() / 2):
        sys.exit(
            f"{name}: cells such as {odd!r} are neither numbers nor a few categories; make them numbers, {way_out}"
        )
    return None


def encoded(name, cells, train, args):
    """The features that stand for one column. Only the rows in ``train`` shape them."""
    values = None if name in args.categories or cells.isna().all() else as_numbers(name, cells.dropna(), args)
    if values is None:
        counts = cells.fillna("").iloc[train].value_counts()
        print(f"{name}: {len(counts)} categories, such as {counts.index[0]!r}")
        return cells.fillna("").to_numpy(str)[:, None] == counts.index[:MOST_CATEGORIES].to_numpy(str)
    values = values.reindex(cells.index)
    print(f"{name}: numbers from {values.min():g} to {values.max():g}, {values.isna().sum()} missing")
    known = values.iloc[train]
    return np.stack([((values - known.mean()) / (known.std(ddof=0) or 1)).fillna(0), values.isna()], axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--label", help="the column to predict; by default the last")
    parser.add_argument("--delimiter", default=",")
    parser.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="by default each column must show it")
    parser.add_argument("--categories", nargs="+", default=[], metavar="COLUMN", help="even if they hold numbers")
    parser.add_argument("--ignore", nargs="+", default=[], metavar="COLUMN")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()
    table = read_table(args.table, args.delimiter)
    label = args.label or table.columns[-1]
    if unknown := [name for name in (label, *args.categories, *args.ignore) if name not in table]:
        sys.exit(f"{args.table}: has no column {unknown[0]!r}, only {[*table]}")
    has_label = table[label].notna()
    classes, labels = np.unique(table[label][has_label].to_numpy(str), return_inverse=True)
    if not 2 <= len(classes) <= len(labels) / 2:
        sys.exit(f"{args.table}: {label!r} has {len(classes)} values in {len(labels)} rows; choose another --label")
    print(f"predicting {label}: {len(classes)} classes; {sum(~has_label)} rows have none and are left out")
    columns = table[has_label].drop(columns=[label, *args.ignore]).items()
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    features = np.concatenate([encoded(name, cells, train, args) for name, cells in columns], axis=1, dtype="float32")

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
