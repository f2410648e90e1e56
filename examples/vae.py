"""A variational autoencoder, which then draws digits of its own.

python examples/vae.py

The noise is part of the compiled step. The samples come from a moving average of the weights.
"""

import argparse
import math

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim

LATENT, SHADES = 8, np.array(list(" .+#"))


class VAE(nn.Module):
    def __init__(self, pixels):
        self.encoder = nn.Sequential(nn.Linear(pixels, 256), F.relu, nn.Linear(256, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 256), F.relu, nn.Linear(256, pixels))

    def forward(self, x):
        """The negative of the evidence lower bound, for each image."""
        mean, ln_var = F.split_axis(self.encoder(x), 2, 1)
        logits = self.decoder(F.gaussian(mean, ln_var))
        return (F.bernoulli_nll(x, logits) + F.gaussian_kl_divergence(mean, ln_var)) / x.shape[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="IDX files or an .npz of gray images; the bundled digits by default")
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args()

    images = data.load(args.data)
    size, white = images.x_train.shape[2:], images.x_train.max()
    train, test = (part.reshape(len(part), -1) / white for part in (images.x_train, images.x_test))

    sg.seed(0)
    model, x = VAE(math.prod(size)), sg.input("x", ("batch", math.prod(size)))
    loss, average = model(x), optim.MovingAverage(model.parameters(), decay=0.98)
    step = sg.compile([x], loss, updates=average.after(optim.Adam(model.parameters(), lr=3e-3).minimize(loss)))
    bound = sg.compile([x], loss)
    dream = sg.compile([], F.sigmoid(model.decoder(sg.random.normal((4, LATENT)))))

    for epoch in range(1, args.epochs + 1):
        for (batch,) in data.batches(train, size=64, seed=epoch, drop_last=True):
            step(batch)
        if epoch % 10 == 0:
            with average.applied():
                print(f"epoch {epoch}: test bound {bound(test):.2f} nats", flush=True)

    with average.applied():
        strip = np.hstack(dream().reshape(-1, *size))
    print("\n".join("".join(row) for row in SHADES[np.rint(3 * strip).astype(int)].repeat(2, 1)))


if __name__ == "__main__":
    main()
