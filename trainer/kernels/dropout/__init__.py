"""The dropout hash that the plain maths and all kernels share."""
