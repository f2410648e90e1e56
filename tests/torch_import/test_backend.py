"""``torch.compile(backend="staticgraph")`` beside eager PyTorch."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as T
from torch.utils.checkpoint import checkpoint

import staticgraph as sg
from tests.torch_import.twins import Net, contents, mlp


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="staticgraph", options=options)


def descend_once(run, net):
    sum(y.square().sum() for y in torch.utils._pytree.tree_leaves(run(torch.randn(5, 4))) if y.requires_grad).backward()


def agrees(net, use=descend_once, left=(), calls=2, **options):
    """``use(run, net)`` leaves the same behind on both engines, and PyTorch runs just the operators ``left``."""
    seen = []
    with sg.watch_torch() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for own, wrap in ((copy.deepcopy(net), lambda own: own), (net, lambda own: compiled(own, **options))):
            torch.manual_seed(1)
            run = wrap(own)
            seen.append([contents([use(run, own), own], gradients=True) for _ in range(calls)])
    torch.testing.assert_close(seen[1], seen[0], rtol=2e-4, atol=2e-5)
    assert report.parts
    assert {own.name for own in report.left} == set(left), str(report)
    said = [str(own.message) for own in caught if "staticgraph" in str(own.message)]
    assert len(said) == bool(left)
    assert all(name in said[0] for name in left)
    return report


def convolutions():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Conv2d(16, 8, 3, 2), nn.Tanh()
    return Net(lambda net, x: net.layers(x), layers=nn.Sequential(*layers))


@pytest.mark.parametrize(
    "options", [{}, {"backend": "numpy"}, {"optimize": False}, {"check_numerics": True}, {"memory_limit": 6e6}], ids=str
)
def test_several_calls_of_several_sizes_before_one_backward_pass(options):
    def use(run, net):
        xs = [torch.randn(size, 3, 40, 40, requires_grad=True) for size in (7, 3, 7, 8)]
        ys = [run(x) for x in xs]
        sum((y * torch.randn_like(y)).mean() for y in ys).backward()
        return xs, ys

    agrees(convolutions(), use, **options)


def test_accumulation_an_optimizer_and_evaluation():
    def use(run, net):
        optimizer = torch.optim.LBFGS(net.parameters(), 0.1, max_iter=2)
        xs = torch.randn(2, 4, 3, 12, 12)

        def closure():
            optimizer.zero_grad()
            losses = [run(x).square().mean() for x in xs]
            for loss in losses:
                loss.backward()
            return sum(losses)

        net.train()
        optimizer.step(closure)
        net.eval()
        with torch.no_grad():
            plain = run(xs[0])
        with torch.inference_mode():
            return plain, run(xs[1]).clone().tolist()

    agrees(convolutions().double().float(), use)


def two_heads(net, x):
    h = net.a(x)
    return h.sum(1), (net.b(h) * 0).abs().sqrt(), net.c(x)


@pytest.mark.parametrize("picks", [[0], [2], [0, 2]], ids=str)
def test_an_unused_result_gives_no_gradient_and_no_nan(picks):
    def use(run, net):
        ys = run(torch.randn(5, 4))
        sum(ys[pick].sum() for pick in picks).backward()

    agrees(Net(two_heads, c=nn.Linear(4, 1)), use)


def test_backward_passes_that_keep_the_graph_or_share_none_of_it():
    def use(run, net):
        first, _, last = run(torch.randn(5, 4))
        first.sum().backward(retain_graph=True)
        first.square().sum().backward(retain_graph=True)
        last.sum().backward()
        first.sin().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.sum().backward()

    agrees(Net(two_heads, c=nn.Linear(4, 1)), use)


def test_a_second_derivative():
    def use(run, net):
        x = torch.randn(3, 3, 8, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        slope.square().mean().backward()
        return x

    agrees(convolutions(), use)


@pytest.mark.parametrize("layer", [T.dropout, lambda x: Reversed.apply(x)])
def test_a_second_derivative_that_would_be_wrong_is_refused(layer):
    x = torch.randn(5, 4, requires_grad=True)
    with pytest.raises(sg.ArgumentError, match="second derivative"):
        torch.autograd.grad(compiled(lambda x: layer(x).tanh())(x).sum(), x, create_graph=True)


def test_each_backward_pass_has_the_mask_of_its_own_call():
    run = compiled(lambda x: (T.dropout(x), x.sum()))
    xs = [torch.ones(300, 200, requires_grad=True) for _ in range(2)]
    ys = [run(x)[0] for x in xs]
    sum(ys).sum().backward()
    assert not ys[0].equal(ys[1])
    assert all(x.grad.equal(y) for x, y in zip(xs, ys))
    draws = [(torch.manual_seed(5), run(xs[0])[0])[1] for _ in range(2)]
    assert draws[0].equal(draws[1])


def test_results_share_memory_and_history_as_in_eager_code():
    def formula(net, x):
        h = net.a(x)
        return h, h[:, :2], h.detach(), x.t(), net.b.weight[0], h.shape[0]

    def use(run, net):
        x = torch.randn(5, 4)
        whole, part, detached, turned, row, count = run(x)
        part.mul_(3)
        assert turned.data_ptr() == x.data_ptr()
        (whole.square().sum() + row.sum()).backward()
        return whole, detached, count

    agrees(Net(formula), use)


def test_an_argument_that_is_changed_in_place_keeps_its_history():
    def formula(net, x):
        x[:, :2] *= net.b(x.detach() + 1)[:, 2:]
        return x.relu_()

    def use(run, net):
        h = net.a(torch.randn(5, 4))
        assert run(h) is h
        h.sum().backward()

    agrees(Net(formula), use)


def test_an_argument_that_is_cleared_passes_no_gradient():
    def use(run, net):
        h = net.a(torch.randn(5, 4))
        run(h)
        h.sum().backward()

    agrees(Net(lambda net, x: x.zero_()), use)


def test_an_argument_or_a_buffer_may_change_before_the_backward_pass():
    def use(run, net):
        h = net.a(torch.randn(9000, 4))
        h += run(h)
        net.queue += 1
        h.mean().backward()

    formula = lambda net, x: net.b(x.relu()) * net.queue.clone()  # noqa: E731
    agrees(Net(formula, queue=nn.Buffer(torch.randn(9000, 4))), use)


def test_a_weight_that_has_changed_before_the_backward_pass_is_refused():
    net = mlp(4, 5, 2)
    loss = compiled(net)(torch.randn(5, 4)).sum()
    with torch.no_grad():
        net[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"2\.weight.*inplace"):
        loss.backward()


def test_a_detached_argument_leads_nowhere():
    def use(run, net):
        h = torch.randn(5, 4)
        for _ in range(3):
            h = run(h)
            h.sum().backward()

    agrees(Net(lambda net, x: net.a(x.detach()).tanh()), use)


def test_a_frozen_weight_that_is_written_takes_effect():
    def use(run, net):
        descend_once(run, net)
        net.b.weight.data.mul_(2)

    net = Net()
    net.b.requires_grad_(False)
    agrees(net, use, calls=3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gy):
        return -gy


def in_modes(net, x):
    h = net.a(x).tanh()
    with torch.no_grad():
        scale = torch.linalg.svdvals(h * 2 + 1)[:1] * 2 + 1
    with torch.autocast("cpu", enabled=False):
        h = (h * scale).sin()
    return net.b(h).exp()


def around_views(net, x):
    h = net.a(x) * 2
    q, k = h.chunk(2, 1)
    kept = torch.zeros_like(h)
    kept[:, :2] = torch.linalg.qr(q).Q * k
    return net.b(kept.add_(h)).view(x.size(0), 2, -1), k


FORMULAS = {
    "a function of one's own": (lambda net, x: (Reversed.apply(net.a(x)), net.b(x)), ()),
    "a checkpoint": (lambda net, x: checkpoint(net.b, net.a(x).tanh(), use_reentrant=False), ()),
    "a branch on a value": (lambda net, x: net.b(h).tanh() if (h := net.a(x)).sum() > 0 else h * 2, ()),
    "a mask": (lambda net, x: net.b(net.a(x)[x[:, 0] > x[:, 0].mean()]), ()),
    "no gradient through rounding": (lambda net, x: net.a(x).round() + torch.zeros_like(net.b.bias), ()),
    "data": (lambda net, x: net.a(x) * net.b.bias.data.mul_(0.5), ()),
    "a mapped function": (lambda net, x: torch.vmap(torch.outer)(net.a(x), x), ()),
    "complex numbers": (lambda net, x: net.b(torch.fft.fft(net.a(x).tanh()).abs()).exp(), ()),
    "the parts of a spectrum": (lambda net, x: ((z := torch.fft.fft(net.a(x))).real, net.b(z.imag)), ()),
    "a complex value across parts": (
        lambda net, x: net.b((torch.fft.fft(net.a(x).tanh()) * torch.linalg.svdvals(x)).abs()).exp(),
        ("fft_fft", "linalg_svdvals", "mul", "abs"),
    ),
    "modes": (in_modes, ("linalg_svdvals",)),
    "views across parts": (around_views, ("linalg_qr",)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas(name):
    formula, left = FORMULAS[name]
    agrees(Net(formula), left=left, backend="numpy")


def test_pytorch_makes_a_complex_result_and_takes_a_complex_argument():
    def formula(x, z):
        return torch.fft.rfft(x.tanh() * 2), (z * 2).abs().exp().sin()

    args = torch.randn(5, 4), torch.randn(3, dtype=torch.cfloat)
    with pytest.warns(RuntimeWarning, match="fft_rfft"):
        torch.testing.assert_close(compiled(formula)(*args), formula(*args))


def test_a_checkpoint_updates_statistics_once():
    norm = nn.BatchNorm1d(4)
    twin, x = copy.deepcopy(norm), torch.randn(5, 4)
    compiled(lambda x: checkpoint(lambda x: Reversed.apply(norm(x)), x, use_reentrant=False))(x).exp().sum().backward()
    Reversed.apply(twin(x)).exp().sum().backward()
    torch.testing.assert_close(contents(norm, True), contents(twin, True))


def test_hooks():
    net = Net(lambda net, x: (lambda h: (h.register_hook(lambda g: g * 3), net.b(h))[1])(net.a(x)))
    net.b.register_forward_hook(lambda module, given, y: y + 1)
    net.a.register_full_backward_hook(lambda module, given, results: None)

    def use(run, net):
        with net.b.weight.register_hook(lambda g: g.clamp(-0.1, 0.1)):
            descend_once(lambda x: run(x.requires_grad_()), net)

    agrees(net, use, backend="numpy")


@pytest.mark.parametrize("observe", [torch.Tensor.retain_grad, lambda h: h.register_hook(lambda g: None)])
def test_a_hook_that_would_miss_a_gradient_is_refused(observe):
    h, y = compiled(Net(lambda net, x: (h := net.a(x), net.b(h))))(torch.randn(5, 4))
    observe(h)
    with pytest.raises(sg.ArgumentError, match="inside the model"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["retain_grad", "register_hook"])
def test_a_forward_hook_can_observe_a_gradient(name):
    observe = (lambda h: h.retain_grad()) if name == "retain_grad" else lambda h: h.register_hook(torch.neg)

    def use(run, net):
        seen = []
        with net.a.register_forward_hook(lambda module, given, h: (observe(h), seen.append(h))[1]):
            descend_once(run, net)
        return seen[0].grad if seen[0].retains_grad else None

    agrees(
        Net(lambda net, x: net.b(net.a(x).tanh()).exp()),
        use,
        left=[name] * (name == "register_hook"),
        calls=1,
        backend="numpy",
    )


def test_an_optimizer_inside_the_compiled_function():
    net = mlp(4, 5, 2)
    twin, x = copy.deepcopy(net), torch.randn(5, 4)
    with sg.watch_torch() as report:
        for own, wrap in ((net, compiled), (twin, lambda step: step)):
            step = wrap(torch.optim.Adam(own.parameters(), 0.1).step)
            for _ in range(3):
                own(x).sum().backward()
                step()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    assert report.parts
    assert not report.left


def test_a_sparse_gradient_stays_sparse():
    net = Net(lambda net, ids: net.a(net.table(ids)).tanh(), table=nn.Embedding(9, 4, sparse=True))
    with pytest.warns(RuntimeWarning, match="embedding.*sparse"):
        compiled(net)(torch.tensor([1, 5])).sum().backward()
    assert net.table.weight.grad.is_sparse


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_in_our_kernels_at_any_length(kind):
    def use(run, net):
        for length in (6, 9):
            run(torch.randn(length, 3, 4)).square().sum().backward()

    report = agrees(Net(lambda net, x: net.layer(x)[0], layer=kind(4, 8, 2, bidirectional=True)), use)
    assert [part.calls for part in report.parts] == [4]


def test_pytorchs_transformer_is_one_part_in_training_and_in_evaluation():
    def formula(net, x, padding):
        later = nn.Transformer.generate_square_subsequent_mask(7)
        return net.layers(x, x, tgt_mask=later, src_key_padding_mask=padding)

    def use(run, net):
        x, padding = torch.randn(3, 7, 8), torch.arange(7) >= torch.tensor([[7], [4], [2]])
        run.train()(x, padding).sin().sum().backward()
        with torch.no_grad():
            return run.eval()(x, padding)

    net = type("Both", (Net,), {"forward": formula})(layers=nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True))
    report = agrees(net, use, backend="numpy")
    assert len(report.parts) == 2


def test_an_int_argument_is_a_size_of_one_function():
    with sg.watch_torch() as report:
        run, x, functions = (
            compiled(lambda x, count: x[:count].exp().sum(0).expand(count, 4) * 2),
            torch.randn(9, 4),
            set(),
        )
        for count in range(2, 9):
            torch.testing.assert_close(run(x, count), x[:count].exp().sum(0).expand(count, 4) * 2)
            functions.add(report.parts[-1].function)
    assert len(functions) == 1


def test_blocks_that_share_one_trace():
    net = nn.Sequential(*(Net(lambda net, x: x + net.b(net.a(x).tanh())) for _ in range(5)))
    twin, x = copy.deepcopy(net), torch.randn(5, 4)
    for block in net:
        block.compile(backend="staticgraph")
    for own in (net, twin, net, twin):
        own(x).sum().backward()
    torch.testing.assert_close(contents(net, True)[0], contents(twin, True)[0])


def test_a_bad_index_raises_pytorchs_error_and_the_part_goes_on():
    table = nn.Embedding(5, 4)
    run = compiled(lambda ids: table(ids).tanh())
    with pytest.raises(IndexError):
        run(torch.tensor([1, 7]))
    with sg.watch_torch() as report:
        run(torch.tensor([1, 2]))
    assert report.parts
    assert not report.left


def test_gradients_are_stored_where_the_kernels_wrote_them():
    net, seen = mlp(300, 300, 2), []
    net[0].weight.register_hook(lambda g: seen.append(g.data_ptr()))
    compiled(net)(torch.randn(5, 300)).sum().backward()
    assert seen == [net[0].weight.grad.data_ptr()]


def test_a_finished_call_keeps_no_argument():
    run, x = compiled(mlp(4, 5, 2)), torch.randn(5, 4)
    run(x).sum().backward()
    x = torch.randn(5, 4)
    alive, loss = weakref.ref(x), run(x).sum()
    loss.backward()
    del x
    gc.collect()
    assert alive() is None


def test_it_follows_pytorchs_number_of_threads():
    run, before = compiled(mlp(4, 5, 2)), torch.get_num_threads()
    try:
        with sg.watch_torch() as report:
            for count in (1, 3):
                torch.set_num_threads(count)
                run(torch.randn(5, 4))
    finally:
        torch.set_num_threads(before)
    assert [part.function.threads for part in report.parts] == [1, 3]


def test_threads_that_call_one_model():
    net = mlp(200, 300, 200)
    run, xs = compiled(net), [torch.randn(200, 200, requires_grad=True) for _ in range(24)]
    run(xs[0])

    def slope(model, x):
        return torch.autograd.grad(model(x).square().sum(), x)

    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(slope, [run] * len(xs), xs))
    torch.testing.assert_close(got, [slope(net, x) for x in xs])


def test_the_report_and_its_profile():
    report = agrees(Net(lambda net, x: net.b(torch.linalg.qr(net.a(x).tanh()).Q).exp()), left=["linalg_qr"])
    assert [(part.calls, part.has_backward) for part in report.parts] == [(2, True), (2, True)]
    assert "test_backend.py" in str(report)
    assert {kernel.phase for kernel in report.parts[0].profile().kernels} >= {"forward", "backward"}


def test_options_are_checked():
    with pytest.raises(Exception, match="expected options among"):
        compiled(torch.tanh, treads=2)(torch.ones(2))


@pytest.mark.keeps_plans
def test_a_plan_from_the_cache_pauses_too(monkeypatch):
    def use(run, net):
        sum(run(torch.randn(size, 3, 9, 9)).sum() for size in (5, 6, 7)).backward()

    agrees(convolutions(), use)
    torch.compiler.reset()
    monkeypatch.delattr("staticgraph.passes.pipeline.Pipeline.program")
    agrees(convolutions(), use)


def in_new_process(program, tmp_path):
    (tmp_path / "program.py").write_text(program)
    done = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere our kernels have threads of their own")
def test_it_needs_no_import_starts_no_threads_and_survives_a_fork(tmp_path):
    program = """
