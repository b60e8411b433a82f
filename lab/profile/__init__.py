"""Where a step's time goes, and what more cores would do for it."""
