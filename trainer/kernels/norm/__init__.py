"""The fused dropout, residual and norm kernel."""
