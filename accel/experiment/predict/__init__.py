"""`accel predict`, and the generated answers that `accel evaluate --generate` scores."""
