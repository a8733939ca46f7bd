"""One counted pass of a model: who pays for each op in the log, and what is saved."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from layerclock._analysis.ledger import Access, Count, Ledger, Tensor
from layerclock._frameworks.torch import anatomy, private_torch
from layerclock._frameworks.torch.costs import flops, kernels, program_ops
from layerclock._frameworks.torch.costs.op_log import Op, Operand, op_log, operands_in
from layerclock._frameworks.torch.costs.program_ops import ProgramRun
from layerclock._model.records import Mode, Payer, Shape
from layerclock._runtime.positions import Position
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Session

_LOSS = Payer("loss")  # what runs between a call of the model and its backward pass
_COUNTED_PHASES = ("forward", "loss", "backward", "other")
_FOREIGN, _NUMPY = "a kernel from outside PyTorch", "NumPy code"
_MERGED, _UNOWNED = "a product that layers share", "a product with no sure owner"
_UNSIZED = "a size that depends on the data"


class _Move(NamedTuple):
    first_op: int
    payer: Payer | None  # None between the pieces of a step in the user's own loop
    call: int | None  # the serial of the model's call, where that is a step of its own
    program: ProgramRun | None = None  # it stands for the logged ops up to the next move


class Recording:
    def __init__(self, session: Session, mode: Mode | None, batch_shape: Shape | None) -> None:
        self._session, self._mode, self._batch_shape = session, mode, batch_shape
        self._moves: list[_Move] = []
        self._calls: list[tuple[int, int | None]] = []  # a row, and `_Move.call`
        self._programs: list[ProgramRun] = []
        self._hidden: list[tuple[Payer, str]] = []
        self._trained: set[int | None] = set()  # the calls that a backward pass has reached
        # Where the last such pass began, and the storages that were alive then.
        self._forward_end: tuple[int, dict[int, int]] | None = None
        self._pass_start: tuple[int, dict[int, int]] | None = None

    @property
    def has_backward(self) -> bool:
        return bool(self._trained)

    def move(self, at: Position | None, entered: Scope | None) -> None:
        if at is None or at.owner is None:
            self._moves.append(_Move(op_log.length(), None, None))
            return
        owner, payer = at.owner, at.attribution.payer
        is_call = owner.kind is Kind.LAYER and owner.subject == self._session.model
        call = owner.serial if is_call else None
        if not self._moves:  # it may begin inside a region
            self._calls += [(each, call) for each in payer.layers]
        else:
            self._note_call(at, entered, call)
        self._moves.append(_Move(op_log.length(), payer, call))
        if payer.backward and payer.in_model:
            self._trained.add(call)
            self._forward_end = self._pass_start or self._forward_end

    def add_program(
        self, run: ProgramRun, first_op: int, entries: Sequence[tuple[Position, Scope | None]]
    ) -> None:
        """It has just ended. `entries` are the moves that its code would have made uncompiled."""
        last = self._moves[-1]
        while self._moves[-1].first_op > first_op:  # a custom op in it has called a module
            self._moves.pop()
        self._moves.append(last._replace(first_op=first_op, program=run))
        self._moves.append(last._replace(first_op=op_log.length()))
        self._programs.append(run)
        for at, entered in entries:
            self._note_call(at, entered, last.call)

    def _note_call(self, at: Position, entered: Scope | None, call: int | None) -> None:
        row, payer = at.attribution.row, at.attribution.payer
        if entered and entered is at.innermost and row and row.timed and not payer.backward:
            self._calls.append((row.number, call))

    def begin_backward(self, gradients: Iterable[Any]) -> None:
        """The gradients that it starts from are alive too, and were not saved."""
        given = {private_torch.storage_id(each) for each in gradients if each is not None}
        alive = {key: size for key, size in self._live_storages().items() if key not in given}
        self._pass_start = op_log.length(), alive

    def hide(self, payer: Payer, what: str) -> None:
        """It does work that the log cannot show."""
        self._hidden.append((payer, what))

    def close(self, joins_calls: bool) -> Count:
        """Unless `joins_calls`, a call of the model without gradients is another step."""
        calls = [move.call for move in self._moves if move.call is not None]
        own = (calls if joins_calls else self._trained) if self._trained else calls[:1]
        others = set(calls).difference(own)
        books = _Books(self._weights())
        for row, call in self._calls:
            if call not in others:
                books.ledger.call(row)
        self._enter_ops(books, others)
        books.hidden.update(self._hidden)
        mirrors = {x.payer.layers: x.payer for x in self._moves if x.payer and x.payer.backward}
        for payer, what in books.hidden:  # its gradient may be as hidden
            for each in (payer, mirrors.get(payer.layers, payer)):
                books.ledger.cannot_count(each, what)
        if self._forward_end:
            books.keep_saved(*self._forward_end, self._live_storages())
        is_compiled = any(x.program and x.payer and x.payer.in_model for x in self._moves)
        return books.ledger.close(
            "inductor" if is_compiled else "eager", self._mode, self._batch_shape
        )

    def held_so_far(self) -> Counter[int | None]:
        """For a pass that has failed: the bytes that are alive, by the row that made them."""
        books = _Books(self._weights())
        self._enter_ops(books, set())
        books.keep_alive(self._live_storages())
        return books.ledger.saved()

    def _live_storages(self) -> dict[int, int]:
        moments = (each for run in self._programs for each in (run.before, run.after))
        found = {key: size for each in moments for key, size in each.live_storages().items()}
        return found | op_log.live_storages()

    def _enter_ops(self, books: _Books, other_calls: set[int]) -> None:
        logged = op_log.read(self._moves[0].first_op)
        starts = [bisect_left(logged, x.first_op, key=lambda op: op.number) for x in self._moves]
        for move, start, end in zip(self._moves, starts, [*starts[1:], None], strict=True):
            payer = move.payer or (_LOSS if self._trained else None)
            if not payer or payer.phase not in _COUNTED_PHASES or move.call in other_calls:
                continue
            if move.program:
                # A forward program may have logged no op, and so be level with the backward pass.
                books.enter_program(move.program, move.first_op - (not payer.backward), payer)
                continue
            for outermost in logged[start:end]:
                # What `Tensor.numpy` calls is itself no kernel.
                ops = [outermost] if _leaves_for_numpy(outermost) else []
                for op in ops or kernels.kernels_in([outermost]):
                    books.enter(op, op is outermost, payer)

    def _weights(self) -> set[int | None]:
        """Their gradients too, which are held beside what is saved."""
        weights = list(anatomy.weights_of(self._session.model()))
        gradients = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        return set(map(private_torch.storage_id, weights + gradients))


def _leaves_for_numpy(op: Op) -> bool:
    return op.name == "aten::resolve_conj"


class _Books:
    """Feeds a ledger, with one of its tensors for each storage."""

    def __init__(self, weights: set[int | None]) -> None:
        self.ledger, self._weights = Ledger(), weights
        self._tensors: dict[int, Tensor] = {}
        self._makers: dict[int, Payer] = {}
        self._last_reads: dict[int, tuple[int, Payer]] = {}  # with the op's number
        self._first_readers: dict[int, Payer] = {}
        self._unwritten: dict[int, Payer] = {}  # allocated, and not yet written by any op
        self._overwritten: set[int] = set()  # they no longer hold what was saved
        self._in_numpy: set[tuple[int, ...]] = set()
        self.hidden: set[tuple[Payer, str]] = set()  # work that is no op, with its name

    def enter(self, op: Op, is_outermost: bool, payer: Payer) -> None:
        arguments = operands_in(op.arguments)
        given = {each.storage for each in arguments}
        for each in op.results:
            if each.bytes and each.storage not in given and each.storage not in self._tensors:
                self._makers[each.storage] = payer
        reads, writes = ([], []) if _leaves_for_numpy(op) else kernels.accesses(op)
        for each in (*arguments, *op.results) if payer.in_model or writes else ():
            self._tensor(each)
        self._look_for_foreign_work(op, is_outermost, payer, reads, writes)
        if (found := flops.of(op)) is None:
            self.ledger.cannot_count(payer, op.name.removeprefix("aten::"))
        if writes:
            self.ledger.op(payer, self._accesses(reads), self._accesses(writes), *found or ())
        for each in reads:
            if each.storage not in self._overwritten:
                self._last_reads[each.storage] = op.number, payer
            self._first_readers.setdefault(each.storage, payer)

    def enter_program(self, run: ProgramRun, number: int, caller: Payer) -> None:
        ops = []
        for op, groups, has_sizes in run.ops(number):
            owners = list(dict.fromkeys(run.payers[each] for each in groups if run.payers))
            ops.append((op, payer := owners[0] if owners else caller))
            if not has_sizes:
                self.ledger.cannot_count(payer, _UNSIZED)
            if len(owners) != 1 and flops.may_have_any(op):
                for each in owners or run.payers:
                    self.ledger.cannot_count(each, _MERGED if owners else _UNOWNED)
        for op, payer in program_ops.fused(ops):
            self.enter(op, False, payer)
        self._overwritten |= run.overwritten()

    def keep_saved(self, first_op: int, before: dict[int, int], after: dict[int, int]) -> None:
        """Saved is what was alive as the backward pass began, and what that then read or freed.

        The first layer to need a tensor reads it last. Hooks on saved tensors would be more
        direct, but they switch off autograd's check for changes in place.
        """
        for storage, size in before.items():
            read_at, reader = self._last_reads.get(storage, (-1, None))
            if read_at >= first_op and reader:
                self._keep(reader, storage, size)
            elif storage not in after and storage in self._makers:
                self._keep(self._makers[storage], storage, size)

    def keep_alive(self, alive: dict[int, int]) -> None:
        for storage, size in alive.items():
            payer = self._makers.get(storage) or self._first_readers.get(storage)
            if payer and not payer.backward:
                self._keep(payer, storage, size)

    def _keep(self, payer: Payer, storage: int, size: int) -> None:
        """FSDP shrinks a storage to nothing, and does not free it."""
        if size and storage in self._tensors:
            self.ledger.keep(payer, self._tensors[storage])

    def _tensor(self, operand: Operand) -> Tensor:
        """A batch may be a slice of the whole data set. So of older storages, only that counts."""
        if (tensor := self._tensors.get(operand.storage)) is None:
            tensor = self._tensors[operand.storage] = Tensor(0, operand.storage in self._weights)
        is_whole = tensor.is_weight or operand.storage in self._makers
        tensor.bytes = max(tensor.bytes, operand.storage_bytes if is_whole else operand.bytes)
        return tensor

    def _accesses(self, operands: list[Operand]) -> list[Access]:
        return [(self._tensor(each), each.bytes) for each in operands]

    def _look_for_foreign_work(
        self, op: Op, is_outermost: bool, payer: Payer, reads: list[Operand], writes: list[Operand]
    ) -> None:
        """Triton's kernels, an extension's and NumPy are no ops. Only their results show."""
        results = [each for each in op.results if each.bytes]
        if _leaves_for_numpy(op):
            self._in_numpy.add(payer.layers)
        elif op.name == "aten::lift_fresh":  # as in `torch.from_numpy` and `torch.tensor`
            writes = results
            if payer.layers in self._in_numpy and any(_is_activation(x) for x in results):
                self.hidden.add((payer, _NUMPY))
        elif kernels.only_allocates(op) and is_outermost:
            self._unwritten.update((each.storage, payer) for each in results)
        elif not op.name.startswith("aten::"):  # the schema of a collective shows no writes
            writes = operands_in(op.arguments) if op.name != flops.FUSED else writes
        for each in writes:
            self._unwritten.pop(each.storage, None)
        for each in reads:
            if maker := self._unwritten.pop(each.storage, None):
                self.hidden.add((maker, _FOREIGN))


def _is_activation(operand: Operand) -> bool:
    """Models also make lists of indices, sizes and single numbers from tensors."""
    return bool(operand.shape) and operand.dtype in ("Float", "Double", "Half")
