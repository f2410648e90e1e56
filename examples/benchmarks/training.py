"""Whole training steps, each contender in a process of its own. Only the children import an engine."""

import contextlib
import hashlib
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from .engines import ENGINES, OURS, make_engine
from .harness import KEEP_HEAP, ROOT, Child, burst, chosen, empty_caches, mean_and_least, take_turns, timed
from .workloads import SETS, WORKLOADS, select

LOSS_TOLERANCES = (1e-4, 3e-3, 1e-2)  # For the first three steps.
BFLOAT16_TOLERANCES = (1e-2, 3e-2, 1e-1)


def resident_mb(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))


def bursts_of_steps(engine, name):
    work, layers = WORKLOADS[name], make_engine(engine)
    x, t = work.batch()
    before, start = resident_mb("VmRSS"), time.perf_counter()
    step = layers.build(work, x, t)
    losses = [step()]
    first = time.perf_counter() - start
    yield {"first": first, "losses": [*losses, step(), step()]}
    while True:
        yield {"seconds": burst(step), "growth": resident_mb("VmHWM") - before}


def measure(name, engines, rounds):
    """For each engine: its first step, its first losses, the seconds of a step and the growth of its process."""
    results, turns = {}, []
    with contextlib.ExitStack() as children:
        for engine in engines:
            python = os.environ.get("CHAINER_PYTHON", sys.executable) if engine == "chainer" else sys.executable
            child = Child(bursts_of_steps, engine, name, env={} if engine in OURS else KEEP_HEAP, python=[python])
            results[engine] = next(children.enter_context(child))  # Alone, since its first step is timed.

            def turn(child=child, result=results[engine]):
                result.update(next(child))
                return result["seconds"]

            turns.append(turn)
        for engine, times in zip(engines, take_turns(turns, rounds), strict=True):
            results[engine]["seconds"] = statistics.median(times)
    return results


def is_skipped(engine, work):
    return engine.removesuffix("-bf16") in work.skip


def training(*names, engines="native,torch,torch-cl,compile,compile-cl,jax", rounds=7, cold=False, chart=""):
    """Times a training step of each workload on staticgraph and its peers. Linux only.

    A name is that of a workload or of a set: nine, twelve, nine-odd or twelve-odd. The default is the first two.
    native-bf16, torch-bf16 and compile-bf16 use bfloat16, and the faster of staticgraph's engines is compared.
    Other engines are numpy, cupy, cuda, cuda-graphs and chainer, for which CHAINER_PYTHON may name an interpreter.
    --cold starts each workload from empty caches, and --chart draws the ratios in an SVG file.
    """
    engines, ratios, growths = chosen(ENGINES, engines.split(",")), {}, {}
    for name, work in select(names).items():
        with empty_caches() if cold else contextlib.nullcontext():
            results = measure(name, [engine for engine in engines if not is_skipped(engine, work)], rounds)
        own = [result for engine, result in results.items() if engine in OURS]
        ours = min(own, key=lambda result: result["seconds"], default=None)
        peers = [result for engine, result in results.items() if engine not in OURS]
        if ours and peers:
            best = min(peers, key=lambda result: result["seconds"])
            rounds_operands = any("bf16" in engine for engine, result in results.items() if result in (ours, best))
            limits = BFLOAT16_TOLERANCES if rounds_operands else LOSS_TOLERANCES
            triples = zip(ours["losses"], best["losses"], limits, strict=True)
            if not all(abs(a - b) <= limit * max(1, abs(b)) for a, b, limit in triples):
                raise SystemExit(f"{name}: our losses are {ours['losses']}, and the fastest peer's {best['losses']}")
            ratios[name] = best["seconds"] / ours["seconds"]
        if ours and (eager := [results[engine]["growth"] for engine in ("torch", "torch-cl") if engine in results]):
            growths[name] = ours["growth"] / min(eager)
        for engine, result in results.items():
            yield {
                "workload, engine": f"{name} {engine}",
                "step, ms": f"{result['seconds'] * 1e3:.3f}",
                "first step, s": f"{result['first']:.1f}",
                "growth, MB": f"{result['growth']:.0f}",
                "times the fastest peer": f"{ratios[name]:.2f}" if result is ours and peers else "",
            }
    for title, members in SETS.items():
        for measured, values in (("speed", ratios), ("growth, as a share of PyTorch's", growths)):
            if members.keys() <= values.keys():
                yield f"{title}, {measured}: {mean_and_least([values[name] for name in members])}"
    if chart:
        Path(chart).write_text(bars(ratios))


