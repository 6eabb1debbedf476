"""The manual's examples that need several ranks."""

from unittest import mock

import manual
import pytest
import torch
import torch.distributed as dist

import fastinf


def run_example(group, page, stand_in):
    (block,) = (b for b in manual.examples(manual.ROOT / "docs" / page) if "tp_" in b)
    # The pool has joined its group already, and keeps it.
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        mock.patch.object(torch.cuda, "is_available", return_value=False),
    ):
        return str(fastinf.explain(manual.run([block], stand_in)["model"]))


@pytest.mark.parametrize("page", ["parallelism.md", "migration.md"])
def test_examples(ranks, page, tmp_path):
    for rank, found in enumerate(ranks.run(4, run_example, page, manual.write_stand_in(tmp_path))):
        assert f"rank {rank} of 4" in found
