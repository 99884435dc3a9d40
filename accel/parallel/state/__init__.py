"""What a rank holds of a model and its optimizer, and all that follows from it on any backend."""
