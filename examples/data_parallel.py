"""Train a small convolutional network on the bundled digits, on any number of ranks.

python examples/data_parallel.py
mpiexec -n 2 python examples/data_parallel.py --checkpoint digits.safetensors
"""

import argparse
import os

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, distributed, nn, optim


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="IDX folder or .npz file; by default the bundled digits")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="of all ranks together")
    parser.add_argument("--checkpoint", help="written after each epoch, and resumed from if it exists")
    args = parser.parse_args()
    images, chief = data.load(args.data), distributed.rank() == 0
    top = float(images.x_train.max())

    sg.seed(0)
    model = nn.Sequential(
        lambda h: h / top,
        *(nn.Convolution2D(None, 16, 3, pad=1, nobias=True), nn.BatchNormalization(), F.relu),
        *(lambda h: F.max_pooling_2d(h, 2), nn.Dropout(0.1), nn.Linear(None, images.classes)),
    )
    x = sg.input("x", ("batch", *images.x_train.shape[1:]))
    t = sg.input("t", ("batch",), "int32")
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    opt = optim.Adam(model.parameters(), lr=1e-2)
    # Weighted by each rank's share, the means are those of the whole batch, however it divides.
    mean_loss, *grads = distributed.all_reduce([loss, *sg.grad(loss, opt.params)], weight=x.shape[0])
    step = sg.compile([x, t], mean_loss, updates=opt.apply(grads))
    distributed.broadcast(model)
    resumes = args.checkpoint and os.path.exists(args.checkpoint)
    done = int(step.load_state(args.checkpoint)["epochs"]) if resumes else 0

    for epoch in range(done, args.epochs):
        losses = []
        # All ranks shuffle alike, and each takes its part of every batch.
        for xs, ts in data.batches(images.x_train, images.y_train, size=args.batch_size, seed=epoch):
            own = distributed.shard(len(xs))
            losses.append(step(xs[own], ts[own]))
        if chief:
            print(f"epoch {epoch + 1} on {distributed.size()} ranks: loss {np.mean(losses):.4f}", flush=True)
            if args.checkpoint:
                step.save_state(args.checkpoint, {"epochs": str(epoch + 1)})
    if chief:
        predict = sg.compile([x], F.argmax(model(x), axis=1))
        guesses = [predict(xs) for (xs,) in data.batches(images.x_test, size=500, shuffle=False)]
        print(f"test accuracy {np.mean(np.concatenate(guesses) == images.y_test):.4f}")


if __name__ == "__main__":
    main()
