"""Training workloads, written once against the small interface of layers.py."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Workload:
    model: Callable
    x: tuple
    t: tuple
    classes: int  # 0 fits t by least squares.
    optimizer: str = "momentum"
    tokens: int = False  # How many different ids x holds. True means as many as classes.
    skip: tuple = ()  # Engines that cannot run it, or would run it as another does.


def mlp(o, x, widths):
    for width in widths[:-1]:
        x = o.relu(o.linear(x, width))
    return o.linear(x, widths[-1])


def lenet(o, x, c1, c2, k, hidden, classes):
    x = o.max_pool(o.relu(o.conv(o.image(x), c1, k, pad=k // 2, bias=True)))
    x = o.max_pool(o.relu(o.conv(x, c2, k, pad=k // 2, bias=True)))
    return mlp(o, o.flatten(x), (hidden, classes))


def unit(o, x, channels, k, stride=1, groups=1):
    return o.batch_norm(o.conv(x, channels, k, stride=stride, pad=k // 2, groups=groups))


def resnet(o, x, widths, depth, classes, large_stem=False):
    x = o.image(x)
    x = o.max_pool(o.relu(unit(o, x, widths[0], 7, 2))) if large_stem else o.relu(unit(o, x, widths[0], 3))
    for stage, width in enumerate(widths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            h = unit(o, o.relu(unit(o, x, width, 3, stride)), width, 3)
            x = o.relu(h + (unit(o, x, width, 1, 2) if stride == 2 else x))
    return o.linear(o.global_mean(x), classes)


def grouped(o, x, stem, blocks, k, classes):
    x = o.relu(unit(o, o.image(x), stem, 3))
    for inner, groups, out, stride in blocks:
        x = o.relu(unit(o, x, inner, 1))
        x = o.relu(unit(o, x, inner, k, stride, groups))
        x = unit(o, x, out, 1)
    return o.linear(o.global_mean(x), classes)


def unet(o, x, c, classes):
    def conv(h, channels):
        return o.relu(o.conv(h, channels, 3, pad=1, bias=True))

    a = conv(conv(o.image(x), c), c)
    b = conv(conv(o.max_pool(a), 2 * c), 2 * c)
    h = conv(o.max_pool(b), 4 * c)
    h = conv(o.concat(o.deconv(h, 2 * c), b), 2 * c)
    h = conv(o.concat(o.deconv(h, c), a), c)
    return o.channels_first(o.conv(h, classes, 1, bias=True))


def local(o, x, c, k, classes):
    x = o.max_pool(o.relu(o.conv(o.image(x), c, 3, pad=1, bias=True)))
    x = o.relu(o.local_conv(x, c, k, 1))
    x = o.relu(o.local_conv(x, c, k, 2))
    return o.linear(o.flatten(x), classes)


def sru(o, x, width, layers, classes):
    h = o.embed(x, classes, width)
    for _ in range(layers):
        h = o.sru(h)
    return o.linear(o.token_rows(h), classes)


WORKLOADS = {
    "tiny": Workload(partial(mlp, widths=(64, 64, 10)), (32, 64), (32,), 10, "adam"),
    "mlp": Workload(partial(mlp, widths=(1000, 1000, 10)), (100, 784), (100,), 10, "adam"),
    "lenet": Workload(partial(lenet, c1=32, c2=64, k=5, hidden=256, classes=10), (64, 1, 28, 28), (64,), 10, "adam"),
    "resnet20": Workload(partial(resnet, widths=(16, 32, 64), depth=3, classes=10), (64, 3, 32, 32), (64,), 10),
    "resnet18": Workload(
        partial(resnet, widths=(64, 128, 256, 512), depth=2, classes=1000, large_stem=True),
        (8, 3, 224, 224),
        (8,),
        1000,
    ),
    "grouped": Workload(
        partial(
            grouped,
            stem=32,
            blocks=((96, 96, 32, 1), (128, 32, 64, 2), (192, 192, 64, 1), (256, 8, 128, 2)),
            k=3,
            classes=10,
        ),
        (32, 3, 32, 32),
        (32,),
        10,
    ),
    "unet3d": Workload(partial(unet, c=16, classes=3), (2, 1, 32, 32, 32), (2, 32, 32, 32), 3, "adam"),
    "local": Workload(partial(local, c=16, k=5, classes=10), (32, 3, 48, 48), (32,), 10),
    "sru": Workload(partial(sru, width=256, layers=2, classes=256), (32, 64), (2048,), 256, "adam", True),
}
