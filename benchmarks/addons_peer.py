"""The other side of `addons`: a step for each batch number that it reads, or its count of rows."""

import sys

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding as de


def main(keys: str, dim: str, bag: str, lr: str, threads: str) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(int(threads))
    tf.config.threading.set_inter_op_parallelism_threads(int(threads))
    batches = [tf.constant(one.reshape(len(one), -1, int(bag))) for one in np.load(keys)]
    tables, rows, _ = batches[0].shape
    start = tf.keras.initializers.RandomNormal(stddev=0.01)
    layers = [
        de.keras.layers.Embedding(int(dim), initializer=start, name=f"table{number}")
        for number in range(tables)
    ]
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(float(lr)))
    grad = tf.random.normal((rows, tables * int(dim)))

    @tf.function
    def step(batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            pooled = [tf.reduce_sum(layer(batch[n]), 1) for n, layer in enumerate(layers)]
            output = tf.concat(pooled, 1)
        variables = [variable for layer in layers for variable in layer.trainable_variables]
        optimizer.apply_gradients(
            zip(tape.gradient(output, variables, grad), variables, strict=True)
        )

    for line in sys.stdin:
        if line.strip() == "rows":
            print("answer:", sum(int(layer.params.size()) for layer in layers), flush=True)
        else:
            step(batches[int(line)])
            print("answer:", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
