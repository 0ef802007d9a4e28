"""A trainer with a PyTorch module, against PyTorch's own training loop."""

import copy

import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onward
from tests.adapters.pytorch import families
from tests.support import blobs, count_stacked, lowered_update, near, weights_of

SGD = onward.optimizer("sgd", 0.1)


def assert_same_state(actual, expected, tolerance=1e-5):
    assert type(actual) is type(expected) and not actual.training
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.real_compiler
def test_an_lstm_trains_as_in_pytorch_and_stores_less_only_with_the_cpu_rewrites():
    def loss(model, x):
        return (model(x)[0] ** 2).mean()

    torch.manual_seed(0)
    model = nn.LSTM(3, 4, batch_first=True)
    x = torch.randn(32, 11, 3)
    twin = copy.deepcopy(model)
    loss(twin, x).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()

    stored = {}
    for is_on in (True, False):
        trainer = onward.Trainer(model, loss, SGD, cpu_rewrites=is_on)
        trainer.step(x.numpy())
        assert_same_state(trainer.model, twin, tolerance=1e-6)
        stored[is_on] = count_stacked(lowered_update(trainer, x.numpy()), steps=11)
    assert stored[False] - stored[True] == 6


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "options", [{}, {"recompute": ["1", "2"]}, {"devices": 2}, {"devices": 4, "sharding": "fsdp"}], ids=str
)
def test_a_conv_net_trains_as_in_pytorch_on_batches_of_changing_shapes(options):
    model = families.build("conv_net")
    untouched, twin = copy.deepcopy(model), copy.deepcopy(model)
    trainer = onward.Trainer(model, onward.losses.Classification(), SGD, **options)
    sgd = torch.optim.SGD(twin.parameters(), 0.1)
    rng = np.random.default_rng(0)
    for rows, length in [(4, 4), (8, 5), (4, 4)]:
        [x], _ = families.images(rng, rows, length)
        y = rng.integers(3, size=rows)
        sgd.zero_grad()
        loss = F.cross_entropy(twin(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        sgd.step()
        assert trainer.step({"x": x, "y": y})["loss"] == near(loss.item())
    assert_same_state(trainer.model, twin)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)


def padded(rows, field, fill=0):
    width = max(len(row[field]) for row in rows)
    return torch.tensor([[*row[field], *[fill] * (width - len(row[field]))] for row in rows])


def texts(lengths):
    rng = np.random.default_rng(0)
    tokens = [rng.integers(3, families.VOCABULARY, length + 1) for length in lengths]
    return [{"x": each[:-1], "y": each[1:]} for each in tokens]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [{}, {"recompute": "model/layers/*"}, {"microbatches": 2}], ids=str)
def test_a_language_model_gets_its_attention_mask_and_keeps_its_weights_tied(options):
    model = families.build("llama")
    rows = texts([3, 8, 5, 8])
    trainer = onward.Trainer(model, onward.losses.Sequence(), SGD, **options)
    [logged] = trainer.fit(rows, batch_size=4, duration=1, verbose=0)

    logits = model(padded(rows, "x"), attention_mask=padded(rows, "x") > 0).logits
    loss = F.cross_entropy(logits.flatten(0, 1), padded(rows, "y", -100).flatten())
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert logged["train/loss"] == near(loss.item())
    trained = trainer.model
    assert_same_state(trained, model)
    assert trained.lm_head.weight is trained.model.embed_tokens.weight and trained.config.use_cache


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "build",
    [
        families.llama,
        families.gpt2,
        lambda: families.llama(attn_implementation="eager"),
        lambda: families.hf.MistralForCausalLM(
            families.hf.MistralConfig(**families.DECODER, vocab_size=families.VOCABULARY, sliding_window=3)
        ),
    ],
    ids=["llama", "gpt2", "eager", "sliding window"],
)
def test_the_examples_of_a_packed_row_do_not_see_each_other(build):
    model = build().eval()
    rows = texts([4, 2, 6])
    packed = {name: np.concatenate([*(row[name] for row in rows), [0, 0]])[None] for name in ("x", "y")}
    packed["segments"] = np.repeat([1, 2, 3, 0], [4, 2, 6, 2])[None]
    packed["positions"] = np.concatenate([*map(np.arange, [4, 2, 6]), [0, 0]])[None]
    logits = onward.Trainer(model, onward.losses.Sequence()).predict(packed)
    expected = torch.cat([model(torch.tensor(row["x"][None])).logits for row in rows], dim=1)
    np.testing.assert_allclose(logits[:, :12], expected.detach(), atol=1e-4)


def test_a_model_that_cannot_keep_packed_examples_apart_is_refused():
    packed = dict.fromkeys(("x", "y", "segments", "positions"), np.ones((1, 4), int))
    for model, message in [(families.bert(), "can't keep the examples"), (nn.Embedding(3, 3), "`segments`")]:
        with pytest.raises(onward.UsageError, match=message):
            onward.Trainer(model, onward.losses.Sequence()).evaluate(packed)


