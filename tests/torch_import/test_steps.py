"""``sg.compile_torch`` beside PyTorch's own training loop."""

import copy
import functools
import io
import random

import pytest
import torch

import staticgraph as sg
from tests.torch_import import twins

nn, T = torch.nn, torch.nn.functional


def classify(model, x, y):
    return T.cross_entropy(model(x), y)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()


def batch(n=5):
    return torch.randn(n, 4, dtype=torch.float64), torch.randint(3, (n,))


def eager(model, optimizer, loss_fn, clip_norm=None):
    def step(*args):
        optimizer.zero_grad()
        loss = loss_fn(model, *args)
        loss.backward()
        if clip_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        return loss.detach()

    return step


class Pair:
    """The same run on both engines."""

    def __init__(self, model, make=torch.optim.Adam, loss_fn=classify, clip_norm=None, backend="numpy"):
        self.models = model, copy.deepcopy(model)
        self.optimizers = [make(list(own.parameters())) for own in self.models]
        self.ours = sg.compile_torch(model, self.optimizers[0], loss_fn, clip_norm=clip_norm, backend=backend)
        self.theirs = eager(self.models[1], self.optimizers[1], loss_fn, clip_norm)

    def step(self, *args):
        torch.testing.assert_close(self.ours(*args), self.theirs(*args))
        torch.testing.assert_close(*(model.state_dict() for model in self.models))
        torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in self.optimizers))

    def change(self, action):
        for model, optimizer in zip(self.models, self.optimizers):
            action(model, optimizer)
        self.step(*batch())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.3)}),
        ("AdamW", {"fused": True}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("RAdam", {"weight_decay": 0.1}),
        ("Adamax", {"maximize": True}),
        ("Adadelta", {"rho": 0.5}),
        ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.1}),
    ],
)
def test_optimizers_with_groups_a_scheduler_and_new_sizes(kind, options):
    def make(weights):
        return getattr(torch.optim, kind)(
            [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.03}], 0.1, **options
        )

    pair, functions = Pair(network(), make, clip_norm=0.5), set()
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(own, [0.1, 0.03], 9, cycle_momentum=kind not in ("Adagrad", "Adadelta"))
        for own in pair.optimizers
    ]
    for size in (5, 5, 3, 8, 5, 5, 5):
        pair.step(*batch(size))
        functions.add(pair.ours.function)
        for scheduler in schedulers:
            scheduler.step()
    assert len(functions) == 1


def test_what_the_user_changes_between_calls_takes_effect(backend):
    pair, other = Pair(network(), backend=backend), network().state_dict()
    pair.change(lambda model, _: model[0].requires_grad_(False))
    pair.change(lambda model, _: model[0].weight.data.mul_(0.5))
    pair.change(lambda model, _: model.load_state_dict(other))
    pair.change(lambda model, _: model.eval().requires_grad_(True))
    pair.change(lambda model, _: setattr(model[3].weight, "data", other["3.weight"].clone()))
    pair.change(lambda model, _: setattr(model[1], "eps", 0.5))
    pair.change(lambda model, _: model.__setitem__(2, nn.Sigmoid()))
    pair.change(lambda _, optimizer: optimizer.state.clear())
    pair.change(lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.3))


def test_a_number_that_the_loss_reads_is_watched():
    settings = {"scale": 1.0}
    pair = Pair(network(), torch.optim.SGD, lambda *args: classify(*args) * settings["scale"])
    pair.step(*batch())
    pair.change(lambda *_: settings.update(scale=3.0))


