"""Time a hand-written training loop, with a stretch of code that is not a layer."""

import keras
import tensorflow as tf
from keras import layers

import layerclock


def main():
    images, labels = tf.random.normal((64, 32, 32, 3)), tf.zeros(64, tf.int32)
    batches = iter(tf.data.Dataset.from_tensors((images, labels)).repeat())

    stack = [layers.Conv2D(8, 3, name="conv"), layers.Flatten(), layers.Dense(10, name="classify")]
    model = keras.Sequential([keras.Input((32, 32, 3)), *stack], name="own_loop")
    optimizer = keras.optimizers.Adam()
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def train_step(images, labels):
        with layerclock.region("augment"):
            enlarged = tf.image.resize(images, (96, 96), "bicubic")
            images = tf.image.resize(enlarged, (32, 32), "area")
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(images, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    with layerclock.profiling(model):  # before train_step first runs
        for _ in range(50):
            with layerclock.step():
                train_step(*next(batches))


if __name__ == "__main__":
    main()
