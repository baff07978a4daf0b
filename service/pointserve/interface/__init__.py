"""The Python call interface: operator functions, client methods and the pipeline builder."""
