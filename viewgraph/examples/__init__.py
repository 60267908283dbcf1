"""Procedurally rendered images and videos with known labels, for the demo and the tests."""
