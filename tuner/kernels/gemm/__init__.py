"""The `linear` kernel. (A package named `linear` would hide the function `kernels.linear`.)"""
