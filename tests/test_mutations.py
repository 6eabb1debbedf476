"""ci/mutate is too slow for every change, but its table must keep up with the source."""

import runpy
from pathlib import Path


def test_every_mutation_still_applies():
    script = runpy.run_path(str(Path(__file__).parents[1] / "ci/mutate"))
    mutations = list(script["read_table"]())
    assert {mutation.part for mutation in mutations} == {"cpu", "cuda", "fastinf"}
    assert [str(mutation) for mutation in mutations if not mutation.applies()] == []
