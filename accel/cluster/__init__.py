"""Launching ranks, rendezvous, device placement, and ending a job when one of its ranks fails."""
