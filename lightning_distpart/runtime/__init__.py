"""What every source runs on: the interface, the schedule, saved state, workers, seeding and agreement."""
