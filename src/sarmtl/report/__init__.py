"""HTML reports, tables and figures, generated from the files in run directories."""
