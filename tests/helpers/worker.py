"""One worker of the multi-worker test. Writes its weights and its profile to a pickle."""

import json
import os
import pickle
import sys

index, ports, output = int(sys.argv[1]), sys.argv[2].split(","), sys.argv[3]
cluster = {"worker": [f"localhost:{port}" for port in ports]}
os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": cluster, "task": {"type": "worker", "index": index}}
)

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from support import X, Y, nested_model  # noqa: E402

import layerclock  # noqa: E402

strategy = tf.distribute.MultiWorkerMirroredStrategy()


def train(prepare):
    keras.utils.set_random_seed(7)
    with strategy.scope():
        model = prepare(nested_model())
        model.optimizer.build(model.trainable_weights)

    def on_replica():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X[index::2]) - Y[index::2]) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step = tf.function(lambda: strategy.run(on_replica))
    for _ in range(4):
        with layerclock.step():
            step()
    return model


plain, timed = train(lambda model: model), train(layerclock.instrument)
with open(output, "wb") as file:
    pickle.dump((plain.get_weights(), timed.get_weights(), layerclock.report(timed)), file)