@pytest.mark.parametrize("engines", [(sg.compile_torch, eager), (eager, sg.compile_torch)], ids=["out", "in"])
def test_a_saved_run_resumes_on_the_other_engine(engines):
    unbroken, batches, file = network(), [batch() for _ in range(4)], None
    list(map(eager(unbroken, torch.optim.AdamW(unbroken.parameters(), 0.1), classify), *zip(*batches)))
    for engine, part in zip(engines, (batches[:2], batches[2:])):
        optimizer = torch.optim.AdamW((model := network()).parameters(), 0.1)
        for owner, state in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())) if file else ()):
            owner.load_state_dict(state)
        list(map(engine(model, optimizer, classify), *zip(*part)))
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict())


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 7)
        self.lstm, self.gru = nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True), nn.GRU(4, 4, batch_first=True)
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.encoder, self.head.weight = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False), self.embed.weight

    def forward(self, ids):
        h = self.gru(self.lstm(self.embed(ids))[0])[0]
        mask = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        return self.head(self.encoder(h, mask)).transpose(1, 2)


def test_sequences_of_any_length_are_traced_once(backend):
    pair, functions = Pair(Sequences().double(), functools.partial(torch.optim.SGD, lr=0.1), backend=backend), set()
    for shape in ((3, 5), (2, 9)):
        pair.step(torch.randint(7, shape), torch.randint(7, shape))
        functions.add(pair.ours.function)
    assert len(functions) == 1


def test_python_that_looks_at_a_size_is_traced_for_each_outcome():
    def loss_fn(model, x, y):
        return classify(model, x, y) * (2 if len(x) > 5 else 1) * (3 if x.shape[0] % 2 else 1) / x.shape[0] ** 0.5

    pair = Pair(network().eval(), loss_fn=loss_fn)
    for size in (4, 8, 7, 2, 1):
        pair.step(*batch(size))


def test_a_length_that_python_loops_over_beside_a_free_batch():
    def loss_fn(model, x):
        return sum(model(x[:, time]).square().mean() for time in range(x.shape[1]))

    pair = Pair(network(), loss_fn=loss_fn)
    for shape in ((5, 3, 4), (6, 2, 4), (7, 2, 4), (5, 4, 4)):
        pair.step(torch.randn(shape, dtype=torch.float64))


def test_a_constant_that_is_made_while_tracing():
    def loss_fn(model, x, y):
        return classify(model, x / torch.sqrt(torch.tensor(3.0, dtype=x.dtype) * 2), y)

    Pair(network(), loss_fn=loss_fn).step(*batch())


def test_distributions(monkeypatch):
    monkeypatch.setattr(
        torch.distributions.Distribution, "_validate_args", True
    )  # torch.compile turns it off for good.

    def loss_fn(model, x, y):
        h, D = model(x), torch.distributions
        choice, normal = D.Categorical(logits=h), D.Normal(h, h.exp())
        return (choice.entropy() - choice.log_prob(y)).mean() + D.kl_divergence(normal, D.Normal(0.0, 1.0)).mean()

    pair = Pair(network(), loss_fn=loss_fn)
    pair.step(*batch(5))
    pair.step(*batch(7))
    with pytest.raises(ValueError, match="scale"):  # Eager code still checks.
        torch.distributions.Normal(0.0, -1.0)


def test_gradients_stop_where_pytorchs_do():
    def loss_fn(model, x, y):
        scores = model(x)
        with torch.no_grad():
            teacher = model(x * 2).softmax(1)
        changed = scores.clone()
        changed[:, 0].mul_(2)
        changed[changed > 0.3] = 0
        return (scores * teacher + changed * scores.detach().exp() + scores * scores.data).sum()

    pair = Pair(network(), loss_fn=loss_fn)
    pair.step(*batch())


def test_evaluation_takes_and_returns_trees():
    model, (x, _) = network().eval(), batch()
    step = sg.compile_torch(model, None, lambda own, data, *, k: {"top": own(data["x"]).topk(k)[1], "k": k})
    for k in (1, 2):
        torch.testing.assert_close(step({"x": x}, k=k), {"top": model(x).topk(k)[1], "k": k})
    assert step.function.plan(batch=5).peak_bytes > 0


