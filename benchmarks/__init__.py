"""Speed, memory and exactness beside the peers. Run `python -m benchmarks --help`."""
