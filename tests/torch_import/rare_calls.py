"""Calls that reach the rows of the importer's table that PyTorch's own samples miss."""

import torch
import torch._inductor.inductor_prims

T, aten = torch.nn.functional, torch.ops.aten
IDS = torch.tensor([[2, 0, 2], [1, 3, 0]])
RECURRENT = torch.nn.GRU(6, 3, batch_first=True).double().requires_grad_(False)


def bits(x):
    n, m = (x * 100).long(), (x[0].abs() * 5).long()
    logic = (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor)
    shifts = (torch.bitwise_left_shift, torch.bitwise_right_shift)
    pairs = ((n, m), (n, 3), (-77, m))
    return [function(a, b) for function in logic + shifts for a, b in pairs] + [n << m, n << 2, n >> m, n >> 2]


def batch_norms(x):
    mean, var = x[0, :, 0, 0].detach(), x[1, :, 0, 0].detach().exp()
    results = []
    for training in (False, True):
        running = mean.clone(), var.clone()
        results += [T.batch_norm(x, *running, training=training), *running]
    return results


def fills(x):
    unset = torch.empty_strided((2, 3), (1, 2)), torch.empty_permuted((2, 3), (1, 0))
    return [x.clone().fill_(x[0, 0, 0, 0]), x.index_fill(1, IDS[0], x[1, 1, 1, 1]), *(y.fill_(2) for y in unset)]


def decomposed(x):
    """As a program holds them that PyTorch has decomposed before."""
    statistics = x[0, :, 0, 0].detach().clone(), x[1, :, 0, 0].detach().exp()
    return [
        aten.lift_fresh_copy(x.detach()),
        torch.ops.prims.convert_element_type(x.detach(), torch.float32),
        aten._unsafe_index(x, [None, IDS]),
        aten._adaptive_avg_pool2d(x, [2, 4]),
        aten._adaptive_avg_pool3d(x, [2, 2, 4]),
        aten._native_batch_norm_legit(x, None, None, *statistics, True, 0.1, 1e-5)[0],
        aten.div.Scalar_mode(x, 0.3, rounding_mode="floor"),
        aten.floor_divide.Scalar(x.detach(), 0.3),
        aten.nll_loss(x[0, 0, :3], IDS[0]),
    ]


# Each is a function of float64 of (2, 4, 5, 6).
EXACT = {
    "a fused multiply-add": lambda x: [torch._inductor.inductor_prims.fma(x, x.sin(), x)],
    "special": lambda x: [
        torch.special.erfcx(x),
        torch.special.log_ndtr(x),
        torch.special.ndtri(x.sigmoid()),
        torch.special.xlog1py(x, x.flip(0).exp()),
        torch.special.zeta(x.detach().exp() + 1, x.flip(0).exp()),
    ],
    "numbers as operands": lambda x: [x.detach() // 0.3, torch.remainder(5, x.detach()), torch.copysign(x, -1)],
    "bits": bits,
    "padding": lambda x: [
        T.pad(x, (2, 1, 0, 3), "reflect"),
        *(T.pad(x, (2, 1, 0, -1, 1, 1), mode) for mode in ("reflect", "replicate")),
    ],
    "fills": fills,
    "decomposed": decomposed,
    "scatters": lambda x: [
        x[0, 0].scatter(0, IDS, 2.5),
        x[0, 0].detach().scatter(1, IDS, 2.5, reduce="multiply"),
        x[0, 0].detach().scatter(1, IDS, x[1, 1].detach(), reduce="add"),
    ],
    "labels": lambda x: [T.one_hot(IDS, 5), torch.searchsorted(x[0, 0].sort()[0], x[1, 0].contiguous())],
    "batch norm": batch_norms,
    "recurrence": lambda x: list(RECURRENT(x[0])),
    "reductions": lambda x: [x.prod(1), (x > 2).any(), x.median()],
    "matrices": lambda x: [torch.linalg.det(x[..., :5]), torch.linalg.inv(x[..., :5])],
    "systems": lambda x: [
        torch.linalg.solve(x[..., :5], x),
        torch.linalg.solve(x[..., :5], x[..., 5]),
        torch.linalg.solve(x[0, 0, :, :5], x.mT, left=False),
        torch.linalg.solve_triangular(x[..., :5], x, upper=True),
        torch.linalg.solve_triangular(x[..., :5], x.mT, upper=False, left=False, unitriangular=True),
    ],
    "frequencies": lambda x: [x * torch.fft.fftfreq(6, 0.5), x[..., :4] * torch.fft.rfftfreq(6), torch.fft.fftfreq(5)],
    "factors": lambda x: [
        torch.linalg.cholesky(x @ x.mT, upper=True),
        *torch.linalg.cholesky_ex(x @ x.mT),
        *torch.linalg.inv_ex(x @ x.mT),
        torch.linalg.slogdet(x[..., :5]).sign.detach(),
        torch.linalg.slogdet(x[..., :5]).logabsdet,
    ],
    "windows": lambda x: [
        T.fold(x.flatten(2)[..., :12], (4, 6), 2, (1, 2)),
        T.max_pool1d(x[0], 2),
        T.max_pool2d(x, 2),
        T.max_pool3d(x, 2),
    ],
    "resizing": lambda x: [
        T.interpolate(x, (7, 4)),
        T.interpolate(x, (7, 4), mode="nearest-exact"),
        T.interpolate(x[0], 9, mode="nearest-exact"),
        *(T.interpolate(x, (7, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
    ],
    "bags": lambda x: [torch.embedding_bag(x[0, 0], IDS.flatten(), IDS.new_tensor([0, 2]))[0]],
    "squeeze": lambda x: [x[:1, :, :1].squeeze()],
}

# Each is a function of 0.3 in all of (20000, 2).
RANDOM = {
    "normal": lambda p: [
        torch.normal(p, 2 * p),
        torch.normal(p, 2.0),
        torch.normal(1.0, p),
        torch.normal(1.0, 2.0, p.shape),
        torch.randn(p.shape),
        torch.randn_like(p),
        p.clone().normal_(1, 2),
    ],
    "uniform": lambda p: [torch.rand(p.shape), torch.rand_like(p), p.clone().uniform_(-1, 3)],
    "coins": lambda p: [
        torch.bernoulli(p),
        torch.bernoulli(p, 0.8),
        p.clone().bernoulli_(1 - p),
        T.dropout(p, 0.25),
        torch.multinomial(p * torch.tensor([1, 3]), 1),
    ],
    "integers": lambda p: [torch.randint(3, p.shape), torch.randint(-2, 1, p.shape), torch.randperm(len(p))],
}
