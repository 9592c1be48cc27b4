"""Differentiable forms of the pieces of a fused network. Private: only fusedops.networks calls them."""
