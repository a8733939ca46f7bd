"""How much of a fused XLA step is an estimate, and how much has no sure owner?

Usage: python benchmarks/compiled.py [MODEL ...]. The model "bert" needs keras-hub.
"""

import keras
import models
import numpy as np

import layerclock

LIMIT = 0.02  # of the step, for time with no sure owner


def bert():
    import keras_hub

    sizes = {"num_layers": 4, "num_heads": 4, "hidden_dim": 256, "intermediate_dim": 1024}
    backbone = keras_hub.models.BertBackbone(vocabulary_size=8000, **sizes)
    ones = np.ones((8, 128), "int32")
    model = keras_hub.models.BertTextClassifier(backbone, models.CLASSES, preprocessor=None)
    return model, {"token_ids": ones, "segment_ids": 0 * ones, "padding_mask": ones}


def application(name):
    return lambda: models.application(getattr(keras.applications, name), 8)


BUILDERS = {name: application(name) for name in ("ResNet50", "EfficientNetB0", "ConvNeXtTiny")}
BUILDERS["bert"] = bert


def shares(profile):
    """Of the step: what has no sure owner, and what rests on shared kernels."""
    own = [*(row._both_self for row in profile), *(x for k, x in profile._outside.items() if k)]
    estimated = sum(timing._estimated for timing in own if timing)
    unowned = profile._unowned.total if profile._unowned else 0.0
    return unowned / profile.step.total, estimated / profile.step.total


def main():
    for name in models.chosen(BUILDERS):
        model, x = BUILDERS[name]()
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
        layerclock.instrument(model)
        for _ in range(6):
            model.train_on_batch(x, np.zeros(8, "int32"))
        profile = layerclock.report(model)
        unowned, estimated = shares(profile)
        print(
            f"{name}: fused {profile.fused}, no sure owner {unowned:.3%} (limit {LIMIT:.0%}), "
            f"in shared kernels {estimated:.1%}"
        )
        keras.backend.clear_session()


if __name__ == "__main__":
    main()
