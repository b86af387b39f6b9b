"""Kernels written once, as plain Python arithmetic, and run on a CPU through LLVM or on a GPU through Triton.

A kernel is a function `(row, column, *maps, *settings)` that says what happens at one point of a grid, for one image
and one channel. It is called once for each layout of its tensors, so its loops unroll and its branches vanish.
Loops that are too long to unroll are written for LLVM directly: `sorting` here, and `products` and `copying` in
`convolutions`.
"""
