"""Maps from a model's predictions to corrected ones: fit, prove, apply, export."""
