"""Times the `cuda` backend beside its peers. Run `python -m benchmarks.gpu --help`."""