def test_a_bad_label_changes_nothing():
    pair, (x, y) = Pair(network()), batch()
    with pytest.raises(sg.BoundsError):
        pair.ours(x, y + 3)
    assert not pair.optimizers[0].state
    pair.step(x, y)


@pytest.mark.parametrize(
    ("loss_fn", "complaint"),
    [
        (lambda model, x, y: model(x).sum() if x.sum() > 0 else model(x).mean(), "depends on the data"),
        (lambda model, x, y: model(x)[model(x) > 0].sum(), "depends on the data"),
        (lambda model, x, y: torch.linalg.svdvals(model(x)).sum(), "svd.*not supported"),
        (lambda model, x, y: (h := model(x)).register_hook(print) and h.sum(), "register_hook"),
        (lambda model, x, y: model(x).sum() * random.random(), "random numbers"),
        (lambda model, x, y: model(x).to(torch.uint16).sum() * model(x).sum(), "uint16"),
    ],
)
def test_refusals_name_the_line_and_a_way_out(loss_fn, complaint, capsys):
    with pytest.raises(sg.Error, match=f"test_steps.py:{loss_fn.__code__.co_firstlineno}: .*{complaint}.*backend"):
        Pair(network(), loss_fn=loss_fn).ours(*batch())
    assert "def forward" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "loss_fn", "complaint"),
    [
        (torch.optim.Rprop, classify, "Rprop.step is not supported, but AdamW"),
        (torch.optim.SGD, lambda model, x, y: model(x), "no loss of one float"),
        (torch.optim.SGD, lambda model, x, y: {"a": model(x).sum(), "b": model(x).mean()}, "none is called 'loss'"),
        (torch.optim.SGD, lambda model, x, y: x.sum(), "no tensor that requires a gradient"),
    ],
)
def test_what_the_short_form_cannot_train(make, loss_fn, complaint):
    with pytest.raises(sg.Error, match=complaint):
        Pair(network(), make, loss_fn).ours(*batch())


def test_the_entry_called_loss_is_what_a_dict_trains():
    def loss_fn(model, x):
        penalty = model.weight.square().sum()
        return {"penalty": penalty, "loss": model(x).sum() + penalty}

    model = nn.Linear(4, 1)
    before = model.bias.item()
    sg.compile_torch(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)(torch.ones(5, 4))
    assert model.bias.item() == pytest.approx(before - 0.1 * 5)


@pytest.mark.parametrize("additive", [False, True])
def test_an_encoder_in_evaluation_gives_zeros_for_padding_only_where_pytorch_does(additive):
    masks = torch.tensor([[[0, 0, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 1]], [[0, 1, 1], [0, 0, 1]]]).bool()

    def make():
        layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(4)).eval()
        step = torch.no_grad()(lambda x, mask: encoder(x, src_key_padding_mask=mask * -1e9 if additive else mask))
        return twins.Program(step, [], lambda call: (torch.randn(2, 3, 4), masks[call % 3]))

    twins.agrees(make)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("labels", [[2, 1, -1, 0], [[2, 0, -1, 1], [-1, 0, 0, 0], [3, 3, 1, 0]]], ids=["lone", "batch"])
def test_a_margin_loss_ends_its_labels_at_the_first_negative_one(labels, reduction):
    def step(x, y):
        loss = T.multilabel_margin_loss(x.requires_grad_(), y, reduction=reduction)
        return loss.detach(), torch.autograd.grad(loss.sum(), x)

    y = torch.tensor(labels)
    twins.agrees(lambda: twins.Program(step, [], lambda call: (torch.randn(y.shape), y)))


@pytest.mark.parametrize(
    ("function", "raised"), [(lambda x: {}["key"], "KeyError\\('key"), (lambda x: x @ x[1:], "RuntimeError")]
)
def test_an_error_in_the_users_code_is_named(function, raised):
    with pytest.raises(sg.Error, match=f"test_steps.py:{function.__code__.co_firstlineno} raises {raised}"):
        sg.compile_torch(function)(torch.ones(3))
