"""Between PyTorch's modules, which own their parameters, and functions, which are given them."""
