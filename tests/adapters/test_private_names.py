"""One test for each private or undocumented name that Onward uses of a model library or of Optax.

When a new release of a library drops one, the test that fails says which.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from onward.adapters import keras_internals
from onward.utils.signatures import named_parameters


def built_batch_norm():
    norm = keras.layers.BatchNormalization()
    norm.build((None, 3))
    return norm


def test_keras_has_flatten_layers():
    dense = keras.layers.Dense(2)
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    assert keras_internals.flatten_layers(outer, include_self=False, recursive=False) == [inner]
    assert keras_internals.flatten_layers(outer, include_self=True, recursive=True) == [outer, inner, dense]


def test_keras_has_trainable_variables_and_non_trainable_variables():
    norm = built_batch_norm()
    names = [variable.name for variable in keras_internals.own_variables(norm)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]
    assert keras_internals.own_variables(keras.Sequential([norm])) == []


def test_keras_has_seed_generators():
    dropout = keras.layers.Dropout(0.5)
    assert keras_internals.seed_generators(dropout) == [dropout.seed_generator]


def test_keras_has_a_layers_list_of_losses():
    layer = keras.layers.Identity()
    layer.add_loss(jnp.float32(1))
    assert keras_internals.added_losses(layer) == [1]
    keras_internals.added_losses(layer)[:] = [jnp.float32(2)]
    assert layer.losses == [2]


def test_keras_keeps_a_variables_array_in_value():
    variable = keras.Variable(np.zeros(2, np.float32))
    keras_internals.set_storage(variable, np.ones(2, np.float32))
    np.testing.assert_array_equal(variable.value, [1, 1])


def test_keras_has_get_keras_mask_and_set_keras_mask():
    get_mask, set_mask = keras_internals.mask_accessors()
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(jnp.array([[1, 0]]))
    np.testing.assert_array_equal(get_mask(embedded), [[True, False]])
    set_mask(embedded, jnp.array([[False, True]]))
    np.testing.assert_array_equal(get_mask(embedded), [[False, True]])


def test_keras_keys_a_graphs_nodes_by_id_and_ib():
    inputs = keras.Input((3,))
    dense = keras.layers.Dense(2)
    model = keras.Model(inputs, dense(inputs))
    copy, twins = keras_internals.replicate(model)
    assert f"{id(dense)}_ib-0" in model._nodes
    assert f"{id(twins[id(dense)])}_ib-0" in copy._nodes


def test_equinox_flattens_a_state_by_the_marker_of_each_index():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    nodes = jax.tree.leaves(norm, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    indices = [node for node in nodes if isinstance(node, eqx.nn.StateIndex)]
    values, markers = state.tree_flatten()
    assert len(values) == len(indices) > 0
    assert set(markers) == {index.marker for index in indices}


def test_equinox_has_make_with_state_impl_and_make_model():
    def build(width, key):
        return eqx.nn.Linear(width, width, key=key)

    assert list(named_parameters(eqx.nn.make_with_state(build))) == ["width", "key"]


def test_linen_has_a_scope_with_a_root():
    class Outer(nn.Module):
        def setup(self):
            self.inner = nn.Dense(2)

    assert Outer().scope is None
    bound = Outer().bind({})
    assert bound.inner.scope.root is bound.scope.root


def test_nnx_has_a_kernel_shape_on_convolutions():
    conv = nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0))
    assert conv.kernel_shape == conv.kernel.shape


def test_optax_names_obj_fn_when_an_optimizer_lacks_it():
    sophia = optax.contrib.sophia(0.1)
    params = jnp.ones(2)
    with pytest.raises((TypeError, ValueError), match="obj_fn"):
        sophia.update(params, sophia.init(params), params)
