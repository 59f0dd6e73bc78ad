"""A file of prompts to a file of results, in a run that can be stopped at any moment and resumed.

rows      reads the input, as people save it
layouts   from a row's columns to its prompt
lines     the output's format
journal   the output file: locked, appended to, and mended after a crash
parquet   Parquet files
outputs   a Parquet output, as a journal beside it
identity  whether a run continues the one that began the output
job       the run itself
cluster   the same run on Ray workers

`contenders` makes one such run for each strategy of a comparison.
"""

from forkpoint.batch.lines import read_experiences, read_preferences

__all__ = ["read_experiences", "read_preferences"]
