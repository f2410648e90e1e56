"""A 3-D U-Net that finds the brain in an MRI scan of a head, trained under a memory limit.

apt-get install mricron-data
python examples/unet3d.py

The scan and its extracted brain are the "ch2" templates of Chris Rorden's MRIcron, made from the Montreal
Neurological Institute's "Colin 27". With --phantom the network finds a ball in noise instead, and needs no file.
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn, optim
from staticgraph.optim import schedules

BATCH = 2


def block(channels):
    def unit():
        return nn.ConvolutionND(3, None, channels, 3, pad=1, nobias=True), nn.BatchNormalization(), F.relu

    return nn.Sequential(*unit(), *unit())


class UNet(nn.Module):
    def __init__(self, widths, classes):
        self.down = [block(width) for width in widths]
        self.grow = [nn.DeconvolutionND(3, None, width, 2, stride=2) for width in reversed(widths[:-1])]
        self.up = [block(width) for width in reversed(widths[:-1])]
        self.head = nn.ConvolutionND(3, None, classes, 1)

    def forward(self, h):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(h))
            h = F.max_pooling_nd(skips[-1], 2)
        h = self.down[-1](h)
        for grow, up in zip(self.grow, self.up, strict=True):
            h = up(F.concat([skips.pop(), grow(h)]))
        return self.head(h)


def read_scan(path):
    """Every third voxel of one of MRIcron's templates, which are NIfTI-1 files of bytes."""
    raw = gzip.decompress(path.read_bytes())
    shape = struct.unpack_from("<3h", raw, 42)[::-1]
    return np.frombuffer(raw[-int(np.prod(shape)) :], np.uint8).reshape(shape)[::3, ::3, ::3]


def phantom(rng):
    ball = np.linalg.norm(np.indices((64, 64, 64)) - 31.5, axis=0) < 24
    return ball + rng.normal(size=ball.shape), ball


def patches(scan, mask, side, rng):
    corners = rng.integers(np.subtract(scan.shape, side - 1), size=(BATCH, 3))
    boxes = [tuple(slice(start, start + side) for start in corner) for corner in corners]
    return np.stack([scan[box] for box in boxes])[:, None], np.stack([mask[box] for box in boxes]).astype("int32")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--templates", type=Path, default="/usr/share/mricron/templates")
    parser.add_argument("--phantom", action="store_true")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--side", type=int, default=24, choices=range(8, 29, 4), help="of a training patch")
    parser.add_argument("--memory", type=float, default=0.85, help="the limit, as a share of the unlimited peak")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    if args.phantom:
        scan, mask = phantom(rng)
    elif (args.templates / "ch2.nii.gz").exists():
        scan, mask = read_scan(args.templates / "ch2.nii.gz"), read_scan(args.templates / "ch2bet.nii.gz") > 0
    else:
        parser.error(f"no ch2.nii.gz in {args.templates}; install mricron-data, or pass --phantom")
    scan = ((scan - scan.mean()) / scan.std()).astype("float32")
    half = scan.shape[2] // 2  # Train on one side of the head, and score on the other.

    sg.seed(0)
    model = UNet((16, 32, 32), classes=2)
    x = sg.input("x", (BATCH, 1, args.side, args.side, args.side))
    t = sg.input("t", (BATCH, args.side, args.side, args.side), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    opt = optim.Adam(model.parameters())
    updates = opt.minimize(loss)

    unlimited = sg.compile([x, t], loss, updates=updates).plan()  # Nothing is allocated for a plan.
    limit = int(args.memory * unlimited.peak_bytes)
    step = sg.compile([x, t], loss, updates=updates, memory_limit=limit)
    try:
        plan = step.plan()
    except sg.MemoryLimitError as error:
        print(f"{limit} bytes are too few, so the limit is now {error.required_bytes}")
        step = sg.compile([x, t], loss, updates=updates, memory_limit=error.required_bytes)
        plan = step.plan()
    print(f"peak {plan.peak_bytes / 1e6:.2f} MB instead of {unlimited.peak_bytes / 1e6:.2f} MB,", end=" ")
    print(f"for {plan.flops / unlimited.flops:.2f} times the arithmetic")

    schedule = schedules.one_cycle(0.01, args.steps)
    for i in range(args.steps):
        opt.lr = schedule(i)
        value = step(*patches(scan[..., :half], mask[..., :half], args.side, rng))
        if i % 25 == 0 or i == args.steps - 1:
            print(f"step {i + 1}: loss {value:.4f}", flush=True)

    segment = sg.compile([x], F.argmax(model(x), axis=1))
    unseen = [patches(scan[..., half:], mask[..., half:], args.side, rng) for _ in range(10)]
    found, truth = np.array([segment(xs) for xs, _ in unseen]), np.array([ts for _, ts in unseen])
    print(f"Dice score on the unseen side {2 * np.sum(found * truth) / (found.sum() + truth.sum()):.3f}")


if __name__ == "__main__":
    main()
