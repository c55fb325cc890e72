"""Tables, findings, settings, errors, progress, folders and downloads."""
