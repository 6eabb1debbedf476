import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "ops.md"


def test_the_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(example, names)
    assert names["inner"].shape == (4, 7, 128)
    assert names["out"].isfinite().all()
    assert names["cached"] == [21, 4]
