"""What goes to disk: run folders, tables, caches and downloads."""
