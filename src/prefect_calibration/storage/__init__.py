"""The store: tables, migrations, and what reads and writes them."""
