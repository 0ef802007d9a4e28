"""The models in Keras 3 on JAX, trained by its `fit` with the given `steps_per_execution`."""

from typing import Any

import jax
import keras
from keras import layers, ops

from benchmarks.speed import jobs, stopwatch

LECUN = {"kernel_initializer": "lecun_normal"}


def mlp() -> keras.Model:
    hidden = [layers.Dense(256, activation="relu", **LECUN), layers.Dropout(jobs.DROPOUT)]
    stack = [layers.Rescaling(1 / 255), layers.Flatten(), *hidden, layers.Dense(10, **LECUN)]
    return keras.Sequential([keras.Input((28, 28), dtype="uint8"), *stack])


def conv() -> keras.Model:
    images = keras.Input((28, 28), dtype="uint8")
    x = layers.Reshape((28, 28, 1))(layers.Rescaling(1 / 255)(images))
    for width in (32, 64, 64):
        x = layers.Conv2D(width, 3, padding="same", use_bias=False, **LECUN)(x)
        x = ops.relu(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))
        x = layers.MaxPool2D()(x) if x.shape[1] > 7 else x
    return keras.Model(images, layers.Dense(10, **LECUN)(layers.Flatten()(x)))


def lstm() -> keras.Model:
    ink, mask = keras.Input((None, 3)), keras.Input((None,), dtype="bool")
    one_way = layers.LSTM(128, return_sequences=True, unit_forget_bias=False, **LECUN)
    pooled = layers.GlobalAveragePooling1D()(layers.Bidirectional(one_way)(ink, mask=mask), mask=mask)
    return keras.Model([ink, mask], layers.Dense(10, **LECUN)(pooled))


class GPT(keras.Model):
    def __init__(self) -> None:
        super().__init__()

        def small() -> keras.Initializer:
            return keras.initializers.RandomNormal(stddev=0.02)

        self.tokens, self.positions = (
            layers.Embedding(n, 128, embeddings_initializer=small()) for n in (256, 64)
        )
        self.norms = [layers.LayerNormalization(epsilon=1e-6, center=False) for _ in range(9)]
        self.blocks = [
            [
                layers.Dense(width, use_bias=False, kernel_initializer=small())
                for width in (384, 128, 512, 128)
            ]
            for _ in range(4)
        ]

    def call(self, text: Any) -> Any:
        x, norms = self.tokens(ops.cast(text, "int32")) + self.positions(ops.arange(64)), iter(self.norms)
        for qkv, mix, up, down in self.blocks:
            heads = ops.unstack(ops.reshape(qkv(next(norms)(x)), (-1, 64, 3, 4, 32)), axis=2)
            x += mix(ops.reshape(ops.dot_product_attention(*heads, is_causal=True), (-1, 64, 128)))
            x += down(ops.gelu(up(next(norms)(x))))
        return next(norms)(x) @ self.tokens.embeddings.value.T


def pair(batch: jobs.Batch) -> tuple[Any, Any]:
    return (batch["x"], batch["x_mask"]) if "x_mask" in batch else batch["x"], batch["y"]


def main() -> None:
    job, folder, [per_execution] = stopwatch.arguments()
    keras.utils.set_random_seed(0)
    model = {"mlp": mlp, "conv": conv, "lstm": lstm, "gpt": GPT}[job.model]()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(jobs.RATE, epsilon=1e-8), loss, steps_per_execution=int(per_execution)
    )
    batches = map(pair, jobs.batches(job, jobs.load(job, folder, "train")))

    class Timer(keras.callbacks.Callback):
        async_safe = True  # Or Keras would wait for each execution to end.
        is_first = True

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            if self.is_first:
                self.is_first = False
                jax.block_until_ready(logs)
                stopwatch.mark(1)

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            stopwatch.mark((epoch + 1) * job.lap)

    endless = (each for each in batches)
    model.fit(
        endless, steps_per_epoch=job.lap, epochs=jobs.LAPS, callbacks=[Timer()], shuffle=False, verbose=0
    )
    inputs, labels = pair(jobs.load(job, folder, "check"))
    stopwatch.finish(loss(labels, model(inputs)))


if __name__ == "__main__":
    main()
