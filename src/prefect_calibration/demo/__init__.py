"""The demo's real data and its monitors."""
