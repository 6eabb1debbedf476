"""An engine's defaults that follow from its device: the size of a pass, and of the cache."""

from pathlib import Path

import torch

from fastinf.model.recordings import MAX_IDLE_BYTES

CPU_CACHE_BYTES = 2 << 30
CPU_BATCH_TOKENS = 768

_LARGE_GPU_BYTES = 70 << 30
_LARGE_GPU_BATCH_TOKENS, _SMALL_GPU_BATCH_TOKENS, _MIN_BATCH_TOKENS = 8192, 2048, 256
# Where the GPU shares the host's memory, every other program needs some too.
_CACHE_FRACTION, _INTEGRATED_CACHE_FRACTION = 0.9, 0.5
_MEMINFO = Path("/proc/meminfo")


def default_batch_tokens(device: torch.device, token_bytes: int) -> int:
    """Returns the most tokens in a pass, given the activations and the cache that each takes.

    A GPU that the weights nearly fill gets shorter passes, which leave the cache half its memory.
    """
    if device.type != "cuda":
        return CPU_BATCH_TOKENS
    gpu = torch.cuda.get_device_properties(device)
    is_large = gpu.major >= 9 and gpu.total_memory >= _LARGE_GPU_BYTES
    tokens = _LARGE_GPU_BATCH_TOKENS if is_large else _SMALL_GPU_BATCH_TOKENS
    free = free_bytes(device)
    while tokens > _MIN_BATCH_TOKENS and tokens * token_bytes > free // 2:
        tokens //= 2
    return tokens


def free_bytes(device: torch.device) -> int:
    """Returns the memory that a GPU can still give. What torch's allocator holds is not free."""
    if not torch.cuda.get_device_properties(device).is_integrated:
        return torch.cuda.mem_get_info(device)[0]
    # There CUDA counts the page cache as used, although the kernel gives it up on demand.
    fields = dict(line.split()[:2] for line in _MEMINFO.read_text().splitlines())
    return int(fields["MemAvailable:"]) << 10


def cache_budget(device: torch.device, free: int, fraction: float | None) -> int:
    """Returns the cache's share of the GPU memory that is `free` beside the largest pass.

    Whatever the fraction, up to half of that memory is left for recordings that are made later.
    """
    if fraction is None:
        is_integrated = torch.cuda.get_device_properties(device).is_integrated
        fraction = _INTEGRATED_CACHE_FRACTION if is_integrated else _CACHE_FRACTION
    return min(int(fraction * free), max(free - 2 * MAX_IDLE_BYTES["cuda"], free // 2))
