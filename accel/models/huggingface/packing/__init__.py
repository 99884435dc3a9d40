"""Computing no padding, each shared prefix once, and the head only at the targets."""
