"""What PyTorch adds to the runtime's tracker: its GPUs, and the owners of autograd nodes."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, ClassVar

from layerclock._errors import LayerclockError
from layerclock._frameworks.torch import gpus, tensors
from layerclock._frameworks.torch.node_owners import NodeOwners
from layerclock._model.records import Mode
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.positions import Positions, note_output
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Scope
from layerclock._runtime.session import Replica, Session
from layerclock._runtime.stamps import Stamps
from layerclock._runtime.streams import SharedStream
from layerclock._runtime.tracker import ThreadTracker


class TorchTracker(ThreadTracker):
    busy: ClassVar[set[TorchTracker]] = set()  # those of all threads that are inside a scope

    def __init__(self) -> None:
        super().__init__()
        self.in_backward = False

    def stream_of(self, replica: Replica) -> SharedStream | None:
        return gpus.current_stream(self.gpus[replica]) if replica in self.gpus else None

    @guarded
    def record(self, new: Positions, stamps: Stamps) -> None:
        thread.node_owners.add(new, self.gpus)
        if not (new and self.positions):
            (self.busy.add if new else self.busy.discard)(self)
        ThreadTracker.record(self, new, stamps)

    def begin(
        self, scope: Scope, starting: Iterable[Session], mode: Mode | None = None, batch: Any = None
    ) -> OpenScope:
        """A scope in which the models of `starting` may begin a step."""
        starting = [each for each in starting if not (each.stopped or each in self.untimed)]
        for session in starting:
            self._find_gpu(session, scope, batch)
        return OpenScope(self, scope, [s for s in starting if s not in scope.untimed], mode)

    @guarded
    def saw_output(self, module: Any, output: Any, args: Any) -> None:
        is_input = bool(args) and output is args[0] and getattr(output, "requires_grad", False)
        note_output(self.positions, module, tensors.output_shape_of(output), is_input)
        if (gpu := gpus.gpu_that_made(tensors.tensors_in(output))) is not None:
            self.follow_to_gpu(gpu)

    @guarded
    def _find_gpu(self, session: Session, scope: Scope, batch: Any) -> None:
        replica = session.replicas[0]
        if replica in self.positions and self.positions[replica].in_step:
            return
        try:
            if (gpu := gpus.home_of(session.model(), batch)) is not None:
                self.gpus = self.gpus | {replica: gpu}
        except LayerclockError as error:
            session.complain(f"Some steps are not timed. {error}")
            scope.untimed += (session,)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tracker = TorchTracker()  # in a backward pass on a GPU, that of the thread that waits
        self.node_owners = NodeOwners()
        self.in_handed_module = False  # one that another thread has handed to this one


thread = _Thread()
