"""`verify` and `check`. They look from outside, and import nothing of the sidecar."""
