"""Matrices: named cells of target, options, layout and versions, each with its expected result."""
