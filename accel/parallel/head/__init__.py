"""A language model's last layer and its cross-entropy as one operator, so that the logits never exist whole."""
