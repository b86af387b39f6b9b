"""The conformance kit: finds the faults that are common in public pooling code, in anyone's plugin."""

from poolbench.conformance.findings import Finding
from poolbench.conformance.kit import assert_conforms, check

__all__ = ["Finding", "assert_conforms", "check"]
