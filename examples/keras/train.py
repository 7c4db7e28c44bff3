"""An ordinary multi-worker Keras script, which knows nothing of gpuflow. It classifies digits."""

import argparse
import json
from pathlib import Path

import numpy as np
import tensorflow as tf

# Keras 3's `fit` fails under MultiWorkerMirroredStrategy.
import tf_keras as keras

strategy = tf.distribute.MultiWorkerMirroredStrategy()

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

rows = np.loadtxt(args.data, delimiter=",", dtype=np.float32)
x, y, held_out = rows[:, :-1] / 16, rows[:, -1], np.arange(len(rows)) % 5 == 0
training = tf.data.Dataset.from_tensor_slices((x[~held_out], y[~held_out])).shuffle(2000, seed=0)
validation = tf.data.Dataset.from_tensor_slices((x[held_out], y[held_out])).batch(60)

with strategy.scope():
    layers = keras.layers
    model = keras.Sequential([layers.Dense(128, "relu", input_shape=(64,)), layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])

print(f"Training on {strategy.num_replicas_in_sync} replicas")
model.fit(
    training.batch(32 * strategy.num_replicas_in_sync, drop_remainder=True),
    validation_data=validation,
    epochs=args.epochs,
    callbacks=[keras.callbacks.TensorBoard("logs")],
    verbose=2,
)
scores, weights = model.evaluate(validation, return_dict=True, verbose=0), model.get_weights()
if not strategy.cluster_resolver.task_id:
    np.savez(args.out / "weights.npz", *weights)
    (args.out / "metrics.json").write_text(json.dumps(scores))
