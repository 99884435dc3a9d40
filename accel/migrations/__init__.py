"""What earlier releases stored, turned into today's formats. No other package tells one version from another.

Checkpoint manifests, shards and bank entries have only gained fields with defaults, so they open as they are.
"""
