"""Generates cases, judges them, and shrinks what fails into distinct findings."""
