"""The package version. The build backend reads `__version__`."""

__version__ = "0.2.1"
