"""The GPU benchmark at toy sizes, so that no time on a GPU goes on its bugs."""

import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_reports_every_group(tmp_path):
    options = ["--toy", "--llamas", "Llama-3.2-1B", "--no-compile", "--out", tmp_path]
    options += ["--only", "kernels", "models"]  # serving has a test of its own
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "benchmark.json").read_text())["results"]
    assert {result["group"] for result in results} == {
        *("norm", "linear", "dequantize", "experts", "decode attention", "prefill attention"),
        *("generate", "forward", "start"),
    }
    quantized = {result["group"] for result in results if "bf16" in result["peers"]}
    assert quantized == {"linear", "experts", "generate"}
    assert all(f"{result['group']}: {result['name']}" in run.stdout for result in results)
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
