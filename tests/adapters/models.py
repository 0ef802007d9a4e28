"""One network in each library: a block of dense, BatchNorm, ReLU and dropout, then a dense head.

Its own regularisation loss is `PENALTY` times the sum of the squares of the block's kernel.
"""

import dataclasses
import importlib.util

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
from flax import linen, nnx

import onward

WIDTH, MOMENTUM, PENALTY, RATE = 16, 0.5, 0.01, 0.25


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(4, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=MOMENTUM, rngs=rngs)
        self.dropout = nnx.Dropout(RATE, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.hidden(x))))

    def onward_penalty(self):
        return PENALTY * (self.hidden.kernel[...] ** 2).sum()


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.block, self.head = NnxBlock(rngs), nnx.Linear(WIDTH, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.block(x))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        hidden = linen.Dense(WIDTH, name="hidden")
        x = linen.BatchNorm(not train, momentum=MOMENTUM, name="norm")(hidden(x))
        self.sow("losses", "squares", PENALTY * (hidden.variables["params"]["kernel"] ** 2).sum())
        return linen.Dropout(RATE, deterministic=not train)(linen.relu(x))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.Dense(3, name="head")(LinenBlock(name="block")(x, train))


class EquinoxBlock(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.hidden = eqx.nn.Linear(4, WIDTH, key=key)
        self.norm = eqx.nn.BatchNorm(WIDTH, "examples", momentum=MOMENTUM, mode="batch")
        self.dropout = eqx.nn.Dropout(RATE)

    def __call__(self, x, state, key):
        x, state = self.norm(self.hidden(x), state)
        return self.dropout(jax.nn.relu(x), key=key), state

    def onward_penalty(self):
        return PENALTY * (self.hidden.weight**2).sum()


class EquinoxNet(eqx.Module):
    block: EquinoxBlock
    head: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.block, self.head = EquinoxBlock(first), eqx.nn.Linear(WIDTH, 3, key=second)

    def __call__(self, x, state, key=None):
        x, state = self.block(x, state, key)
        return self.head(x), state


def keras_net():
    regulariser = keras.regularizers.L2(PENALTY)
    layers = [
        keras.layers.Dense(WIDTH, kernel_regularizer=regulariser, name="hidden"),
        keras.layers.BatchNormalization(momentum=MOMENTUM, epsilon=1e-5, name="norm"),
        keras.layers.ReLU(),
        keras.layers.Dropout(RATE),
    ]
    inputs = keras.Input((4,))
    features = keras.Sequential(layers, name="block")(inputs)
    return keras.Model(inputs, keras.layers.Dense(3, name="head")(features))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TreeNet:
    block: dict
    head: dict

    def __call__(self, x, state, key=None, training=False):
        hidden, norm = self.block["hidden"], self.block["norm"]
        x = x @ hidden["kernel"] + hidden["bias"]
        used = {"mean": x.mean(0), "var": x.var(0)} if training else state
        state = jax.tree.map(lambda old, new: MOMENTUM * old + (1 - MOMENTUM) * new, state, used)
        normal = ((x - used["mean"]) / jnp.sqrt(used["var"] + 1e-5)).astype(x.dtype)
        x = jax.nn.relu(normal * norm["scale"] + norm["bias"])
        if training:
            x = x * jax.random.bernoulli(key, 1 - RATE, x.shape) / (1 - RATE)
        return x @ self.head["kernel"] + self.head["bias"], state

    def onward_penalty(self):
        return PENALTY * (self.block["hidden"]["kernel"] ** 2).sum()


def tree_net(key):
    first, second = jax.random.split(key)
    hidden = {"kernel": jax.random.normal(first, (4, WIDTH)) / 2, "bias": jnp.zeros(WIDTH)}
    head = {"kernel": jax.random.normal(second, (WIDTH, 3)) / 4, "bias": jnp.zeros(3)}
    return TreeNet({"hidden": hidden, "norm": {"scale": jnp.ones(WIDTH), "bias": jnp.zeros(WIDTH)}}, head)


BUILDERS = {
    "nnx": {"model": NnxNet},
    "linen": {"model": onward.linen(LinenNet(), init=lambda model: model(jnp.zeros((1, 4))))},
    "equinox": {"model": eqx.nn.make_with_state(EquinoxNet)},
    "keras": {"model": keras_net},
    "pytree": {"model": tree_net, "state": {"mean": jnp.zeros(WIDTH), "var": jnp.ones(WIDTH)}},
}
NATIVE = {"nnx": NnxNet, "linen": LinenNet, "equinox": EquinoxNet, "keras": keras.Model, "pytree": TreeNet}

if importlib.util.find_spec("torch"):  # `make test` doesn't install it.
    import torch

    class TorchBlock(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = torch.nn.Linear(4, WIDTH)
            self.norm = torch.nn.BatchNorm1d(WIDTH, momentum=1 - MOMENTUM)
            self.dropout = torch.nn.Dropout(RATE)

        def forward(self, x):
            return self.dropout(self.norm(self.hidden(x)).relu())

        def onward_penalty(self):
            return PENALTY * (self.hidden.weight**2).sum()

    class TorchNet(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = TorchBlock(), torch.nn.Linear(WIDTH, 3)

        def forward(self, x):
            return self.head(self.block(x))

    BUILDERS["pytorch"] = {"model": TorchNet}
    NATIVE["pytorch"] = TorchNet


def call_natively(model, state, x):
    """As each library's own users would, with nothing of Onward's."""
    if isinstance(model, NATIVE.get("pytorch", ())):
        return model(torch.tensor(x)).detach().numpy()
    if isinstance(model, EquinoxNet):
        return jax.vmap(model, (0, None), (0, None), axis_name="examples")(x, state)[0]
    if isinstance(model, LinenNet):
        module, variables = model.unbind()
        return module.apply(variables, x)
    return model(x, state)[0] if isinstance(model, TreeNet) else model(x)
