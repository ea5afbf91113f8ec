"""Reading files as cells of text and numbers, without interpreting their columns."""
