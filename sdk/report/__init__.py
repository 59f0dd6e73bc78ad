"""Pages that show what a strategy did, and how strategies compare. Each is one file, with no script.

page         the frame and the escaping, with chart for the axes
trace        one call, token by token
running      runs several strategies on the same problems
scores       what `forkpoint compare` measures
comparison   those scores as a table and a plot
"""

from forkpoint.report.page import Page
from forkpoint.report.running import compare
from forkpoint.report.scores import Scores
from forkpoint.report.trace import trace_page

__all__ = ["Page", "Scores", "compare", "trace_page"]
