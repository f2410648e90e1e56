import io
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import nn
from tests.runtime.models import batch, classifier, training


class Chain(nn.Module):
    def __init__(self, **layers):
        vars(self).update(layers)


def assert_holds(module, expected):
    state = module.state_dict()
    assert state.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(state[name], array, name)


def random_arrays(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.5, 1.5, shape).astype("f4") for name, shape in shapes.items()}


def save_npz(path, arrays):
    with open(path, "wb") as file:  # As Chainer does, so the name gets no extension.
        np.savez_compressed(file, **arrays)
    return path


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(3), (2, 4, 2)),
        (lambda: nn.Linear(3, nobias=True), (2, 4)),
        (lambda: nn.Convolution2D(None, 6, 3, groups=2), (2, 4, 5, 5)),
        (lambda: nn.ConvolutionND(1, None, 2, 3), (2, 4, 5)),
        (lambda: nn.Deconvolution2D(None, 6, 2, groups=2), (2, 4, 3, 3)),
        (lambda: nn.LocalConvolution2D(None, 2, ksize=(2, 3), stride=2), (2, 3, 7, 8)),
        (lambda: nn.Sequential(nn.SRU(), lambda h, c, last: h), (2, 3, 4)),
        (lambda: nn.BatchNormalization(use_gamma=False), (2, 3, 4)),
        (nn.LayerNormalization, (2, 5)),
    ],
)
def test_layer_without_a_size_takes_it_from_the_file(make, shape, tmp_path):
    x, saved, loaded = sg.input("x", shape), make(), make()
    y = saved(x)
    saved.load_state_dict(random_arrays({name: array.shape for name, array in saved.state_dict().items()}))
    saved.save(tmp_path / "weights", {"note": "é"})
    assert loaded.load(tmp_path / "weights") == {"note": "é"}
    assert [name for name, _ in loaded.named_parameters()] == [name for name, _ in saved.named_parameters()]
    both = sg.compile([x], [y, loaded(x)], backend="numpy", optimize=False)
    np.testing.assert_array_equal(*both(random_arrays({"x": shape})["x"]))


def test_failed_load_leaves_layers_waiting_and_the_seed_unspent():
    state = training("numpy")[1].state_dict()
    sg.seed(0)
    model = classifier()
    with pytest.raises(sg.Error, match=r"(?s)missing: weights that give layer 4 \(Linear\).*0.b is stored as"):
        model.load_state_dict({name: array for name, array in state.items() if name != "4.W"} | {"0.b": np.ones(9)})
    with pytest.raises(sg.Error, match="no weights yet"):
        model.parameters()
    model(sg.input("x", (1, 4)), train=True)
    assert_holds(model, state)


def test_state_dict_converts_widths_but_not_kinds():
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"W": np.array([[1, 2]], ">f8"), "b": [0.5]})
    with pytest.raises(sg.Error, match="b is stored as int64"):
        layer.load_state_dict({"W": np.zeros((1, 2)), "b": np.zeros(1, "i8")})
    assert_holds(layer, {"W": [[1, 2]], "b": [0.5]})


def test_module_takes_its_weights_from_the_state_of_a_step(tmp_path):
    step, trained, _ = training("numpy")
    step(*batch(0))
    step.save_state(tmp_path / "state")
    (model := classifier()).load(tmp_path / "state")
    assert_holds(model, trained.state_dict())
    (head := nn.Linear(3)).load(tmp_path / "state", prefix="4")
    assert_holds(head, trained[4].state_dict())
    with pytest.raises(sg.Error, match="unexpected: 4.W"):
        nn.Sequential(nn.Linear(5), nn.BatchNormalization()).load(tmp_path / "state")


def test_module_finds_state_that_the_user_named(tmp_path):
    sg.compile([], sg.parameter([1.0, 2.0], "gain"), backend="numpy").save_state(tmp_path / "state")
    (model := Chain(scale=sg.parameter([0.0, 0.0], "gain"))).load(tmp_path / "state")
    assert_holds(model, {"scale": [1, 2]})


NORM = {"gamma": 3, "beta": 3, "avg_mean": 3, "avg_var": 3}


@pytest.mark.parametrize("prefix", ["", "predictor/", "updater/model:main/predictor/"])
def test_chainer_chain(prefix, tmp_path):
    arrays = random_arrays({"l1/W": (3, 4), "l1/b": 3, "blocks/0/W": (2, 3)} | {f"bn/{k}": n for k, n in NORM.items()})
    stored = {prefix + key: array for key, array in (arrays | {"bn/N": np.array(0)}).items()}
    if prefix.startswith("updater"):
        stored |= {"updater/optimizer:main/predictor/l1/W/m": np.ones((3, 4)), "extensions/x": np.array(None)}
    model = Chain(l1=nn.Linear(3), bn=nn.BatchNormalization(3), blocks=[nn.Linear(2, nobias=True)])
    model.load(save_npz(tmp_path / "snapshot_iter_9", stored))
    assert_holds(model, {key.replace("/", "."): array for key, array in arrays.items()})


@pytest.mark.parametrize("keys", [("0/W", "1/W", "2/0/W", "2/1/W"), ("0/W", "2/W", "4/1/W", "4/2/W")])
def test_a_chain_list_may_number_only_its_links(keys, tmp_path):
    arrays = random_arrays(dict.fromkeys(keys, (2, 2)))
    a, b, c, d = (nn.Linear(2, nobias=True) for _ in range(4))
    model = nn.Sequential(a, F.relu, b, nn.Dropout(), nn.Sequential(F.tanh, c, d))
    model.load(save_npz(tmp_path / "model.npz", arrays), saved_as="ChainList")
    assert_holds(model, dict(zip(("0.W", "2.W", "4.1.W", "4.2.W"), arrays.values())))


