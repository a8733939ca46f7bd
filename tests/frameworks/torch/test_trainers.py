"""Lightning, Hugging Face's Trainer and Accelerate, the real ones."""

import csv
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_loops import Charges, Noting, net

import layerclock


def counts(profile):
    return {name: len(seconds) for name, _, seconds in profile.lifecycle.get_stats()}


def fit_lightning(folder, charges, callbacks=(), instrument=lambda model: model):
    lightning = pytest.importorskip("lightning.pytorch")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def transfer_batch_to_device(self, batch, *_):
            charges.note("copy") if self.training else None
            return batch

        def training_step(self, batch, _):
            charges.note("augment")
            output = self.net(batch)
            charges.note("loss")
            return output.square().mean()

        def validation_step(self, batch, _):
            self.net(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            optimizer.register_step_post_hook(lambda *_: charges.note("update"))
            return optimizer

    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1, **quiet}
    logger = lightning.loggers.CSVLogger(folder, name="", version="")
    trainer = lightning.Trainer(
        accelerator="cpu", logger=logger, callbacks=list(callbacks), **options
    )
    batches = DataLoader(Noting(12, charges.note), 2), DataLoader(Noting(4, len), 2)
    trainer.fit(model := instrument(Lit()), *batches)
    return model


def test_lightning_needs_only_instrument(tmp_path):
    model = fit_lightning(tmp_path, charges := Charges(), instrument=layerclock.instrument)
    profile = layerclock.report(model)
    assert (profile.step_kind, profile.step.count, profile["net.0"].calls) == ("loop", 5, 2)
    assert profile._run.batch_size == 4
    expected = {"fetch": "data", "copy": "data", "augment": "other", "loss": "loss"}
    assert charges.phases(profile) == expected | {"update": "optimizer"}
    assert layerclock.report(model, "test")["net"].backward is None


def test_lightnings_callback(tmp_path, capsys):
    pytest.importorskip("lightning")
    fit_lightning(tmp_path, Charges(), [callback := layerclock.lightning.Callback()])
    assert str(callback.profile) in capsys.readouterr().out
    found = counts(callback.profile)
    assert [found[x] for x in ("fit", "epoch", "train", "train_batch", "train_step")] == [
        1,
        2,
        2,
        12,
        6,
    ]
    assert [found[x] for x in ("valid", "valid_batch", "valid_pred")] == [2, 4, 4]
    with open(tmp_path / "metrics.csv") as file:
        assert float(list(csv.DictReader(file))[-1]["layerclock/step/count"]) == 5
    assert pickle.loads(pickle.dumps(callback._fit)).profile is None


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}


def trainer_of(model, folder, charges, callbacks=None):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [
        Noting(n, note, lambda x: {"x": x, "labels": x})
        for n, note in ((12, charges.note), (4, len))
    ]
    return transformers.Trainer(model, arguments, None, *data, callbacks=callbacks)


def test_the_trainer_needs_only_instrument(tmp_path):
    trainer_of(model := layerclock.instrument(Regression()), tmp_path, charges := Charges()).train()
    profile = layerclock.report(model)
    assert (profile.step_kind, profile.step.count, profile["net.0"].calls) == ("loop", 5, 2)
    assert (charges.phases(profile), profile.notes) == ({"fetch": "data"}, ())
    assert layerclock.report(model, "test").step.count == 3


def test_the_trainers_callback(tmp_path, capsys):
    pytest.importorskip("transformers")
    callback = layerclock.transformers.Callback()
    (trainer := trainer_of(Regression(), tmp_path, Charges(), [callback])).train()
    assert str(callback.profile) in capsys.readouterr().out
    found = counts(callback.profile)
    assert [found[x] for x in ("fit", "epoch", "train", "train_batch", "train_step")] == [
        1,
        2,
        2,
        6,
        6,
    ]
    assert [found[x] for x in ("valid", "valid_batch", "valid_pred")] == [2, 4, 4]
    logs = trainer.state.log_history
    assert [each["layerclock/step/count"] for each in logs if "layerclock/step/count" in each][
        -1
    ] == 5
    assert sum("loss" in each for each in logs) == 2


def test_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=3
    )
    model, charges = layerclock.instrument(net()), Charges()
    batches = DataLoader(Noting(24, charges.note), 2)
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), batches
    )
    for x in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    profile = layerclock.report(model)
    assert (profile.step.count, profile["0"].calls, charges.phases(profile)) == (
        3,
        3,
        {"fetch": "data"},
    )
