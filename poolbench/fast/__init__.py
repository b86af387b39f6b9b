"""All that exists only for speed, and the audit that admits it. Nothing here may change a result beyond rounding."""
