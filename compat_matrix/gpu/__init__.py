"""One offline run on a GPU, within ten minutes: `python -m compat_matrix.gpu --help`."""
