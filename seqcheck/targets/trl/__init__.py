"""TRL's targets. Each module that is named for a target imports TRL only inside functions."""
