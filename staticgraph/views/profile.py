"""The measured time of each kernel."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph.views.plan import Plan, format_table


class Profile:
    """Made by ``function.profile(*arrays)``. ``seconds`` has the median for each of ``plan.kernels``."""

    def __init__(self, plan: Plan, seconds: Sequence[float]) -> None:
        self.plan, self.seconds = plan, list(seconds)

    def __str__(self) -> str:
        rows = [("#", "kernel", "shape", "ms", "GFLOP/s", "layer", "source")]
        for index, (k, seconds) in enumerate(zip(self.plan.kernels, self.seconds, strict=True)):
            figures = f"{seconds * 1e3:.3f}", f"{k.flops / seconds / 1e9:.1f}"
            rows.append((str(index), k.name, "x".join(map(str, k.shape)), *figures, ", ".join(k.layers), k.sources[0]))
        return format_table(rows, (0, 3, 4))
