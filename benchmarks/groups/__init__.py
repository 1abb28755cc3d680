"""One module for each table. Its `rows(options)` yields rows, and holds their processes meanwhile."""
