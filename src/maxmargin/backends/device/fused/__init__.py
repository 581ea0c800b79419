"""The device's kernels in Triton. Importing any module here imports Triton."""
