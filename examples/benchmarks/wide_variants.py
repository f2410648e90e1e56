"""The workloads of wide.py at odd sizes. No kernel or cost model was tuned on these.

python compare.py --workloads wide_variants.py
"""

from sequences import gpt, gru, lstm, recommender, rollout, vit
from wide import NO_COMPILER, NO_LAYOUTS, denoiser, mobile, pinn, resnet50, tcn, workload

STAGES = ((20, 3, 20, 2), (84, 3, 28, 2), (100, 5, 28, 1), (132, 5, 44, 2), (200, 3, 44, 1), (340, 5, 84, 2))
WORKLOADS = {
    "lstm-odd": workload(lstm, (200, 2, 6007), (13, 47), (611,), 6007, NO_COMPILER, tokens=True),
    "gru-odd": workload(gru, (70, 3, 5), (27, 101, 13), (27,), 5, NO_COMPILER),
    "gpt-odd": workload(gpt, (200, 5, 3, 131), (7, 111), (777,), 131, NO_LAYOUTS, tokens=True),
    "long-odd": workload(gpt, (120, 5, 2, 301), (1, 1777), (1777,), 301, NO_LAYOUTS, tokens=True),
    "vit-odd": workload(vit, (5, 108, 3, 3, 17), (23, 3, 35, 45), (23,), 17, NO_LAYOUTS),
    "mobile-odd": workload(mobile, (20, STAGES, 37), (11, 3, 150, 174), (11,), 37, optimizer="momentum"),
    "resnet50-odd": workload(resnet50, (44, (2, 3, 3, 2), 61), (7, 3, 108, 140), (7,), 61, optimizer="sgd"),
    "denoiser-odd": workload(denoiser, (28, 7), (11, 2, 28, 44), (11, 2, 28, 44), 0),
    "tcn-odd": workload(tcn, (42, 7), (5, 2, 1501), (5, 1, 1501), 0, NO_LAYOUTS),
    "pinn-odd": workload(pinn, (37, 5), (3001, 3), (3001, 1), 0, NO_COMPILER),
    "rollout-odd": workload(rollout, (45, 133), (21, 6), (21, 6), 0, NO_COMPILER),
    "recommender-odd": workload(
        recommender, (700_001, 20, (300, 50, 2)), (389, 19), (389,), 2, NO_COMPILER, "sgd", 700_001
    ),
}
