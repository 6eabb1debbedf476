"""Process groups of the same ranks as the user's, which torch.distributed does not know of.

`dist.new_group` would need every process of the job to call it, and not only those ranks.
"""

from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_CONTROL_GROUPS: WeakKeyDictionary["dist.ProcessGroup", "dist.ProcessGroup"] = WeakKeyDictionary()


def control_group(group: "dist.ProcessGroup") -> "dist.ProcessGroup":
    """Returns a group for CPU tensors: this one if it takes them, and otherwise one on gloo."""
    if "cpu" in dist.get_backend_config(group):
        return group
    if group not in _CONTROL_GROUPS:
        try:
            _CONTROL_GROUPS[group] = private_group(group, "gloo")
        except RuntimeError as error:
            raise RuntimeError(
                "the tensor-parallel ranks could not connect over gloo, which carries their "
                f"messages: set GLOO_SOCKET_IFNAME to the interface that joins them ({error})"
            ) from error
    return _CONTROL_GROUPS[group]


def private_group(group: "dist.ProcessGroup", name: Literal["gloo", "nccl"]) -> "dist.ProcessGroup":
    """Connects the group's ranks anew, with its timeout. All of them must call this together."""
    rank, size, store = group.rank(), group.size(), group.get_group_store()
    # A store outlives its groups, so each connection needs keys that no earlier one has used.
    store = dist.PrefixStore(f"fastinf/{store.add(f'fastinf/rank {rank}', 1)}", store)
    source: Any = group._get_backend(group._device_types[0])
    timeout, kind = source.options._timeout, getattr(dist.ProcessGroup.BackendType, name.upper())
    backend: Any
    if name == "gloo":
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    else:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
    backend._set_sequence_number_for_group()
    private = dist.ProcessGroup(store, rank, size)
    private._set_default_backend(kind)
    private._register_backend(torch.device("cpu" if name == "gloo" else "cuda"), kind, backend)
    return private
