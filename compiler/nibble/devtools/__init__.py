"""Tools that work on whole programs: verification, test-case reduction, explanation, tuning and quantisation."""
