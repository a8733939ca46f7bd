"""What PyTorch adds to the runtime's tracker: its GPUs, and a cursor that repeats moves in C++."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from typing import Any, ClassVar

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError
from layerclock._frameworks.torch import anatomy, gpus, idle_layers, tensors
from layerclock._frameworks.torch.costs import failures
from layerclock._frameworks.torch.costs.counter import Counter
from layerclock._frameworks.torch.costs.op_log import op_log
from layerclock._frameworks.torch.node_owners import FORGOTTEN, NOWHERE, Frame
from layerclock._frameworks.torch.private_torch import next_node_number
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._model.records import EXECUTIONS, PASSES, Mode, Payer, Phase, Signal
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.positions import Positions, note_output
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Replica, Session
from layerclock._runtime.stamps import Stamps, stamps_for_move
from layerclock._runtime.streams import SharedStream
from layerclock._runtime.tracker import ThreadTracker

# No graph says when it is freed. So once a cursor has noted many moves it forgets the oldest: after
# a backward pass, and at the limit during a forward pass too.
_MANY_MOVES, _MOST_MOVES = 2**17, 2**20
_FORGOTTEN = _core.Frame(FORGOTTEN, 0, -1, 0, 0)
INDUCTOR = EXECUTIONS.index("inductor")


def native_of(attribution: Attribution) -> _core.CallNode:
    if attribution.native is None:
        attribution.native = _core.CallNode(attribution, attribution.stamp)
    return attribution.native


def _torch(replica: Replica) -> TorchSession:
    return replica.session  # type: ignore[return-value]


class TorchTracker(ThreadTracker):
    busy: ClassVar[set[TorchTracker]] = set()  # those of all threads that are inside a scope

    def __init__(self, cursor: _core.Cursor) -> None:
        self.in_backward = False
        self.is_counted = False  # the op log is open, so every move must be made in Python
        self.backward_start: Positions = {}  # where the pass under way began
        self.frame, self._cursor = NOWHERE, cursor  # that of the thread that made the last move
        self._native: _core.Frame | None = None
        self._frame_key: object = None
        self._placed: tuple[Positions, Attribution | None] = {}, None
        super().__init__()

    @property
    def positions(self) -> Positions:
        """The cursor may have moved on since they were set."""
        positions, placed = self._placed
        attribution = self._cursor.attribution()
        return positions if attribution is placed else self.frame.at(attribution)

    @positions.setter
    def positions(self, new: Positions) -> None:
        if new or self._placed[0]:
            self._place(new)

    def stream_of(self, replica: Replica) -> SharedStream | None:
        return gpus.current_stream(self.gpus[replica]) if replica in self.gpus else None

    def stream_number(self, replica: Replica) -> int:
        """For a marker that is written without a move. The host's is 0."""
        if (stream := self.stream_of(replica)) is None:
            return 0
        self.hold(stream)
        return stream.number

    def counters(self) -> list[Counter]:
        """Those that are counting this thread's ops."""
        found = (each.counter for each in list(sessions.values())) if self.is_counted else ()
        return [each for each in found if each and each.is_counting(self)]

    @guarded
    def note_compiled(self) -> None:
        """Charge the present layers anew, with a record that says that they run compiled."""
        for replica, at in self.positions.items():
            if at.owner and at.attribution.payer.in_model:
                if counter := _torch(replica).counter:
                    counter.note_compiled()
                stream = self.stream_number(replica)
                _core.write(at.attribution.stamp, self.thread_id, stream, INDUCTOR)

    def move_to(self, new: Positions, entered: Scope | None = None, failed: bool = False) -> None:
        if not TorchSession.have_counted:
            ThreadTracker.move_to(self, new, entered, failed)
            return
        old = self.positions
        if failed:
            self.note_failure(sys.exc_info()[1])
        ThreadTracker.move_to(self, new, entered, failed)
        self._count_move(old, new, entered, failed)

    def note_failure(self, error: BaseException | None, phase: Phase | None = None) -> None:
        """An error gets just one note, so the model that is furthest in comes first."""
        untimed = Payer(phase or PASSES[self.in_backward], backward=self.in_backward)
        payers = dict.fromkeys([*self.untimed, *self.skipping], untimed)
        payers |= {each.session: at.attribution.payer for each, at in self.positions.items()}
        for session in sorted(payers, key=lambda each: not payers[each].in_model):
            if error and isinstance(session, TorchSession) and session.counter:
                failures.explain(error, session, session.counter, payers[session])

    @guarded
    def _count_move(
        self, old: Positions, new: Positions, entered: Scope | None, failed: bool
    ) -> None:
        for replica in old | new:
            if counter := _torch(replica).counter:
                before, after = old.get(replica), new.get(replica)
                if failed and before and before.in_step and not (after and after.in_step):
                    counter.abandon_step()
                counter.moved(self, before, after, entered)
        was_counted = self.is_counted
        if not self.in_backward:  # whose moves the engine's threads may make
            op_log.remove_idle_callback()
            self.is_counted = op_log.is_watching
        if self.is_counted is not was_counted:
            self._place(new)
        for replica, at in new.items() if self.is_counted else ():
            is_new = not was_counted or replica not in old or old[replica].owner is not at.owner
            if is_new and at.owner:
                replica.journal.signal(Signal.WARM_UP)
                if counter := _torch(replica).counter:
                    counter.note_slowed()

    @guarded
    def record(self, new: Positions, stamps: Stamps) -> None:
        frame = self.frame
        if self.gpus and self.gpus is not frame.gpus and frame.positions:
            # That is where the work since the last move has turned out to run.
            self._cursor.amend(
                _core.Frame(frame._replace(gpus=self.gpus), self.thread_id, -1, 0, 0)
            )
        if not (new and frame.positions):
            (self.busy.add if new else self.busy.discard)(self)
            if not (new or frame.positions):
                self._place(new)  # whether it skips calls may have changed
        ThreadTracker.record(self, new, stamps)

    def remember_layer(self, outer: Positions, scope: Scope) -> None:
        """Only inside a model is the move the same in every step."""
        replica, inner = self.frame.replica, self.positions
        if scope.kind is not Kind.LAYER or replica not in outer or not scope.subject:
            return
        before, after = outer[replica].attribution, inner[replica].attribution
        if not (before.caller and after.caller and inner[replica].innermost is scope):
            return
        links, part = [], after.caller
        while part is not before.caller and part.parent and part.parent.layer() is not None:
            if anatomy.names_its_parts(holder := part.parent.layer()):
                links.append((holder, part.name))
            part = part.parent
        entering = stamps_for_move(outer, inner, scope).get(replica)
        native_of(before).learn(scope.subject(), links, native_of(after), entering)

    def forget_old_moves(self) -> None:
        thread.cursor.forget_oldest(_MANY_MOVES, _FORGOTTEN)

    def forget_all_moves(self) -> None:
        """They would keep the recordings of models that are no longer instrumented alive."""
        thread.cursor.forget_all()

    def _place(self, new: Positions) -> None:
        if (cursor := thread.cursor) is not self._cursor:  # one of the engine's threads takes over
            self._cursor.place(None, None, 0, False, 0, 0)
            self._cursor = cursor
        recording = [at for at in new.values() if at.owner]
        only = recording[0] if len(recording) == 1 else None
        stream = self.stream_of(only.replica) if only else None
        key = (only.replica, only.owner, only.step, stream) if only and len(new) == 1 else None
        if key is None or key != self._frame_key or self.gpus is not self.frame.gpus:
            self._frame_key = None  # in case Ctrl-C strikes in between
            self.frame = Frame(new, self.gpus, only.replica if only else None) if new else NOWHERE
            self._native, self._frame_key = self._native_frame(stream) if new else None, key
        self._placed = new, (attribution := only.attribution if only else None)
        node = native_of(attribution) if attribution else None
        skips = not new and bool(self.untimed) and set(self.untimed).issuperset(sessions.values())
        last_position = 0 if self.is_counted else collector.urgent_at
        cursor.place(self._native, node, next_node_number(), skips, last_position, _MOST_MOVES)
        cursor.forget_oldest(_MOST_MOVES, _FORGOTTEN)

    def _native_frame(self, stream: SharedStream | None) -> _core.Frame:
        if stream is None or self.frame.replica is None:
            return _core.Frame(self.frame, self.thread_id, -1, 0, 0)
        self.hold(stream)
        device = self.gpus[self.frame.replica]
        return _core.Frame(self.frame, self.thread_id, device, stream.handle, stream.number)

    def begin(
        self,
        scope: Scope,
        starting: Iterable[TorchSession],
        mode: Mode | None = None,
        batch: Any = None,
        trainer_steps: int | None = None,
    ) -> OpenScope:
        """A scope in which the models of `starting` may begin a step."""
        starting = [each for each in starting if not (each.stopped or each in self.untimed)]
        for session in starting:
            if not ((at := self.positions.get(session.replicas[0])) and at.in_step):
                session.note_start(scope)
                self._find_gpu(session, scope, batch)
        timed = [each for each in starting if each not in scope.untimed]
        return OpenScope(self, scope, timed, mode, trainer_steps)

    @guarded
    def saw_output(
        self, module: Any, output: Any, args: Any, before: idle_layers.State | None = None
    ) -> None:
        if not self._placed[0]:  # as in an untimed step
            return
        if (is_idle := idle_layers.was_idle(module, args, output, before)) is None:
            callers = (at.attribution.caller for at in self.positions.values())
            is_idle = any(x and x.layer() is module and x.returns_input for x in callers)
        note_output(self.positions, module, tensors.output_shape_of(output), is_idle)
        if (at := self._cursor.attribution()) and at.caller and at.caller.layer() is module:
            shape = at.caller.output_shape
            native_of(at).output_shape = shape[0] if shape and type(shape[0]) is tuple else shape
        if (gpu := gpus.gpu_that_made(tensors.tensors_in(output))) is not None:
            self.follow_to_gpu(gpu)

    @guarded
    def _find_gpu(self, session: Session, scope: Scope, batch: Any) -> None:
        try:
            if (gpu := gpus.home_of(session.model(), batch)) is not None:
                self.gpus = self.gpus | {session.replicas[0]: gpu}
        except LayerclockError as error:
            session.complain(f"Some steps are not timed. {error}")
            scope.untimed += (session,)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.cursor = _core.Cursor()
        self.capsule = self.cursor.capsule()
        self.tracker = TorchTracker(self.cursor)  # in a GPU's backward pass, the waiting thread's
        self.wrapped: Any = None  # a module whose call has begun with that of its compiled wrapper
        self.compiles_untouched = False  # in a step that is timed as a whole, and needs no markers
        self.in_handed_module = False  # one that another thread has handed to this one


thread = _Thread()
