"""Pages that show what a strategy did, and how strategies compare. Each is one file, with no script.

page      the frame, the escaping and the chart that both kinds share
trace     one call, token by token
scores    what `forkpoint compare` measures
"""

from forkpoint.report.page import Page
from forkpoint.report.trace import trace_page

__all__ = ["Page", "trace_page"]
