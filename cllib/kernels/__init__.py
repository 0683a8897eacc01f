"""Fused CPU kernels. They change the speed of the plain definitions, never their meaning."""

FILTERS = 16  # the convolutions' width: a constant, so that the compiler knows every stride
