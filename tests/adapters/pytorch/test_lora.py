"""LoRA on PyTorch models, against PEFT."""

import copy

import numpy as np
import optax
import pytest
import torch

import onward
from tests.adapters.pytorch import families
from tests.engine.test_lora import gradients_of, randomise_factors
from tests.support import near, weights_of

peft = pytest.importorskip("peft")


def outputs_of(model, x):
    outputs = model(x)
    return getattr(outputs, "logits", outputs)


def loss(model, x):
    return (outputs_of(model, x) ** 2).mean()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all-linear"),
        ("gpt2", "all-linear"),
        ("llama", ["q_proj", "self_attn.v_proj"]),
        ("conv_net", ["0", "6"]),
    ],
)
def test_the_loss_gradients_and_merged_model_are_pefts(family, targets, capsys):
    model = families.build(family)
    args, kwargs = families.FAMILIES[family][1](np.random.default_rng(0), 3, 5)
    x = args[0] if args else kwargs["input_ids"]
    trainer = onward.Trainer(model, loss, optax.sgd(0.1), lora={"rank": 3, "alpha": 5, "targets": targets})
    weights = weights_of(randomise_factors(trainer))
    gradients = gradients_of(trainer, x)

    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, fan_in_fan_out=family == "gpt2")
    reference = peft.get_peft_model(copy.deepcopy(model), config).eval()
    factors = {}
    for name, tensor in reference.base_model.model.named_parameters():
        if tensor.requires_grad:
            layer, _, factor = name.removesuffix(".default.weight").rpartition(".")
            own_name = f"{layer.replace('.', '/')}/weight.{factor.lower()}"
            tensor.data = torch.tensor(weights[own_name]).reshape(tensor.shape)
            factors[own_name] = tensor
    expected = loss(reference, torch.tensor(x))
    expected.backward()

    assert factors.keys() == gradients.keys()
    for name, tensor in factors.items():
        assert np.ravel(gradients[name]) == near(tensor.grad.flatten(), rel=1e-3, abs=1e-5)
    assert loss(trainer.model, torch.tensor(x)).item() == near(expected.item(), rel=1e-4)
    assert trainer.step(x)["loss"] == near(expected.item(), rel=1e-4)
    assert "LoRA" not in "".join(capsys.readouterr())


def test_a_model_that_needs_no_gradients_is_still_adapted():
    model = families.build("mlp").requires_grad_(False)
    trainer = onward.Trainer(model, loss, optax.sgd(0.1), lora=2)
    trainer.step(np.ones((2, 4), np.float32))
    assert not torch.equal(trainer.model[0].weight, model[0].weight)
    assert torch.equal(trainer.model[0].bias, model[0].bias)
