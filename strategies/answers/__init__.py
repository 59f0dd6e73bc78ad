"""One way to find and compare answers, for the searches that vote and for `forkpoint compare`.

find       where a text gives its answer
numbers    numbers in the decimal marks and the groupings of common locales
forms      the form under which two ways to write an answer are the same
symbolic   whether two expressions are equal, through math-verify
grade      a reply against the expected answer
votes      counting answers
"""

from forkpoint.strategies.answers.find import Answer, Extractor, find_answer

__all__ = ["Answer", "Extractor", "find_answer"]
