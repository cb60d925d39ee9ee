"""The layered engine: spiking layers that run over time."""