@pytest.mark.slow
def test_a_classifier_on_a_decoder_reads_each_texts_last_token():
    config = families.llama(pad_token_id=2, num_labels=3).config
    model = families.hf.LlamaForSequenceClassification(config).eval()
    rows = [{"x": row["x"]} for row in texts([3, 7])]
    logits = onward.Trainer(model, onward.losses.Classification()).predict(rows)
    expected = torch.cat([model(torch.tensor(row["x"][None])).logits for row in rows])
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-5)


def test_requires_grad_freezes_until_it_is_unfrozen():
    model = families.build("mlp")
    model[0].requires_grad_(False)
    trainer = onward.Trainer(model, onward.losses.Classification(), SGD, unfreeze={"0/bias": 1})
    start = weights_of(trainer)
    unchanged = []
    for _ in range(2):
        trainer.step(blobs(8))
        unchanged.append(
            {name for name, array in weights_of(trainer).items() if (array == start[name]).all()}
        )
    assert unchanged == [{"0/weight", "0/bias"}, {"0/weight"}]
    assert not trainer.model[0].weight.requires_grad


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 2), nn.Linear(2, 4)])
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("calls", torch.zeros(()))
        self.offset = torch.arange(4.0)

    def encode(self, x, scale=1):
        self.calls = self.calls + 1
        return {"code": scale * self.layers[0](x + self.offset[None, :])}


def test_a_loss_reaches_methods_submodules_and_parameters_in_a_dict_of_modules():
    def loss(model, batch):
        coder = model["coder"]
        code = coder.encode(batch["x"], scale=3)["code"]
        penalty = sum((each**2).sum() for each in coder.layers[1].parameters())
        return ((coder.layers[-1](code) / coder.temperature - batch["x"]) ** 2).mean() + penalty

    model, batch = {"coder": Autoencoder()}, blobs(8)
    trainer = onward.Trainer(model, loss, SGD)
    reported = trainer.step(batch)["loss"]
    expected = loss(model, {"x": torch.tensor(batch["x"])})
    expected.backward()
    torch.optim.SGD(model["coder"].parameters(), 0.1).step()
    assert reported == near(expected.item())
    assert_same_state(trainer.model["coder"], model["coder"])


def test_bfloat16_weights_and_the_seed_of_a_builder_carry_over():
    def build():
        return nn.Linear(4, 3, dtype=torch.bfloat16)

    first, again, other = (
        onward.Trainer(build, onward.losses.Classification(), seed=n).model for n in (0, 0, 1)
    )
    assert first.weight.dtype == torch.bfloat16
    assert torch.equal(first.weight, again.weight) and not torch.equal(first.weight, other.weight)


def test_a_pytorch_teacher_runs_in_evaluation_mode():
    teacher, batch = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5)), blobs(8)
    student = onward.Trainer(
        0.0, lambda w, batch, context: (w - context(batch["x"])) ** 2, SGD, context=teacher
    )
    assert student.step(batch)["loss"] == near((teacher[0](torch.tensor(batch["x"])) ** 2).mean().item())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action
        self.weight = nn.Parameter(torch.ones(4))
        self.plain = torch.zeros(4)

    def forward(self, x):
        return self.action(self, x * self.weight)


DATA_DEPENDENT = "needs a tensor's values .* Use torch.where"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, DATA_DEPENDENT),
        (lambda self, x: x[x > 0], DATA_DEPENDENT),
        (lambda self, x: x.nonzero(), DATA_DEPENDENT),
        (lambda self, x: x.numpy(), DATA_DEPENDENT),
        (lambda self, x: F.one_hot(x.argmax(1)), DATA_DEPENDENT),
        (lambda self, x: nn.utils.rnn.pack_padded_sequence(x, (x > 0).sum(1), True), DATA_DEPENDENT),
        (
            lambda self, x: torch.linalg.svdvals(x),
            r"uses the operator aten.\w*svd.* Write that step with other",
        ),
        (lambda self, x: F.max_pool1d(x[None], 2, dilation=2), "aten.max_pool1d.default with dilation"),
        (lambda self, x: Reversed.apply(x), "uses Reversed, a torch.autograd.Function"),
        (lambda self, x: self.weight.data.clamp_(0, 1), "changes a parameter"),
        (lambda self, x: self.plain.add_(x[0]), "Create the tensor with register_buffer"),
    ],
)
def test_what_cannot_run_is_refused_before_training_with_the_modules_name(action, message, tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Doing(action)))
    trainer = onward.Trainer(model, lambda model, batch: model(batch["x"]), optax.sgd(0.1))
    with pytest.raises(onward.UsageError, match=message) as error:
        trainer.fit(blobs(8), batch_size=8, duration=1, out=tmp_path / "run", verbose=0)
    assert "the PyTorch module '1/0' (Doing)" in str(error.value) and __file__ in str(error.value)
    assert not (tmp_path / "run").exists()
    assert Reversed.apply(torch.ones(1)) == 1 and not torch.compiler.is_compiling()


def test_a_lazy_module_is_refused():
    with pytest.raises(onward.UsageError, match=r"'weight' has no values yet\. Call a lazy module once"):
        onward.Trainer(nn.LazyLinear(3), onward.losses.Classification())
