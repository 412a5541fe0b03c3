"""Reads what a training process really trains, from hooks on torch alone.

It runs inside other people's environments under another package name. So it imports only torch and
the standard library, imports its own modules relatively, and keeps to Python 3.9.
"""
