"""What the metadata of a thousand ranks and 10 TB costs. Run `python -m benchmarks.metadata`."""
