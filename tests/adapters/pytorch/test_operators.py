"""PyTorch's layers and functions give the same values and gradients as JAX as they do in PyTorch."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from onward.adapters import adapt
from onward.adapters.base import Mode
from onward.adapters.pytorch.operators import RULES
from onward.adapters.pytorch.operators.arithmetic import SAME_IN_JAX
from tests.adapters.pytorch.families import FAMILIES, build
from tests.adapters.pytorch.reference import assert_same_as_pytorch


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("training", "rows", "length"), [(True, 3, 7), (False, 2, 10)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_has_pytorchs_outputs_gradients_and_buffers(family, training, rows, length):
    args, kwargs = FAMILIES[family][1](np.random.default_rng(length), rows, length)
    assert_same_as_pytorch(build(family), *args, training=training, **kwargs)


def same_names(x, y):
    positive, unit = x.abs() + 1.1, x.tanh() * 0.9
    arguments = dict.fromkeys(["acosh", "log", "log10", "log1p", "log2", "sqrt", "reciprocal"], (positive,))
    arguments |= dict.fromkeys(["acos", "asin", "atanh", "tan"], (unit,))
    arguments |= dict.fromkeys(["atan2", "logaddexp", "hypot", "maximum", "minimum"], (x, y))
    arguments |= dict.fromkeys(["fmod", "remainder"], (x, y.detach()))
    arguments |= {
        name: (x > 0, y > 0) for name in SAME_IN_JAX if name.endswith(("_and", "or")) and "_" in name
    }
    arguments |= {"bitwise_not": (x > 0,), "floor_divide": (x.detach(), y.detach()), "where": (x > 0, x, y)}
    arguments |= {"matmul": (x, y.mT), "dot": (x[0, 0], y[0, 0])}
    return [getattr(torch, name)(*arguments.get(name, (x,))).float() for name in SAME_IN_JAX]


def in_place(x, y):
    out = torch.zeros(3, 4, 5)
    out[:, 0] = x[:, 1]
    out[1, 1:3, ::2] += y[0, :2, :3]
    out[x > 1] = -1.0
    row = out[2]  # It is taken before its base changes, and must see that.
    out.view(-1).mul_(2).add_(x.flatten(), alpha=0.5)
    out.transpose(0, 1)[3].clamp_(min=0)
    copied = out.transpose(1, 2).contiguous()
    copied.zero_()
    out[torch.tensor([0, 2]), 1] = y[:2, 0]
    table = torch.zeros(3, 3)
    table[1].fill_(4)
    table.diagonal().copy_(torch.arange(3))
    return out, row * 1, copied, table


def without_gradient(x, y):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale, x + (x.round() - x).detach(), x.data * y


def branching_on_constants(x, y):
    positions = torch.arange(x.shape[1])
    if positions.max().item() > 2 and positions.tolist()[1] == 1:
        x = x[:, positions[positions % 2 == 0]]
    return x, y[torch.tensor([True, False, True])]


def ties_and_edges(x, y):
    steps = x - x.detach() + x.detach().round()
    limited = [steps.abs(), steps.clamp(0, 1), F.relu(steps), F.relu6(steps), F.leaky_relu(steps)]
    return *limited, steps.max(-1).values, (steps * 0).norm(dim=-1), F.normalize(steps * 0 + 1, dim=1)


def attention(x, y):
    mask = torch.ones(4, 4).tril(-1).bool()  # The first query sees nothing.
    attend = F.scaled_dot_product_attention
    heads = torch.stack([x, y, x * y, x - y], 1)
    return (
        attend(x, y, y, is_causal=True),
        attend(x, y, y, attn_mask=mask, scale=0.7),
        attend(x, y, y, attn_mask=x[..., :4].masked_fill(~mask, -torch.inf)),
        attend(heads, heads[:, :2], heads[:, 2:], enable_gqa=True),
    )


FUNCTIONS = {
    "same names": same_names,
    "arithmetic": lambda x, y: (
        *(1 - x, torch.sub(x, y, alpha=2), -x / y, x**2, x.abs() ** 0.3, 2**x, x.abs().rsqrt(), x.erf()),
        *(torch.div(x, y, rounding_mode=mode).detach() for mode in ("trunc", "floor")),
        *(x.erfc(), x.tanh().erfinv(), x.abs().lgamma(), x.round(decimals=1), x.lerp(y, 0.3), x.square()),
        *(x.clamp_min(0.1), x.clamp_max(0.1), x.nan_to_num(), x.addcmul(x, y), (x * 5).long() / 2),
        *(
            compare(x.round(), 0) * y
            for compare in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
        ),
    ),
    "activations": lambda x, y: [
        activate(3 * x)
        for activate in (
            *(F.silu, F.gelu, nn.GELU("tanh"), F.elu, F.selu, F.celu, F.mish, F.hardswish, F.hardsigmoid),
            *(F.logsigmoid, F.softplus, nn.Softplus(2, 1), F.softsign, torch.sigmoid, nn.GLU(1)),
            *(nn.Softmax(1), nn.LogSoftmax(-1), lambda x: F.prelu(x, y[0, :, 0])),
        )
    ],
    "reductions": lambda x, y: (
        *(x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.prod(1), x.amax((1, 2)), x.amin(), x.min()),
        *(x.min(1, keepdim=True).values, torch.max(x, y), x.logsumexp(1), x.cumsum(1), x.cumprod(-1)),
        *(
            x.var(),
            x.var(1, unbiased=False),
            x.std((0, 1), correction=2, keepdim=True),
            *torch.var_mean(x, 0),
        ),
        *(x.norm(), x.norm(1, dim=1), x.norm(torch.inf, dim=0), x.argmax(1).float(), x.argmin().float()),
        *((x > 0).any(1).float(), (x > -1).all().float(), (x > 0).sum(0).float(), F.cosine_similarity(x, y)),
        *(x.sort(1, descending=True).values, x.argsort().float(), x.topk(2, 1, largest=False).values),
    ),
    "products": lambda x, y: (
        *(torch.einsum("bij,bkj->bik", x, y), torch.bmm(x, y.mT), x[0].mm(y[0].t()), x[0].mv(y[0, 0])),
        *(torch.addmm(x[0, 0, :4], x[0], y[0].t(), beta=0.5, alpha=2), x[0, 0].outer(y[0, 0])),
        torch.baddbmm(torch.empty(3, 4, 4), x, y.mT, beta=0),
    ),
    "shapes": lambda x, y: (
        *(
            x.permute(2, 0, 1).reshape(5, -1),
            x[None, ..., -3:, 1::2].squeeze(),
            x[:, :1].expand(2, -1, 3, -1),
        ),
        *(*x.split(2, -1), *x.split([1, 3], 1), *x.chunk(2), *x.unbind(1), x.unfold(2, 3, 2), x[:, 3:1]),
        *(torch.cat([x, torch.empty(0), y], -1), torch.stack([x, y], 2), x.repeat(2, 1, 1, 2), x.flip(0, 2)),
        *(x.roll(2), x.roll((1, -1), (0, 2)), x.tril(1), x.triu(), x.repeat_interleave(2, 1), x.diff()),
        *(
            F.pad(x, (2, -1, 0, 1), value=3),
            *(F.pad(x, (2, 1), way) for way in ("reflect", "replicate", "circular")),
        ),
        *(
            x.new_ones(2) * x.new_full((2,), 3),
            torch.full_like(x, 2) + torch.ones_like(x),
            x.unflatten(1, (2, 2)),
        ),
        *(x.half().float(), x[0] @ torch.eye(5) + torch.linspace(0, 1, 5), torch.arange(7e4)[:5] * x),
    ),
    "indexing": lambda x, y: (
        *(
            x[torch.arange(3), y[:, 0].argmax(-1) % 4],
            x[:, y[0, :, 0].argsort()],
            x.gather(2, y[:2].argsort()),
        ),
        *(x.index_select(1, y[0, :2].argmax(-1) % 4), x.scatter(1, y[:, :2].argsort(1), y[:, :2] * 2)),
        *(
            x.scatter(2, y.argmax(2, True), 7.0),
            x.scatter_add(0, (y > 0).long(), y),
            x.masked_fill(y > 0, -2),
        ),
        *(F.one_hot(y.argmax(-1), 5) * x, torch.bucketize(x, torch.tensor([-1.0, 0.5])).float()),
        x.index_add(0, torch.tensor([1, 1]), y[:2]),
    ),
    "losses": lambda x, y: (
        F.cross_entropy(x, y.argmax(1), ignore_index=0, label_smoothing=0.1),
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        *(F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y)),
    ),
    "resizing": lambda x, y: (
        F.interpolate(x[None], scale_factor=2),
        F.interpolate(x[None], (7, 3), mode="bilinear"),
        F.interpolate(x[None], (5, 8), mode="bicubic", align_corners=True),
        F.pixel_shuffle(x.transpose(0, 1)[None], 2),
        F.unfold(x[None], 2),
    ),
    "attention": attention,
    "in place": in_place,
    "without gradient": without_gradient,
    "branching on constants": branching_on_constants,
    "ties and edges": ties_and_edges,
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["in place", *(name for name in FUNCTIONS if name != "in place")])
def test_functions(name):
    assert_same_as_pytorch(Calling(FUNCTIONS[name]), normal(3, 4, 5), normal(3, 4, 5, seed=1), tolerance=1e-4)


def random_layer(rng):
    """A convolution or a pooling layer with random options, and its number of spatial axes."""
    count = int(rng.integers(1, 4))
    size, stride, dilation = (
        rng.integers(low, high, count).tolist() for low, high in [(2, 4), (1, 4), (1, 3)]
    )
    window = {"kernel_size": size, "stride": stride, "padding": rng.integers(2, size=count).tolist()}
    channels = {"in_channels": 4, "out_channels": 6, "groups": int(rng.integers(1, 3)), "dilation": dilation}
    ceil_mode, other = rng.integers(2, size=2).astype(bool).tolist()
    options = {
        "Conv": window | channels | {"bias": other},
        "ConvTranspose": window | channels | {"output_padding": [int(rng.integers(each)) for each in stride]},
        "MaxPool": window | {"ceil_mode": ceil_mode},
        "AvgPool": window | {"ceil_mode": ceil_mode, "count_include_pad": other},
        "AdaptiveAvgPool": {"output_size": size},
        "AdaptiveMaxPool": {"output_size": size},
    }
    return [getattr(nn, f"{kind}{count}d")(**each) for kind, each in options.items()], count


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(8))
def test_convolutions_and_pooling_with_random_options(seed):
    rng = np.random.default_rng(seed)
    layers, count = random_layer(rng)
    assert_same_as_pytorch(Each(layers), normal(2, 4, *rng.integers(6, 10, count)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("training", [True, False])
def test_norms_and_layers_for_sequences(training):
    torch.manual_seed(0)
    norms = [
        nn.BatchNorm1d(4, affine=False),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.GroupNorm(2, 4),
    ]
    norms += [
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        nn.RMSNorm(6),
        nn.LayerNorm((4, 6)),
    ]
    recurrent = [
        nn.GRU(6, 3, 2, bidirectional=True),
        nn.RNN(6, 3, nonlinearity="relu", bias=False),
        nn.RNN(6, 2),
    ]
    recurrent += [nn.LSTM(6, 4, 2, proj_size=2, batch_first=True)]
    encoder = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    others = [encoder, nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3, padding="same"))]
    others += [
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
        nn.Sequential(nn.Flatten(0, 1), nn.LSTMCell(6, 2)),
    ]
    others += [nn.Sequential(nn.Flatten(0, 1), nn.GRUCell(6, 2))]
    assert_same_as_pytorch(Each([*norms, *recurrent, *others]), normal(3, 4, 6), training=training)


def test_batch_norm_has_pytorchs_second_derivative_for_a_gradient_penalty():
    x = 5 + normal(6, 3, 4)

    def total(x):
        normalized = RULES["batch_norm"](x, None, None, None, None, True, 0.1, 1e-5, False).result
        return jax.numpy.sin(normalized).sum()

    ours = jax.jit(jax.grad(lambda x: (jax.grad(total)(x) ** 2).sum()))(x)
    inputs = torch.tensor(x, requires_grad=True)
    normalized = F.batch_norm(inputs, None, None, training=True)
    [gradient] = torch.autograd.grad(normalized.sin().sum(), inputs, create_graph=True)
    (gradient**2).sum().backward()
    np.testing.assert_allclose(ours, inputs.grad, atol=1e-4)


def drawing(x):
    return {
        "dropout": F.dropout(x, 0.25),
        "channels": F.dropout2d(x[..., None, None], 0.25)[..., 0, 0],
        "rand": torch.rand(x.shape),
        "rand_like": torch.rand_like(x),
        "uniform": torch.empty_like(x).uniform_(2, 4),
        "randn": torch.randn(x.shape),
        "randn_like": torch.randn_like(x),
        "normal": torch.normal(x, 2),
        "normal_": x.new_empty(x.shape).normal_(3, 0.5),
        "bernoulli": torch.bernoulli(x / 4),
        "exponential": torch.empty_like(x).exponential_(2),
        "randint": torch.randint(2, 5, x.shape),
        "randperm": torch.randperm(len(x)),
        "multinomial": torch.multinomial(x * torch.arange(x.shape[1]), 30, replacement=True),
    }


@pytest.mark.slow
def test_random_operators_have_pytorchs_distributions_and_follow_the_key():
    adapter = adapt(Calling(drawing)).adapter
    ones = np.ones((200, 100), np.float32)
    draw = jax.jit(lambda seed: adapter.assemble({}, jax.random.key(seed), Mode(True))(ones))
    first, again, other = draw(0), draw(0), draw(1)
    torch.manual_seed(0)
    for name, reference in drawing(torch.tensor(ones)).items():
        assert first[name].shape == reference.shape, name
        assert (first[name] == again[name]).all() and (first[name] != other[name]).any(), name
        spread = reference.float().std(correction=0).item()
        assert first[name].mean() == pytest.approx(reference.float().mean().item(), abs=0.06 * spread), name
        assert first[name].std() == pytest.approx(spread, rel=0.06), name
    assert (first["rand"] != first["rand_like"]).any()
