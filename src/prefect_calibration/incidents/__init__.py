"""The ledger of incidents, and what people must be told about them."""
