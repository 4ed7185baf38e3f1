import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

ORDER_SAGA = """\
1. An order that goes through.
   reserved the stock for o1
   charged o1
   shipped p1 to Lyon
   completed: tracking-p1
2. An order that cannot be shipped.
   reserved the stock for o2
   charged o2
   refunded o2
   released the stock for o2
   failed: no carrier goes there
3. An order that is cancelled while it waits for the warehouse.
   reserved the stock for o3
   charged o3
   refunded o3
   released the stock for o3
   cancelled: the customer changed their mind
"""

FAIR_IMPORT = """\
the clinic, the bakery and the florist are done
megacorp's first import is running
its second is pending
megacorp has 1010 rows
"""

CHAT_AGENT = """\
> Tidy my files.
I will delete the old logs. [allow delete_logs? yes]
Three files are gone. [done]
> And the backups.
Those too, then. [allow delete_backups? no]
I have left them alone. [done]
> Tell me a long story.
Once upon a …
> Never mind.
[interrupted]
Another time. [done]
> Bye.
The history has 11 entries.
"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [("order_saga", ORDER_SAGA), ("chat_agent", CHAT_AGENT), ("fair_import", FAIR_IMPORT)],
    ids=["order_saga", "chat_agent", "fair_import"],
)
def test_the_example_prints_its_story(name, expected, tmp_path):
    command = [sys.executable, "-X", "utf8", EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=60)
    assert (done.stdout, done.stderr, done.returncode) == (expected, "", 0)
