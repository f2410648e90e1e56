"""The few buffers and kernels that matter most in a plan, as lines of text."""

from __future__ import annotations

import heapq

from staticgraph.files.text import format_bytes, format_shape
from staticgraph.reports.buffers import MEANINGS, contents
from staticgraph.reports.facts import PlanFacts

MOST_LISTED = 5


def _largest_buffers(plan: PlanFacts, kernel: int) -> list[str]:
    live = (content for content in contents(plan) if kernel in content.kernels and content.buffer.nbytes)
    lines = []
    for content in heapq.nlargest(MOST_LISTED, live, key=lambda content: content.buffer.nbytes):
        what = MEANINGS[content.kind] + ("" if content.node is None else f": {content.label}")
        lines.append(", ".join([format_bytes(content.buffer.nbytes), what, *content.details]))
    return lines


def _costliest_kernels(plan: PlanFacts) -> list[str]:
    each_call = [(index, k) for index, k in enumerate(plan.kernels) if k.flops and k.phase != "setup"]
    lines = []
    for index, k in heapq.nlargest(MOST_LISTED, each_call, key=lambda pair: pair[1].flops):
        layers = f" in layer {k.layers[0]}" if k.layers else ""
        what = f"kernel {index}, {k.phase}: {k.name}{layers}"
        lines.append(f"{k.flops / plan.flops:.0%}, {what}, {format_shape(k.shape)}, {k.sources[0]}")
    return lines


def highlights(plan: PlanFacts) -> dict[str, list[str]]:
    """Each list by its title. An empty one is left out."""
    peak = plan.fullest_kernel
    lists = {
        f"The largest buffers at the peak, in kernel {peak}": _largest_buffers(plan, peak),
        "The most expensive kernels, by their share of the FLOPs": _costliest_kernels(plan),
    }
    return {title: lines for title, lines in lists.items() if lines}
