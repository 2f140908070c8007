"""What runs in place of the frameworks' precompiled kernels, which need a real GPU."""
