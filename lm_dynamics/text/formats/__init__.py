"""The file formats that text, and words with labels, are read from."""
