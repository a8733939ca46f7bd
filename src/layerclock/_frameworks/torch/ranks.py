"""Bring the profiles of a job's ranks together, through `torch.distributed`."""

from __future__ import annotations

import json
import os
from datetime import timedelta

import torch.distributed as dist

from layerclock._analysis import merging
from layerclock._analysis.thinning import thinned
from layerclock._errors import gist, log
from layerclock._export import schema
from layerclock._export.rank_files import Rank
from layerclock._model.profile import Profile

_PATIENCE = timedelta(seconds=20)  # torchrun kills a rank 30 s after it has asked it to stop


def own_rank() -> Rank | None:
    if not (dist.is_available() and dist.is_initialized()):
        return Rank.from_environment()
    return Rank(dist.get_rank(), dist.get_world_size()) if dist.get_world_size() > 1 else None


def gather(profile: Profile | None) -> Profile | None:
    """A collective: every rank must call it, even one that has no profile."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return profile
    profiles: list[Profile | None] = [None] * dist.get_world_size()
    dist.all_gather_object(profiles, profile)
    given = {number: each for number, each in enumerate(profiles) if each is not None}
    return merging.merge(given, len(profiles)) if given else None


def gather_at_exit(profile: Profile, key: str, rank: Rank) -> Profile | None:
    """Through the store of `torchrun`, which outlives the process group and any rank that died.

    Rank 0 gets the merged profile, and the others None. If that fails, each keeps its own.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return profile
    key = f"layerclock/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{key}"
    keys = [f"{key}/{number}" for number in range(rank.world_size)]
    try:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*address, is_master=False, timeout=_PATIENCE)
        if rank.number:
            store.set(keys[rank.number], json.dumps(schema.to_data(thinned(profile))))
            return None
        profiles = {0: profile}
        for number in range(1, rank.world_size):
            try:
                profiles[number] = schema.from_data(json.loads(store.get(keys[number])))
            except RuntimeError:  # it has died. The others have had their time by now.
                store.set_timeout(timedelta(milliseconds=50))
        return merging.merge(profiles, rank.world_size)
    except (RuntimeError, ValueError) as error:
        log.warning("layerclock: the ranks' profiles are not merged: %s", gist(error))
        return profile
