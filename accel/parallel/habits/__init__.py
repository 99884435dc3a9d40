"""What a model's forward pass does that a backend must know of, and the habits that it must refuse."""
