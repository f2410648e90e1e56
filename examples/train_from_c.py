"""Export a training step as C, train on the digits with no Python, and read the trained weights back.

python examples/train_from_c.py [--steps N] [--out DIR]
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim

BATCH = 32
TRAINER = """
#include <stdio.h>
#include "digits.h"

static float images[DIGITS_IN0_IMAGES_COUNT];
static int32_t labels[DIGITS_IN1_LABELS_COUNT];

int main(void) {
    float loss = 0;
    if (digits_load("digits.safetensors")) return 1;
    while (fread(images, sizeof images, 1, stdin) && fread(labels, sizeof labels, 1, stdin))
        if (digits_step(images, labels, &loss)) return 1;
    printf("last loss in C: %.4f\\n", loss);
    return digits_save("trained.safetensors");
}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path("runs/c"))
    args = parser.parse_args()

    sg.seed(0)
    x, t = sg.input("images", ("batch", 1, 8, 8)), sg.input("labels", ("batch",), "int32")
    model = nn.Sequential(lambda h: h / 16, nn.Convolution2D(1, 32, 3, pad=1), F.relu, nn.Linear(None, 10))
    loss = F.softmax_cross_entropy(model(x), t)
    step = sg.compile([x, t], loss, updates=optim.Adam(model.parameters(), lr=3e-3).minimize(loss))

    sg.export_c(step, args.out, name="digits", batch=BATCH)
    (args.out / "train.c").write_text(TRAINER)
    subprocess.run(["cc", "-O2", "train.c", "digits.c", "-o", "train", "-lm", "-pthread"], cwd=args.out, check=True)

    digits = data.load()
    picks = np.random.default_rng(0).integers(len(digits.x_train), size=(args.steps, BATCH))
    stream = b"".join(
        digits.x_train[i].astype("f4").tobytes() + digits.y_train[i].astype("i4").tobytes() for i in picks
    )
    subprocess.run(["./train"], input=stream, cwd=args.out, check=True)

    step.load_state(args.out / "trained.safetensors")
    accuracy = sg.compile([x, t], F.accuracy(model(x), t))(digits.x_test.astype("f4"), digits.y_test)
    print(f"test accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
