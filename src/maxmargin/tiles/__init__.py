"""Evaluation of kernel matrices on the CPU, tile by tile, with bounds on their rounding. Private.

A kernel is lowered to an expression (`expression`), which `evaluation.bind` binds to data. The
result has the interface of `interface`, implemented by the C++ loops (`native`), by calls of a
Python function (`python_kernel`), from a matrix in memory (`stored`, checked by `symmetry`) or
through the weight vector w (`linear`). `features` chooses the layout and the arithmetic, and
`rounding` bounds the errors. `basis` serves models on centers.
"""