import os, sys, torch
assert "staticgraph" not in sys.modules
torch.set_num_threads(2)
a = torch.randn(400, 400)
run = torch.compile(lambda x: (x @ x).tanh(), backend="staticgraph")
expected = (a @ a).tanh().numpy()
run(a[:3, :3].clone())
before = len(os.listdir("/proc/self/task"))
assert abs(run(a).numpy() - expected).max() < 1e-3
assert len(os.listdir("/proc/self/task")) <= before
if not os.fork():
    os._exit(int(abs(run(a).numpy() - expected).max() > 1e-3))
assert os.wait()[1] == 0
"""
    in_new_process(program, tmp_path)


def test_two_ranks_give_the_weights_of_one_process(tmp_path):
    program = f"""
import os, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.layers = nn.GRU(8, 600), nn.Sequential(nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2))

    def forward(self, x):
        return self.layers(self.gru(x[None])[0].tanh())

def train(rank, ranks):
    torch.manual_seed(0)
    net = run = Net()
    if ranks > 1:
        store = {(tmp_path / "store").as_uri()!r}
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
        # With small buckets, Dynamo cuts the graph where one is full.
        run = torch.compile(nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1), backend="staticgraph")
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9)
    for size in (8, 8, 12):
        optimizer.zero_grad()
        run(torch.randn(size, 8)[rank::ranks].clone()).square().mean().backward()
        optimizer.step()
    return net.state_dict()

def work(rank):
    import staticgraph as sg
    with sg.watch_torch() as report:
        torch.testing.assert_close(train(rank, 2), train(0, 1))
    assert report.parts and not report.left, str(report)
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""
    in_new_process(program, tmp_path)


def test_a_gradients_memory_is_used_again_only_when_nothing_refers_to_it():
    layer = nn.Linear(256, 256, bias=False)
    compiled = torch.compile(lambda x: layer(x), backend="staticgraph")

    def gradient(value):
        layer.zero_grad()
        compiled(torch.full((1, 256), float(value))).sum().backward()
        return layer.weight.grad

    held = [gradient(0), gradient(1)[3:5], gradient(2).numpy().T[1], gradient(3).detach()]
    addresses = {gradient(9).data_ptr() for _ in range(4)}
    assert len(addresses) == 1 and all((own == value).all() for value, own in enumerate(held))
