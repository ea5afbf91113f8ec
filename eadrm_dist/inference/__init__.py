"""What needs the whole screen: the prior, the test for an effect, the false discovery rate, hits and flags."""
