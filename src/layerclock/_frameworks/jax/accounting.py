"""Read a model's costs from a program's jaxpr, and whose weights the optimizer's ops update."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence

from layerclock._errors import gist, log
from layerclock._frameworks.jax import counting
from layerclock._frameworks.jax.describing import Description
from layerclock._frameworks.jax.parameters import Parameters
from layerclock._frameworks.jax.session import JaxSession
from layerclock._frameworks.xla.source import Source
from layerclock._model.records import Mode
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.scopes import Kind, Scope

# A smaller update is not worth a marker, and gets a share of what is left.
_LEAST_BYTES, _LEAST_SHARE = 2**20, 0.02


def account(
    description: Description,
    source: Source,
    sessions: Sequence[JaxSession],
    devices: int,
    mode: Mode | None,
) -> Source:
    """Return `source` with a group for each large update. A fault here costs no timing."""
    updates: dict[int, Scope] = {}
    for session in sessions:
        try:
            updates |= _account_to(session, description, source, devices, mode)
        except Exception as error:
            log.debug("layerclock: a jaxpr could not be counted", exc_info=error)
            if session.selection.costs:
                session.complain(f"A compiled step could not be counted: {gist(error)}.")
    return source.with_scopes(updates)


def _account_to(
    session: JaxSession, description: Description, source: Source, devices: int, mode: Mode | None
) -> dict[int, Scope]:
    replica = session.replicas[0]
    positions = (source.groups[op.group].positions.get(replica) for op in source.ops)
    attributions = [at.attribution if at and at.owner else None for at in positions]
    if not (
        session.selection.costs or any(x.payer.phase == "optimizer" for x in attributions if x)
    ):
        return {}
    flow = description.dataflow()
    parameters = Parameters(flow, attributions, session.holders())
    # Another program may train the weights that this one leaves alone, as in a GAN.
    for key, memory in parameters.training_memory().items():
        if memory.gradients or key not in session.training_memory:
            session.training_memory[key] = memory
    if session.selection.costs and any(at.caller for at in attributions if at):
        weights = parameters.weights
        count = counting.count(flow, source, replica, attributions, weights, devices, mode)
        session.counted_devices = devices
        kind = mode, count.has_backward, frozenset(count.calls)
        session.counts.add(kind, count.batch_shape, count)
    return _large_updates(parameters.updated_layers(), parameters)


def _large_updates(layers: Mapping[int, LayerNode], parameters: Parameters) -> dict[int, Scope]:
    sizes = Counter[LayerNode]()
    for array, weight in parameters.weights.items():
        sizes[weight.node] += array.bytes
    least = max(_LEAST_BYTES, _LEAST_SHARE * sum(sizes[each] for each in set(layers.values())))
    scopes = {x: Scope(Kind.UPDATE, weakref.ref(x.layer())) for x in sizes if sizes[x] >= least}
    return {op: scopes[node] for op, node in layers.items() if node in scopes}
