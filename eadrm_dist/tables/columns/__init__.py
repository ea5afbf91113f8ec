"""Schema inference: the header of a table, and which of its columns hold doses, responses and labels."""
