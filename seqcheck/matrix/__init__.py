"""Matrices: named cells of target, options, layout and versions, with what each should show."""
