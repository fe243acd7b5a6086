"""What a schedule is, the problems that schedules are offered, and the three schedules that serve every target."""