def test_state_dict_saved_by_numpy_keeps_its_order(tmp_path):
    arrays = random_arrays({f"{place}.W": (2, 2) for place in range(4)})
    model = nn.Sequential(*(nn.Linear(2, nobias=True) for _ in range(4)))
    model.load(save_npz(tmp_path / "state.npz", arrays))
    assert_holds(model, arrays)


def test_batch_counters_of_pytorch_are_ignored(tmp_path):
    arrays = random_arrays({f"0.{name}": size for name, size in NORM.items()})
    stored = arrays | {"0.num_batches_tracked": np.array(7)}
    safetensors.numpy.save_file(stored, tmp_path / "weights")
    models = [nn.Sequential(nn.BatchNormalization()) for _ in range(3)]
    models[0].load_state_dict(stored)
    models[1].load(tmp_path / "weights")
    models[2].load(save_npz(tmp_path / "weights.npz", stored))
    for model in models:
        assert_holds(model, arrays)
    own = Chain(num_batches_tracked=sg.state(np.array(0)))
    own.load_state_dict({"num_batches_tracked": 7})
    assert_holds(own, {"num_batches_tracked": 7})


def flip(path, position, mask):
    content = bytearray(path.read_bytes())
    content[position] ^= mask
    path.write_bytes(content)


def test_checkpoint_with_a_flipped_bit_in_a_weight_is_refused(tmp_path):
    path = tmp_path / "layer.safetensors"
    nn.Linear(4, 4, nobias=True, initialW=0.5).save(path)
    flip(path, path.read_bytes().rindex(np.float32(0.5).tobytes()) + 3, 0x40)  # 0.5 becomes 1.7e38.
    with pytest.raises(sg.FormatError):
        nn.Linear(4, 4, nobias=True).load(path)


@pytest.mark.parametrize(
    ("offset", "mask"), [(8, 0x10), (10, 0x01)], ids=["in the header's length", "in the header's opening brace"]
)
def test_npz_weights_with_a_flipped_bit_are_refused(tmp_path, offset, mask):
    path = tmp_path / "layer.npz"
    np.savez(path, W=np.ones((100, 100), "f4"))
    flip(path, path.read_bytes().index(b"\x93NUMPY") + offset, mask)
    with pytest.raises(sg.FormatError):
        nn.Linear(100, 100, nobias=True).load(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_flipped_bit_in_an_npz_is_refused_or_harmless(save, tmp_path):
    """Some bytes, such as dates, mean nothing. A partial load would not miss a member that the damage hides."""
    arrays, path = random_arrays({"W": (2, 2), "b": 2}), tmp_path / "layer.npz"
    save(path, **arrays)
    whole, layer = path.read_bytes(), nn.Linear(2, 2)
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(whole)):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(damaged)
            try:
                layer.load(path, partial=True)
            except sg.FormatError:
                continue
            assert_holds(layer, arrays)
            layer = nn.Linear(2, 2)


def test_damage_to_the_header_of_a_long_npz_member_is_refused(tmp_path):
    """A shorter header shifts the values, and leaves the end of the member, where its CRC is checked, unread."""
    path = tmp_path / "layer.npz"
    np.savez(path, W=np.ones((100, 100), "f4"))
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(b"NUMPY") + 7] ^= 0x10
    path.write_bytes(damaged)
    with pytest.raises(sg.FormatError, match="CRC"):
        nn.Linear(100, 100, nobias=True).load(path)


def test_snapshot_of_several_models_names_them(tmp_path):
    arrays = random_arrays({"updater/model:gen/W": (2, 2), "updater/model:dis/W": (2, 2)})
    layer, path = nn.Linear(2, nobias=True), save_npz(tmp_path / "snapshot", arrays)
    with pytest.raises(sg.FormatError, match="prefix='updater/model:dis' or 'updater/model:gen'"):
        layer.load(path)
    layer.load(path, prefix="updater/model:gen")
    assert_holds(layer, {"W": arrays["updater/model:gen/W"]})


def test_one_of_several_chainer_models_needs_a_prefix(tmp_path):
    arrays = random_arrays({"gen/l/W": (2, 2), "dis/l/W": (2, 2)})
    model, path = Chain(l=nn.Linear(2, 2, nobias=True)), save_npz(tmp_path / "both.npz", arrays)
    with pytest.raises(sg.Error, match="unexpected: dis.l.W"):
        model.load(path)
    model.load(path, prefix="dis/")
    assert_holds(model, {"l.W": arrays["dis/l/W"]})


def test_npz_with_objects_or_false_sizes_is_refused(tmp_path):
    layer = nn.Linear(2, 2, nobias=True)
    before = layer.state_dict()
    with pytest.raises(sg.FormatError, match="Python objects"):
        layer.load(save_npz(tmp_path / "objects", {"W": np.array(None)}))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2, 10**13)})
    with zipfile.ZipFile(tmp_path / "false", "w") as archive:
        archive.writestr("W.npy", header.getvalue())
    with pytest.raises(sg.FormatError, match="holds 0 bytes, but its header claims"):
        layer.load(tmp_path / "false")
    with pytest.raises(sg.FormatError, match="missing: W"):
        layer.load(save_npz(tmp_path / "empty", {}))
    assert_holds(layer, before)