def bars(ratios, left=100, top=46, row=26, per_doubling=110):
    doublings, bottom = math.ceil(math.log2(max(ratios.values()))), top + row * len(ratios)
    width = left + per_doubling * doublings + 70
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="24" font-weight="bold">Training speed, as a multiple of the fastest peer (log scale)</text>',
    ]
    for power in range(doublings + 1):
        x = left + per_doubling * power
        parts.append(f'<path d="M{x} {top - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle" fill="#666">{2**power}x</text>')
    for place, (name, ratio) in enumerate(ratios.items()):
        y, length = top + row * place, max(0, round(per_doubling * math.log2(ratio)))
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{length}" height="{row - 8}" fill="#2b6cb0"/>')
        parts.append(f'<text x="{left + length + 6}" y="{y + 14}">{ratio:.1f}x</text>')
    return "\n".join([*parts, "</svg>\n"])


def single_steps(checkout, name, batch_file, threads):
    sys.path.insert(0, checkout)  # This package is loaded already, so only staticgraph comes from there.
    engine = make_engine("native")
    if not (loaded := Path(engine.F.__file__)).is_relative_to(Path(checkout, "staticgraph")):
        raise SystemExit(f"{checkout} is no checkout of staticgraph: Python found {loaded}")
    step, batch = engine.function(WORKLOADS[name], threads=threads or None), list(np.load(batch_file).values())
    results = [*(step(*batch) for _ in range(3)), *(weight.value for weight in engine.params)]
    bits = hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
    yield {"bits": bits, "peak": step.plan().peak_bytes, "seconds": timed(step, *batch)}
    while True:
        yield timed(step, *batch)


def as_pictures(shape, path):
    """An input of that shape, from the first channel of a data set's images, with values from 0 to 1."""
    from PIL import Image

    from staticgraph import data

    images = data.load(path).x_train[:, 0]
    if len(shape) == 4:
        images = [
            np.asarray(Image.fromarray(image).resize(shape[:1:-1], Image.BILINEAR)) for image in images[: shape[0]]
        ]
        images = np.repeat(images, shape[1], axis=0)
    return np.resize(images / images.max(), shape).astype("f4")


def against(checkout, *names, seconds=12.0, threads=0, pictures="noise", cc=""):
    """Runs each workload on this checkout and on another, in two processes that take turns by single steps.

    The workloads are this checkout's; see `training` for their names. Each gets about --seconds of turns.
    A ratio above 1 means that this checkout is slower. "paired" is the median of the ratios of single rounds.
    The bits are those of the first three losses, and of all weights after them.
    --pictures is noise, black (the bundled digits, whose background is zero), or the path of a data set.
    --cc gives the other checkout another compiler. So `against . --cc clang` compares compilers.
    """
    checkout, ratios, pause = str(Path(checkout).resolve()), [], 0.003
    for name, work in select(names).items():
        x, t = work.batch()
        if pictures != "noise" and not work.tokens:
            x = as_pictures(x.shape, None if pictures == "black" else pictures)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(batch_file := f"{folder}/batch.npz", x, t)
            with (
                Child(single_steps, str(ROOT), name, batch_file, threads) as here,
                Child(single_steps, checkout, name, batch_file, threads, env={"CC": cc} if cc else {}) as there,
            ):
                ours, theirs = next(here), next(there)
                alone = min(ours["seconds"], theirs["seconds"], next(here), next(there))
                times = take_turns([here.__next__, there.__next__], math.ceil(seconds / 2 / (alone + pause)), pause)
        our_time, their_time = map(statistics.median, times)
        ratios.append(our_time / their_time)
        yield {
            "workload": name,
            "here, ms": f"{our_time * 1e3:.3f}",
            "there, ms": f"{their_time * 1e3:.3f}",
            "ratio": f"{ratios[-1]:.3f}",
            "paired": f"{np.median(np.divide(*times)):.3f}",
            "rounds": len(times[0]),
            "bits": "same" if ours["bits"] == theirs["bits"] else "DIFFERENT",
            "peak here, MB": f"{ours['peak'] / 1e6:.3f}",
            "peak there, MB": f"{theirs['peak'] / 1e6:.3f}",
        }
    yield f"time here, as a multiple of the time there: {mean_and_least(ratios)}"
