"""Self-selected goals: goal spaces and goal samplers."""
