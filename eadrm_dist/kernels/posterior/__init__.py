"""The posterior of an asymmetric log-logistic curve under a mixture prior, by adaptive importance sampling.

A curve's shape is its log midpoint, log Hill slope and log asymmetry. Given a shape, the coefficients (baseline and
height) are Gaussian under each prior component, and are integrated out. The sampled shapes (nodes) are a fixed lattice
under an affine map, the proposal. Each round refits the proposal, until the effective sample size (ESS) is sufficient.
"""
