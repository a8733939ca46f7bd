"""The instrumented models of PyTorch."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from layerclock._frameworks.patching import Patch
from layerclock._frameworks.torch import anatomy, private_torch
from layerclock._frameworks.torch.costs.counter import Counter
from layerclock._frameworks.torch.costs.probe import TorchProbe
from layerclock._frameworks.torch.costs.training_memory import TrainingMemory
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._model.work import Memory
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.layer_tree import Anatomy
from layerclock._runtime.registry import Registry
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

if TYPE_CHECKING:
    from layerclock._frameworks.concrete.runs import Runs

IN_WHOLE = "is in compiled code that is timed as a whole"


class TorchSession(Session):
    call_hook: ClassVar[Patch]  # on `Module.__call__`
    sees_graphs: ClassVar[bool] = False  # the hooks in `torch.compile` are in place
    followed_elsewhere: ClassVar[tuple[type, ...]] = ()  # modules that another hook sees first
    have_counted: ClassVar[bool] = False  # some model of this process has had `costs=True`
    on_outermost_call: ClassVar[list[Callable[[Any], None]]] = []  # for `layerclock run`

    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy = anatomy) -> None:
        super().__init__(model, selection, anatomy)
        self.calls, self._graphs_compiled = 0, private_torch.graphs_compiled()
        self.encrypted: Runs | None = None  # once Concrete ML has compiled the model
        self.thread = threading.get_ident()  # the one that runs its loop
        self._has_blocks = False  # the user or a trainer says where its steps begin and end
        self.first_part: object = None  # the layer that gets the batch, if the model is not called
        self.waits_for_ranks = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        self.compiled_graphs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.compile_notes: dict[str, None] = {}
        self.training_memory = TrainingMemory()
        self.counter = Counter(self, self.training_memory) if selection.costs else None
        TorchSession.have_counted |= selection.costs
        self.has_trained = False  # it has been called in training mode, with gradients
        self.weight_holders: dict[Hashable, LayerNode | None] = {}  # by the id of a weight
        # For a loop of an optimizer: the stamp of each weight, and the layers that hold them.
        self.update_plans: dict[Hashable, tuple[dict[int, Sequence[int]], set[LayerNode]]] = {}

    @property
    def is_in_own_loop(self) -> bool:
        """Whether its steps are to be made of the calls and phases of the user's loop."""
        return not self._has_blocks

    def note_start(self, scope: Scope) -> None:
        """A step or a call of the model begins with this scope, outside any other."""
        self._has_blocks |= scope.kind in (Kind.RUN, Kind.STEP_BLOCK)

    def clear(self) -> None:
        super().clear()
        self.forget_compiled()
        if self.counter:
            self.counter.start_again()

    def stop(self) -> None:
        super().stop()
        if self.counter:
            self.counter.abandon()

    def with_training_memory(
        self, holders: dict[Hashable, tuple[LayerNode, Memory]]
    ) -> Iterable[tuple[LayerNode, Memory]]:
        return self.training_memory.added_to(holders, self.model())

    def probe(self, profile: Profile) -> TorchProbe:
        """Of several GPUs, the first."""
        gpu = re.match(r"GPU:(\d+)", profile.device)
        return TorchProbe(int(gpu[1]) if gpu else None)

    def forget_compiled(self) -> None:
        """The next steps may run in another way."""
        if self.compile_notes:
            self.compile_notes.clear()
            self.compiled_graphs.clear()
            for node in self.tree.root.descendants():
                node.caveat = None if node.caveat == IN_WHOLE else node.caveat

    def caveats(self) -> list[str]:
        notes = [*self.compile_notes, *(self.counter.notes() if self.counter else ())]
        if self.selection.fused is False and self.compiled_graphs:
            notes.append(
                "fused=False changes nothing under torch.compile. To keep layers apart, run the "
                "model uncompiled, as under torch.compiler.set_stance('force_eager')."
            )
        return notes

    def report(self, mode: Mode | None, in_passing: bool = False) -> Profile:
        if self.encrypted and mode in (None, "predict"):
            return self.encrypted.report(mode)
        if self.counter and not in_passing:
            self.counter.finish_for_report()
        return super().report(mode, in_passing)

    def advice(self) -> str:
        if not self.call_hook.is_outermost:
            return (
                "Another library has replaced torch.nn.Module.__call__ since instrument(). Remove "
                "all models, and instrument them after that library is set up."
            )
        if private_torch.graphs_compiled() > self._graphs_compiled and not self.sees_graphs:
            return (
                f"With PyTorch {torch.__version__}, a model is not seen inside a function under "
                "torch.compile. Compile the model itself."
            )
        for_fhe = " For FHE, run what compile_torch_model makes of it after instrument()."
        return super().advice() + for_fhe * ("concrete.ml" in sys.modules)


sessions: Registry[TorchSession] = Registry("PyTorch")


def key_of(model: Any) -> int:
    """In `sessions`. What `torch.compile` returns stands for the model that it was given."""
    return id(private_torch.uncompiled(model))
