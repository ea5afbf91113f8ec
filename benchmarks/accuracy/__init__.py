"""The error of potencies against the truth or between replicates, compared with that of other tools."""
