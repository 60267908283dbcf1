"""Render synthetic objects and fit the orientation prior to them. Not part of the installed package."""
