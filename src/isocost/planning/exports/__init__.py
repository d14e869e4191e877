"""A plan as the files that launch it, one for each tool."""
