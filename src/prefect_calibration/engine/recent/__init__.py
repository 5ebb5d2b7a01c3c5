"""The days that are not yet mature: keeping them current, and looking for faults in them."""
