"""The training workloads: a model, its sizes, a batch and an optimizer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import models as m
from .harness import chosen

NO_LAYOUTS = ("torch-cl", "compile-cl")
NO_COMPILER = (*NO_LAYOUTS, "compile")  # torch.compile leaves these models to eager mode, unrolls them or refuses them.


@dataclass(frozen=True)
class Work:
    model: Callable
    sizes: tuple
    x: tuple
    t: tuple
    classes: int  # 0 fits t by least squares.
    optimizer: str = "adam"
    tokens: int = 0  # How many different ids x holds. With 0 it holds floats.
    skip: tuple = ()  # Engines that cannot run it, or would run it as another does.

    def forward(self, layers, x):
        return self.model(layers, x, *self.sizes)

    def batch(self):
        rng = np.random.default_rng(1)

        def values(shape, choices):
            return rng.integers(0, choices, shape).astype("i4") if choices else rng.normal(size=shape).astype("f4")

        return values(self.x, self.tokens), values(self.t, self.classes)


BLOCKS = ((96, 96, 32, 1), (128, 32, 64, 2), (192, 192, 64, 1), (256, 8, 128, 2))
NINE = {
    "tiny": Work(m.mlp, ((64, 64, 10),), (32, 64), (32,), 10),
    "mlp": Work(m.mlp, ((1000, 1000, 10),), (100, 784), (100,), 10),
    "lenet": Work(m.lenet, (32, 64, 5, 256, 10), (64, 1, 28, 28), (64,), 10),
    "resnet20": Work(m.resnet, ((16, 32, 64), 3, 10), (64, 3, 32, 32), (64,), 10, "momentum"),
    "resnet18": Work(m.resnet, ((64, 128, 256, 512), 2, 1000, True), (8, 3, 224, 224), (8,), 1000, "momentum"),
    "grouped": Work(m.grouped, (32, BLOCKS, 3, 10), (32, 3, 32, 32), (32,), 10, "momentum"),
    "unet3d": Work(m.unet, (16, 3), (2, 1, 32, 32, 32), (2, 32, 32, 32), 3),
    "local": Work(m.local, (16, 5, 10), (32, 3, 48, 48), (32,), 10, "momentum"),
    "sru": Work(m.sru, (256, 2, 256), (32, 64), (2048,), 256, tokens=256),
}

STAGES = (
    *((16, 3, 16, 2), (72, 3, 24, 2), (88, 3, 24, 1), (96, 5, 40, 2)),
    *((240, 5, 40, 1), (120, 5, 48, 1), (288, 5, 96, 2), (576, 5, 96, 1)),
)
TWELVE = {
    "lstm": Work(m.lstm, (256, 2, 10_000), (20, 35), (700,), 10_000, tokens=10_000, skip=NO_COMPILER),
    "gru": Work(m.gru, (96, 2, 6), (32, 128, 9), (32,), 6, skip=NO_COMPILER),
    "gpt": Work(m.gpt, (192, 6, 4, 96), (8, 128), (1024,), 96, tokens=96, skip=NO_LAYOUTS),
    "long": Work(m.gpt, (128, 4, 2, 256), (1, 2048), (2048,), 256, tokens=256, skip=NO_LAYOUTS),
    "vit": Work(m.vit, (4, 128, 4, 4, 10), (32, 3, 32, 32), (32,), 10, skip=NO_LAYOUTS),
    "mobile": Work(m.mobile, (16, STAGES, 100), (16, 3, 160, 160), (16,), 100, "momentum"),
    "resnet50": Work(m.resnet50, (64, (3, 4, 6, 3), 100), (8, 3, 128, 128), (8,), 100, "sgd"),
    "denoiser": Work(m.denoiser, (32, 8), (16, 3, 32, 32), (16, 3, 32, 32), 0),
    "tcn": Work(m.tcn, (48, 8), (4, 1, 2048), (4, 1, 2048), 0, skip=NO_LAYOUTS),
    "pinn": Work(m.pinn, (50, 4), (4000, 2), (4000, 1), 0, skip=NO_COMPILER),
    "rollout": Work(m.rollout, (64, 200), (32, 4), (32, 4), 0, skip=NO_COMPILER),
    "recommender": Work(m.recommender, (10**6, 16, (256, 64, 2)), (512, 26), (512,), 2, "sgd", 10**6, NO_COMPILER),
}

# Odd batches, widths that fill no vector, images that are not square. No kernel or cost model was tuned on these.
ODD_BLOCKS = ((72, 72, 20, 1), (120, 120, 50, 2), (150, 50, 72, 1))
NINE_ODD = {
    "tiny-odd": Work(m.mlp, ((50, 20, 7),), (17, 37), (17,), 7),
    "mlp-odd": Work(m.mlp, ((900, 650, 300, 26),), (77, 523), (77,), 26),
    "lenet-20": Work(m.lenet, (20, 50, 5, 500, 10), (51, 1, 28, 36), (51,), 10),
    "resnet-20": Work(m.resnet, ((20, 50, 72), 2, 11), (37, 3, 30, 42), (37,), 11, "momentum"),
    "resnet-wide": Work(m.resnet, ((50, 100, 200, 360), 1, 100, True), (5, 3, 160, 216), (5,), 100, "momentum"),
    "depthwise5": Work(m.grouped, (20, ODD_BLOCKS, 5, 10), (21, 3, 36, 28), (21,), 10, "momentum"),
    "unet1d": Work(m.unet, (20, 4), (9, 2, 2000), (9, 2000), 4),
    "unet2d": Work(m.unet, (24, 5), (3, 3, 72, 100), (3, 72, 100), 5),
    "unet3d-odd": Work(m.unet, (12, 2), (1, 2, 20, 28, 36), (1, 20, 28, 36), 2),
    "local-odd": Work(m.local, (10, 3, 7), (19, 1, 44, 36), (19,), 7, "momentum"),
    "sru-odd": Work(m.sru, (200, 3, 72), (13, 90), (1170,), 72, tokens=72),
}

ODD_STAGES = ((20, 3, 20, 2), (84, 3, 28, 2), (100, 5, 28, 1), (132, 5, 44, 2), (200, 3, 44, 1), (340, 5, 84, 2))
TWELVE_ODD = {
    "lstm-odd": Work(m.lstm, (200, 2, 6007), (13, 47), (611,), 6007, tokens=6007, skip=NO_COMPILER),
    "gru-odd": Work(m.gru, (70, 3, 5), (27, 101, 13), (27,), 5, skip=NO_COMPILER),
    "gpt-odd": Work(m.gpt, (200, 5, 3, 131), (7, 111), (777,), 131, tokens=131, skip=NO_LAYOUTS),
    "long-odd": Work(m.gpt, (120, 5, 2, 301), (1, 1777), (1777,), 301, tokens=301, skip=NO_LAYOUTS),
    "vit-odd": Work(m.vit, (5, 108, 3, 3, 17), (23, 3, 35, 45), (23,), 17, skip=NO_LAYOUTS),
    "mobile-odd": Work(m.mobile, (20, ODD_STAGES, 37), (11, 3, 150, 174), (11,), 37, "momentum"),
    "resnet50-odd": Work(m.resnet50, (44, (2, 3, 3, 2), 61), (7, 3, 108, 140), (7,), 61, "sgd"),
    "denoiser-odd": Work(m.denoiser, (28, 7), (11, 2, 28, 44), (11, 2, 28, 44), 0),
    "tcn-odd": Work(m.tcn, (42, 7), (5, 2, 1501), (5, 1, 1501), 0, skip=NO_LAYOUTS),
    "pinn-odd": Work(m.pinn, (37, 5), (3001, 3), (3001, 1), 0, skip=NO_COMPILER),
    "rollout-odd": Work(m.rollout, (45, 133), (21, 6), (21, 6), 0, skip=NO_COMPILER),
    "recommender-odd": Work(
        m.recommender, (700_001, 20, (300, 50, 2)), (389, 19), (389,), 2, "sgd", 700_001, NO_COMPILER
    ),
}

SETS = {"nine": NINE, "twelve": TWELVE, "nine-odd": NINE_ODD, "twelve-odd": TWELVE_ODD}
WORKLOADS = NINE | TWELVE | NINE_ODD | TWELVE_ODD


def select(names):
    """By their own names or those of their sets. The default is the nine and the twelve."""
    sets = chosen(SETS | {name: [name] for name in WORKLOADS}, names or ("nine", "twelve"))
    return {name: WORKLOADS[name] for members in sets.values() for name in members}
