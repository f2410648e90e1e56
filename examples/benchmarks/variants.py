"""The workloads in other sizes: odd batches, widths that fill no vector, images that are not square.

python compare.py --workloads variants.py
"""

from functools import partial

from workloads import Workload, grouped, lenet, local, mlp, resnet, sru, unet

BLOCKS = ((72, 72, 20, 1), (120, 120, 50, 2), (150, 50, 72, 1))

WORKLOADS = {
    "tiny-odd": Workload(partial(mlp, widths=(50, 20, 7)), (17, 37), (17,), 7, "adam"),
    "mlp-odd": Workload(partial(mlp, widths=(900, 650, 300, 26)), (77, 523), (77,), 26, "adam"),
    "lenet-20": Workload(partial(lenet, c1=20, c2=50, k=5, hidden=500, classes=10), (51, 1, 28, 36), (51,), 10, "adam"),
    "resnet-20": Workload(partial(resnet, widths=(20, 50, 72), depth=2, classes=11), (37, 3, 30, 42), (37,), 11),
    "resnet-wide": Workload(
        partial(resnet, widths=(50, 100, 200, 360), depth=1, classes=100, large_stem=True), (5, 3, 160, 216), (5,), 100
    ),
    "depthwise5": Workload(partial(grouped, stem=20, blocks=BLOCKS, k=5, classes=10), (21, 3, 36, 28), (21,), 10),
    "unet1d": Workload(partial(unet, c=20, classes=4), (9, 2, 2000), (9, 2000), 4, "adam"),
    "unet2d": Workload(partial(unet, c=24, classes=5), (3, 3, 72, 100), (3, 72, 100), 5, "adam"),
    "unet3d-odd": Workload(partial(unet, c=12, classes=2), (1, 2, 20, 28, 36), (1, 20, 28, 36), 2, "adam"),
    "local-odd": Workload(partial(local, c=10, k=3, classes=7), (19, 1, 44, 36), (19,), 7),
    "sru-odd": Workload(partial(sru, width=200, layers=3, classes=72), (13, 90), (1170,), 72, "adam", True),
}
