"""Shows that the sanitized build is armed. Only tests/emulator/sanitize runs this file."""

import multiprocessing

import pytest
import torch


@pytest.mark.parametrize(
    ("access", "last_offset", "bad_offset", "report"),
    [
        ("load_global", 496, 512, "heap-buffer-overflow"),
        ("load_streaming", 0, -16, "heap-buffer-overflow"),
        ("cp_async_source", 496, 512, "heap-buffer-overflow"),
        ("store_global", 496, 512, "heap-buffer-overflow"),
        ("plain_global_read", 508, 512, "heap-buffer-overflow"),
        ("plain_shared_read", 60, 64, "use-after-poison"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_access_out_of_bounds_is_reported(probe, capfd, access, last_offset, bad_offset, report):
    def run(offset):
        probe(f"access_{access}", option=offset, shared=64)

    run(last_offset)
    child = multiprocessing.get_context("fork").Process(target=run, args=[bad_offset])
    child.start()
    child.join()
    assert child.exitcode == 1
    assert f"AddressSanitizer: {report}" in capfd.readouterr().err


def test_torch_allocates_through_the_preloaded_allocator():
    assert torch.empty(1000).isnan().all()
