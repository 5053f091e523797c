"""The Flax modules that own the parameters, and the files that weights come from and go to."""
