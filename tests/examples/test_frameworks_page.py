"""docs/guides/frameworks.md shows only code that the other tests here run."""

import re
import textwrap

from support.torchrun import EXAMPLES, ROOT

PAGE = ROOT / "docs/guides/frameworks.md"


def test_each_block_is_an_excerpt():
    files = [*EXAMPLES.glob("train*.py"), ROOT / "tests" / "support" / "framework_ranks.py"]
    code = "".join(file.read_text() for file in files)
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert any("\n" + textwrap.indent(block, " " * depth) in code for depth in (0, 4, 8)), block
