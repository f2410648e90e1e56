"""Write one static page that trains a CNN on the digits in the browser, as WebAssembly, and draws its loss.

pip install ziglang
python examples/digits_in_browser.py [--out DIR]

Then open DIR/index.html. It holds the code, the first weights and the digits, and needs no server.
"""

import argparse
import base64
import json
import subprocess
import sys
from pathlib import Path

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import data, nn, optim

PAGE = Path(__file__).parent / "browser" / "page.html"
BATCH = 32
CALLS = ["train_step", "train_load_buffer", "train_save_buffer", "guess_step", "guess_load_buffer", "malloc"]


def text(content):
    return base64.b64encode(content).decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/browser"))
    args = parser.parse_args()

    sg.seed(0)
    digits = data.load()
    x, t = sg.input("images", ("batch", 1, 8, 8)), sg.input("labels", ("batch",), "int32")
    first, second = nn.Convolution2D(1, 16, 3, pad=1, nobias=True), nn.Convolution2D(16, 32, 3, pad=1)
    model = nn.Sequential(first, nn.BatchNormalization(), F.relu, second, F.relu)
    model = nn.Sequential(model, lambda h: F.max_pooling_2d(h, 2), nn.Dropout(0.2), nn.Linear(10))
    loss = F.softmax_cross_entropy(model(x, train=True), t)
    train = sg.compile([x, t], loss, updates=optim.Adam(model.parameters()).minimize(loss), backend="numpy")
    guess = sg.compile([x], F.argmax(model(x), 1), backend="numpy")

    # Each export has its own state. The page copies the weights from one to the other as a checkpoint.
    sg.export_c(train, args.out, name="train", processor="wasm32", batch=BATCH)
    sg.export_c(guess, args.out, name="guess", processor="wasm32", batch=len(digits.x_test))
    library = ["-target", "wasm32-wasi", "-mexec-model=reactor", *(f"-Wl,--export={name}" for name in CALLS)]
    command = [sys.executable, "-m", "ziglang", "cc", "-O2", "-s", *library, "train.c", "guess.c", "-o", "digits.wasm"]
    subprocess.run(command, cwd=args.out, check=True)

    def split(images, labels):
        return {"images": text(images.astype("u1").tobytes()), "labels": labels.tolist()}

    embedded = {
        "code": text((args.out / "digits.wasm").read_bytes()),
        "state": text((args.out / "train.safetensors").read_bytes()),
        "batch": BATCH,
        "train": split(digits.x_train, digits.y_train),
        "test": split(digits.x_test, digits.y_test),
    }
    page = args.out / "index.html"
    page.write_text(PAGE.read_text("utf-8").replace("EMBEDDED", json.dumps(embedded)), "utf-8")
    print(f"open {page.resolve().as_uri()}")


if __name__ == "__main__":
    main()
