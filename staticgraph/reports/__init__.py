"""What users see of a compiled function: plans, profiles and pictures."""
