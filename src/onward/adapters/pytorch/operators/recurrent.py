"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, each as a `scan`, so that a long sequence is no long program."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from onward.adapters.pytorch.operators.layers import linear
from onward.adapters.pytorch.operators.sampling import dropout

State = tuple[Array, ...]  # The hidden state, and for an LSTM the cell state too.


class Weights(NamedTuple):
    """Those of one layer in one direction."""

    inputs: Array
    hidden: Array
    input_bias: Array | None
    hidden_bias: Array | None
    projection: Array | None


Cell = Callable[[Weights, State, Array], State]  # The array is the input's share of the gates.


def _lstm_cell(weights: Weights, state: State, from_input: Array) -> State:
    hidden, cell = state
    gates = from_input + linear(hidden, weights.hidden, weights.hidden_bias)
    admit, forget, candidate, emit = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
    if weights.projection is not None:
        hidden = linear(hidden, weights.projection)
    return hidden, cell


def _gru_cell(weights: Weights, state: State, from_input: Array) -> State:
    [hidden] = state
    input_reset, input_keep, input_new = jnp.split(from_input, 3, axis=-1)
    own_reset, own_keep, own_new = jnp.split(linear(hidden, weights.hidden, weights.hidden_bias), 3, axis=-1)
    reset = jax.nn.sigmoid(input_reset + own_reset)
    keep = jax.nn.sigmoid(input_keep + own_keep)
    return (keep * hidden + (1 - keep) * jnp.tanh(input_new + reset * own_new),)


def _plain_cell(
    activate: Callable[[Array], Array], weights: Weights, state: State, from_input: Array
) -> State:
    return (activate(from_input + linear(state[0], weights.hidden, weights.hidden_bias)),)


def _group_weights(flat: list[Array], count: int, has_biases: bool) -> list[Weights]:
    each = len(flat) // count
    groups = []
    for start in range(0, len(flat), each):
        inputs, hidden, *rest = flat[start : start + each]
        input_bias, hidden_bias = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
        groups.append(Weights(inputs, hidden, input_bias, hidden_bias, projection=rest[0] if rest else None))
    return groups


def _run_one(cell: Cell, weights: Weights, state: State, x: Array, reverse: bool) -> tuple[State, Array]:
    def advance(state: State, from_input: Array) -> tuple[State, Array]:
        state = cell(weights, state, from_input)
        return state, state[0]

    # The input's products for all time steps are taken at once, which is much faster.
    return jax.lax.scan(advance, state, linear(x, weights.inputs, weights.input_bias), reverse=reverse)


def _recur(
    cell: Cell,
    key: Array,
    x: Array,
    initial: Array | list[Array],
    flat_weights: list[Array],
    has_biases: bool,
    num_layers: int,
    dropout_p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Array, ...]:
    directions = 2 if bidirectional else 1
    weights = _group_weights(flat_weights, num_layers * directions, has_biases)
    states = initial if isinstance(initial, list) else [initial]
    x = x.swapaxes(0, 1) if batch_first else x
    final = []
    for layer in range(num_layers):
        if layer:
            x = dropout(jax.random.fold_in(key, layer), x, dropout_p, train)
        outputs = []
        for direction in range(directions):
            place = layer * directions + direction
            first = tuple(state[place] for state in states)
            last, output = _run_one(cell, weights[place], first, x, reverse=direction == 1)
            final.append(last)
            outputs.append(output)
        x = jnp.concatenate(outputs, axis=-1)
    x = x.swapaxes(0, 1) if batch_first else x
    return x, *(jnp.stack(parts) for parts in zip(*final, strict=True))


RANDOM_RULES: dict[str, Callable[..., Any]] = {
    "lstm": functools.partial(_recur, _lstm_cell),
    "gru": functools.partial(_recur, _gru_cell),
    "rnn_tanh": functools.partial(_recur, functools.partial(_plain_cell, jnp.tanh)),
    "rnn_relu": functools.partial(_recur, functools.partial(_plain_cell, jax.nn.relu)),
}
