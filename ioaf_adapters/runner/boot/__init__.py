"""`ioaf run` puts this folder on PYTHONPATH, so that each child process starts watching itself."""
