"""One plain function for each quantity that a violation can name, with `_` for its spaces.

A script pastes one. It reads the quantity off what the recipe recorded, and returns its value at
each place. Its parameters are filled by name, from `assertion.Facts` or the violation's place.
"""
