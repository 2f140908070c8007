"""What rows are read from: files, tables, arrays, other libraries' datasets and iterables."""
