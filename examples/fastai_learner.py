"""Time the parts of a fastai fit, and the layers of its model."""

import numpy as np
import pandas as pd
from fastai.tabular.all import TabularDataLoaders, tabular_learner

import layerclock.fastai  # noqa: F401 (it adds Learner.to_my_profile)


def main():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 8)), columns=list("abcdefgy"))
    loaders = TabularDataLoaders.from_df(table, cont_names=list("abcdefg"), y_names="y", bs=250)

    learner = tabular_learner(loaders, layers=[1024, 512]).to_my_profile()
    with learner.no_bar():
        learner.fit(2)
    learner.my_profile.print_stats()
    print(learner.my_profile.profile)


if __name__ == "__main__":
    main()
