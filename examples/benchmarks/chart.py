"""Draws the results of `compare.py --json FILE` as bars.

python chart.py FILE... > speed.svg
"""

import json
import math
import sys
from html import escape
from pathlib import Path

from compare import summarize

LEFT, TOP, ROW, PER_DOUBLING = 100, 46, 26, 110


def chart(table):
    ratios = {name: summarize(results) for name, results in table.items()}
    doublings, bottom = math.ceil(math.log2(max(ratios.values()))), TOP + ROW * len(ratios)
    width = LEFT + PER_DOUBLING * doublings + 70
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="24" font-weight="bold">Training speed, as a multiple of the fastest peer (log scale)</text>',
    ]
    for power in range(doublings + 1):
        x = LEFT + PER_DOUBLING * power
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle" fill="#666">{2**power}x</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, length = TOP + ROW * row, max(0, round(PER_DOUBLING * math.log2(ratio)))
        parts.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 8}" fill="#2b6cb0"/>')
        parts.append(f'<text x="{LEFT + length + 6}" y="{y + 14}">{ratio:.1f}x</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart({name: row for path in sys.argv[1:] for name, row in json.loads(Path(path).read_text()).items()}))
