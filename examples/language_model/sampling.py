"""A callback that has the model go on from a prompt. Onward logs the text that it returns."""

import jax
import numpy as np
from model import GPT

import onward


def sample(run: onward.RunView, prompt: str, length: int = 200, temperature: float = 0.8) -> dict[str, str]:
    model, text = run.model, bytearray(prompt.encode() or b"\n")
    for key in jax.random.split(jax.random.key(0), length):
        recent = text[-model.context :]
        window = np.frombuffer(recent.ljust(model.context), np.uint8)  # One shape, so one compilation.
        text.append(int(next_byte(model, window, len(recent) - 1, key, temperature)))
    return {"sample": text.decode(errors="replace")}


@jax.jit
def next_byte(model: GPT, window: jax.Array, last: int, key: jax.Array, temperature: float) -> jax.Array:
    return jax.random.categorical(key, model(window[None])[0, last] / temperature)
