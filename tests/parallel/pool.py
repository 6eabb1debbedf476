"""Gloo ranks on loopback that outlive a test, since a new process takes seconds to import torch."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

SECONDS = 120  # after which a rank counts as hung

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fastinf.api", "transformers.models.llama.modeling_llama"])


class Pool:
    def __init__(self, size=4):
        self._size, self._processes, self._pipes = size, [], []

    def run(self, size, function, *args):
        """Calls `function(group, *args)` on the first `size` ranks, and returns their results.

        `function` lies at the top level of a module. A rank that exits gives None.
        """
        if not self._processes:
            self._start()
        waiting, results = self._pipes[:size], {}
        for pipe in waiting:
            pipe.send_bytes(pickle.dumps((size, function, args)))
        try:
            while pending := [pipe for pipe in waiting if pipe not in results]:
                if not (ready := wait(pending, SECONDS)):
                    pytest.fail(f"ranks {[waiting.index(pipe) for pipe in pending]} hang")
                results |= {pipe: _receive(pipe, waiting.index(pipe)) for pipe in ready}
        except BaseException:
            self.close()  # the others may be waiting for the one that failed
            raise
        return [results[pipe] for pipe in waiting]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self._size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, f"{self._folder.name}/store", rank, self._size)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()


def _receive(pipe, rank):
    try:
        failure, result = pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None
    if failure:
        pytest.fail(f"on rank {rank}:\n{failure}", pytrace=False)
    return result


def _serve(pipe, store, rank, world):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "fastinf")
    options = {"timeout": timedelta(seconds=SECONDS // 2)}
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world, **options)
    groups = {size: dist.new_group(list(range(size)), **options) for size in range(1, world)}
    groups[world] = dist.group.WORLD
    while True:
        message = pipe.recv_bytes()
        try:
            size, function, args = pickle.loads(message)
            reply = pickle.dumps((None, function(groups[size], *args)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
