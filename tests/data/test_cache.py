"""The cache of tokenised files."""
