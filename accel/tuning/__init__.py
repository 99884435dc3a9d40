"""Choosing where gradients are split into all-reduces, and the bank that keeps the choices."""
