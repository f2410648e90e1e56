"""The loops of other libraries, with the backend and without, on tiny models."""

import string

import pytest
import torch
from torch.nn import functional as T

import staticgraph as sg
from tests.test_examples import example, figures  # noqa: F401
from tests.torch_import.twins import Net

# ./dev torch installs them.
transformers, lightning = pytest.importorskip("transformers"), pytest.importorskip("lightning")


def test_the_example_with_trainer(example, tmp_path):  # noqa: F811
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "statement", "is", *string.ascii_lowercase]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    plain = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    config = transformers.BertConfig(
        vocab_size=len(words), problem_type="single_label_classification", **sizes, **plain
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    ours, theirs = (example("with_trainer.py", "--model", tmp_path, "--steps", 8, *more) for more in ([], ["--eager"]))
    assert figures("held-out loss", ours) == pytest.approx(figures("held-out loss", theirs), abs=2e-4)
    assert "and their gradient" in ours
    assert "PyTorch  " not in ours


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(lambda net, x: net.b(net.norm(net.a(x)).relu()), norm=torch.nn.BatchNorm1d(4))

    def training_step(self, x):
        return T.mse_loss(self.net(x), x.sin())

    def validation_step(self, x):
        self.log("error", self.training_step(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


@pytest.mark.filterwarnings("ignore:.*workers")
def test_lightning():
    def fit(compiles):
        torch.manual_seed(0)
        model, batches = Regressor(), torch.utils.data.DataLoader(torch.randn(29, 4), 8)
        if compiles:
            model.net.compile(backend="staticgraph")
        alone = [
            pytest.importorskip("lightning.pytorch.plugins.environments").LightningEnvironment()
        ]  # Or it looks for an MPI job.
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", plugins=alone, accumulate_grad_batches=2, gradient_clip_val=0.5, **quiet
        )
        trainer.fit(model, batches, batches)
        return model.state_dict(), trainer.callback_metrics

    torch.compiler.reset()
    with sg.watch_torch() as report:
        torch.testing.assert_close(fit(True), fit(False))
    assert {part.has_backward for part in report.parts} == {False, True}
    assert not report.left
