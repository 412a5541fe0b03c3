"""Plans the check of a job, runs its data and a tiny model, and suggests changes to it."""
