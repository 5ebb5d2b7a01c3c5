"""A monitor's stored results, as users read them."""
